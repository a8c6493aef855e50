"""`distfp8.optim.AdamW`."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, ParamsT

from distfp8 import _compat
from distfp8.capture import refuse_capture
from distfp8.linear.weights.precompute import Precompute
from distfp8.optim import state as states
from distfp8.optim.gradients import local_gradient, main_grad_of
from distfp8.optim.masters import Masters, check_castable
from distfp8.parallel.distributed_tensors import plain_local
from distfp8.quantization.weight import Float8Weight
from distfp8_kernels import HIGH_PRECISION_DTYPES
from distfp8_kernels.adamw import adamw
from distfp8_kernels.optimizer_formats import Settings, Update

Group = dict[str, Any]

STATE_VERSION = 1
# They say how this optimizer stores things, so a load leaves them as they are.
_STORAGE = ("master_weights", "moments", "fp8_weights")
# With these torch's Adam chooses a kernel.
_TORCHS = ("foreach", "fused", "capturable", "differentiable", "amsgrad", "decoupled_weight_decay")
_CHOICES = {
    "moments": tuple(states.MOMENT_DTYPES),
    "fp8_weights": ("both", "rowwise", "none"),
    "master_weights": (True, False),
    "maximize": (True, False),
}


class AdamW(Optimizer):
    """torch's AdamW on fp32 masters. Its step also casts the FP8 weights for the next one.

    A bf16 parameter keeps its master's other 16 bits, or without `master_weights` is rounded stochastically.
    `moments` are stored in "fp32", "bf16" or "fp8". `fp8_weights` are the copies kept of each weight:
    "both", "rowwise" or "none". A parameter group may have its own value of each.
    """

    writes_fp8_weights = True
    # GradScaler then sets `grad_scale` and `found_inf`, and does not wait for the device.
    _step_supports_amp_scaling = True

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        *,
        maximize: bool = False,
        master_weights: bool = True,
        moments: str = "fp32",
        fp8_weights: str = "both",
    ) -> None:
        if fp8_weights != "none" and _compat.running_frames(_compat.ZERO_BUILDS_OPTIMIZER):
            raise ValueError(
                'ZeroRedundancyOptimizer sends the weights after the step: pass fp8_weights="none"'
            )
        self._precompute, self._masters = Precompute(), Masters()
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay, "maximize": maximize}
        storage = {"master_weights": master_weights, "moments": moments, "fp8_weights": fp8_weights}
        super().__init__(params, defaults | storage | {"state_version": STATE_VERSION})

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if not hasattr(self, "_precompute"):  # `load_state_dict` calls this too.
            self._precompute, self._masters = Precompute(), Masters()
        self._claim_weights()

    def add_param_group(self, param_group: Group) -> None:
        _settings(self.defaults | param_group)
        super().add_param_group(param_group)
        parameters = self.param_groups[-1]["params"]
        if len(set(parameters)) != len(parameters):
            del self.param_groups[-1]
            raise ValueError("a parameter is listed twice, and would be stepped twice")
        self._precompute.claim(_cast_weights(self.param_groups[-1:]))

    def _claim_weights(self) -> None:
        """Anew, because tools replace the parameters of an optimizer that they were given."""
        self._precompute.keeps_one_copy.clear()
        self._precompute.claim(_cast_weights(self.param_groups))

    @_compat.disable_dynamo
    def step(self, closure: Callable[[], Any] | None = None) -> Any:  # type: ignore[override]
        """All ranks that share a weight's scales call it together."""
        refuse_capture("the step of distfp8.optim.AdamW", "Call it after the replay.")
        with torch.enable_grad():
            loss = None if closure is None else closure()
        with torch.no_grad():
            self._masters.follow_writes(self.state)
            self._update()
            self._masters.cast(self.state)
        self._claim_weights()
        self._precompute.step(parameter for parameter, _ in _cast_weights(self.param_groups))
        return loss

    def _update(self) -> None:
        by_device: dict[torch.device, list[Update]] = {}
        written, gathered = list[Tensor](), list[tuple[Tensor, Tensor]]()
        for group in self.param_groups:
            settings = _settings(group)
            for parameter in group["params"]:
                if (gradient := local_gradient(parameter)) is None:
                    continue
                self._check(parameter, gradient, group)
                local = plain_local(parameter)
                weight = local if isinstance(local, Float8Weight) else local.contiguous()
                update = self._update_of(parameter, weight, gradient.contiguous(), group, settings)
                by_device.setdefault(local.device, []).append(update)
                written += [parameter] if local is parameter else [parameter, local]
                gathered += [] if weight is local else [(local, weight)]
        for device, updates in by_device.items():
            adamw(updates, self._flag("grad_scale", device), self._flag("found_inf", device))
        for local, weight in gathered:
            local.copy_(weight)
        torch.autograd.graph.increment_version(written)

    def _check(self, parameter: Tensor, gradient: Tensor, group: Group) -> None:
        """The kernels know a tensor only by its address."""
        local = plain_local(parameter)
        if local.dtype not in HIGH_PRECISION_DTYPES or gradient.dtype not in HIGH_PRECISION_DTYPES:
            raise TypeError(
                f"parameters and gradients must be fp32, bf16 or fp16, not {local.dtype} and {gradient.dtype}"
            )
        if isinstance(parameter, Float8Weight):
            check_castable(parameter)
        elif type(local) not in (Tensor, torch.nn.Parameter) and local.numel() and not local.data_ptr():
            raise TypeError(f"a {type(local).__name__} has no memory that this optimizer could write")
        if gradient.shape != local.shape or gradient.device != local.device:
            raise ValueError(
                f"a parameter of shape {tuple(local.shape)} on {local.device} has a gradient of shape "
                f"{tuple(gradient.shape)} on {gradient.device}"
            )
        if local.dtype == torch.float16 and not group["master_weights"]:
            raise ValueError("master_weights=False needs bf16: fp16 has too little range for an update")
        if parameter.grad is None and hasattr(self, "grad_scale"):
            raise RuntimeError("GradScaler does not check main_grad: also point the parameter's grad at it")

    def _update_of(
        self, parameter: Tensor, weight: Tensor, gradient: Tensor, group: Group, settings: Settings
    ) -> Update:
        state = self.state[parameter]
        if not states.fits(state, parameter, group):
            state = self.state[parameter] = states.loaded(states.saved(state), parameter, group)
            self._masters.accept({parameter: state})
        first, second = (states.moment(state, name) for name in states.MOMENTS)
        remainder = plain_local(state["remainder"]) if "remainder" in state else None
        half = weight if "master" in state and not isinstance(weight, Float8Weight) else None
        master = plain_local(state.get("master", weight))
        return Update(master, remainder, gradient, first, second, state["step"], settings, half)

    def _flag(self, name: str, device: torch.device) -> Tensor | None:
        value = getattr(self, name, None)
        return None if value is None else plain_local(torch.as_tensor(value)).to(device, torch.float32)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Also fills each `main_grad` with zeros."""
        super().zero_grad(set_to_none)
        # The loop may have left out a step, and a run that resumed here would cast under the newer scales.
        self._precompute.outdate_if_used()
        found = (main_grad_of(parameter) for group in self.param_groups for parameter in group["params"])
        if main_grads := [plain_local(each) for each in found if each is not None]:
            _compat.foreach_zero_(main_grads)

    def state_dict(self) -> dict[str, Any]:
        return self._state_dict(on_host=False)

    @torch.no_grad()
    def _state_dict(self, on_host: bool) -> dict[str, Any]:
        def decode(_: Optimizer, packed: dict[str, Any]) -> dict[str, Any]:
            return packed | {
                "state": {key: states.saved(each, on_host) for key, each in packed["state"].items()}
            }

        self._masters.follow_writes(self.state)
        with self.register_state_dict_post_hook(decode, prepend=True):
            return super().state_dict()

    @torch.no_grad()
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Takes its own state or that of torch's AdamW, and stores it as this optimizer's settings say."""
        state: dict[Tensor, states.State] = {}

        def install(_: Optimizer) -> None:
            self.state.update(state)
            self._masters.accept(self.state)

        # The state goes around torch's own load, which would cast it to its parameters' dtypes.
        with (
            self.register_load_state_dict_pre_hook(lambda _, saved: self._take_state(saved, state)),
            self.register_load_state_dict_post_hook(install, prepend=True),
        ):
            super().load_state_dict(state_dict)

    def _take_state(self, saved: dict[str, Any], state: dict[Tensor, states.State]) -> dict[str, Any]:
        """Fills `state`, and returns what is left to load."""
        saved_groups, groups = saved["param_groups"], []
        sizes = [[len(group["params"]) for group in each] for each in (saved_groups, self.param_groups)]
        if sizes[0] != sizes[1]:
            raise ValueError(f"the saved groups have {sizes[0]} parameters, and this optimizer's {sizes[1]}")
        for ours, theirs in zip(self.param_groups, saved_groups, strict=True):
            groups.append(_loaded_group(ours, theirs))
            for parameter, key in zip(ours["params"], theirs["params"], strict=True):
                if stored := saved["state"].get(key):
                    state[parameter] = states.loaded(stored, parameter, ours)
        return {"state": {}, "param_groups": groups}


def _cast_weights(groups: list[Group]) -> Iterator[tuple[Tensor, bool]]:
    for group in groups:
        for parameter in group["params"] if group["fp8_weights"] != "none" else ():
            if parameter.dim() > 1 and not isinstance(parameter, Float8Weight):
                yield parameter, group["fp8_weights"] == "rowwise"


def _settings(group: Mapping[str, Any]) -> Settings:
    for name, choices in _CHOICES.items():
        if group[name] not in choices:
            raise ValueError(f"{name} must be one of {choices}, not {group[name]!r}")
    if group.get("amsgrad"):
        raise ValueError("distfp8.optim.AdamW has no amsgrad")
    numbers = {name: float(group[name]) for name in ("lr", "eps", "weight_decay")}
    for name, value in numbers.items():
        if not 0 <= value < math.inf:
            raise ValueError(f"{name} must be finite and not negative, not {value}")
    betas = [float(beta) for beta in group["betas"]]
    if len(betas) != 2 or not all(0 <= beta < 1 for beta in betas):
        raise ValueError(f"betas must be two numbers from 0 to below 1, not {group['betas']}")
    return Settings(beta1=betas[0], beta2=betas[1], maximize=group["maximize"], **numbers)


def _loaded_group(ours: Group, theirs: Group) -> Group:
    if theirs.get("state_version", STATE_VERSION) != STATE_VERSION:
        raise ValueError(f"the optimizer's state has version {theirs['state_version']}; upgrade distfp8")
    if "betas" not in theirs:
        raise ValueError("the saved optimizer is no AdamW: it has no betas")
    if theirs.get("weight_decay") and not theirs.get("decoupled_weight_decay", True):
        raise ValueError("the saved optimizer is Adam, whose weight_decay is not that of AdamW")
    _settings(ours | theirs)
    kept = {name: value for name, value in theirs.items() if name not in (*_TORCHS, *_STORAGE)}
    return ours | kept
