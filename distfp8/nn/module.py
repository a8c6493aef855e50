"""What all modules with FP8 GEMMs share: their states follow the module through moves, loads and copies."""

import contextlib
import copy
import weakref
from collections.abc import Callable
from typing import Any, Self, TypeVar

from torch import Tensor, nn

from distfp8._compat import is_under_fsdp
from distfp8.linear.fsdp import shard
from distfp8.linear.state import LinearState, named_linear_states
from distfp8.nn import fp8_weights
from distfp8.parallel.distributed_tensors import is_dtensor
from distfp8.quantization.weight import Float8Weight
from distfp8.scaling.delayed import stored_scales
from distfp8.scaling.delayed.joint_view import joint_slots
from distfp8.scaling.identity import next_default_name

M = TypeVar("M", bound=nn.Module)
# In pickles of the first release.
_RENAMED = {"_site": "_linear_state", "_sites": "_linear_states"}


class ModuleWithScales(nn.Module):
    _linear_states: tuple[LinearState, ...]
    # The first of them.
    _linear_state: LinearState

    @property
    def fp8_meta(self) -> dict[str, Any]:
        """The last recipe and, for delayed scaling, views of the real scales and histories."""
        state, meta = self._linear_state, dict[str, Any]()
        if state.recipe is not None:
            limits = state.recipe.fp8_format.value
            meta |= {
                "recipe": state.recipe,
                "fp8_group": state.amax_group,
                "num_gemms": sum(each.identity.matrices for each in self._linear_states),
            }
            meta |= {"fp8_max_fwd": limits.max_fwd, "fp8_max_bwd": limits.max_bwd}
        if slots := joint_slots([state.scales for state in self._linear_states]):
            meta["scaling_fwd"], meta["scaling_bwd"] = slots
        return meta

    def get_extra_state(self) -> Tensor:
        return stored_scales.encode_all([state.scales for state in self._linear_states])

    def set_extra_state(self, state: Any) -> None:
        stored_scales.decode_all([state.scales for state in self._linear_states], state)

    @property
    def _extra_state(self) -> Tensor:
        """Tools look up each key of a state dict as an attribute."""
        return self.get_extra_state()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({_RENAMED.get(name, name): value for name, value in state.items()})

    def __copy__(self) -> Self:
        """Shares the parameters, but not the scales and caches, which running the copy would change."""
        states, duplicate = copy.deepcopy(self._linear_states), object.__new__(type(self))
        duplicate.__setstate__(self.__getstate__() | {"_linear_states": states, "_linear_state": states[0]})
        return duplicate


def copy_with_parts(module: M) -> M:
    """`copy.copy` for a layer that is made of others, which must not run on the original's scales."""
    parts = {name: _copy_part(part) for name, part in module._modules.items()}
    duplicate = object.__new__(type(module))
    duplicate.__setstate__(module.__getstate__() | {"_modules": parts})
    return duplicate


def _copy_part(part: nn.Module | None) -> nn.Module | None:
    return copy_with_parts(part) if part is not None and part._modules else copy.copy(part)


def _wrap_weight(state: LinearState) -> None:
    with state.scales.weight.same_values(state.scales.is_split):
        shard.wrap_in_place(state.parameter(), state.weight_name)


class Fp8Module(ModuleWithScales):
    delay_wgrad_compute = False
    _wgrad_hooks: tuple[Callable[[], Any], ...] = ()

    def backward_dw(self) -> None:
        """With `delay_wgrad_compute`, adds the weight gradients of the oldest waiting backward pass."""
        for state in reversed(self._linear_states):
            state.backward_dw(self.delay_wgrad_compute)
        for hook in self._wgrad_hooks if self.delay_wgrad_compute else ():
            hook()

    def register_wgrad_accumulation_and_reduce_hooks(self, hook: Callable[[], Any]) -> None:
        """`hook()` runs after each `backward_dw`."""
        self._wgrad_hooks = (*self._wgrad_hooks, hook)

    def _own(self, *states: LinearState) -> None:
        self._linear_states, self._linear_state = states, states[0]
        for state in states:
            state.belong_to(self)
            state.scales.family = tuple(weakref.ref(member.scales) for member in states)

    def _suffix(self, state: LinearState) -> str:
        return "" if len(self._linear_states) == 1 else "." + state.weight_name.removesuffix("_weight")

    def _rename(self, name: str | None, default: str | None) -> None:
        """`default` is used while there is no `name`, and need not be the same on all ranks."""
        for state in self._linear_states:
            state.identity.given_name = name + self._suffix(state) if name else None
            state.identity.default_name = default + self._suffix(state) if default else None

    def _check_fsdp(self) -> None:
        if getattr(self, "fuse_wgrad_accumulation", False):
            raise ValueError(
                f"{self.name}: fp8_all_gather is for FSDP2, which cannot reduce the gradients of "
                "fuse_wgrad_accumulation"
            )
        if fp8_weights.of_module(self):
            raise ValueError(
                f"{self.name}: fp8_all_gather needs a high-precision weight, and this one is in FP8"
            )

    def _reason_for_high_precision(self) -> str | None:
        """Why its forward pass, with the weights that it has now, would not follow its recipe."""
        return None

    def _split_axis(self, state: LinearState) -> int | None:
        """Along which tensor-parallel ranks split the weight, even if their group comes later."""
        return None

    def _claim_fp8_weights(self) -> None:
        for state in self._linear_states if fp8_weights.of_module(self) else ():
            for part in state.parameters():
                if isinstance(part, Float8Weight):
                    part.stored.layer = state.identity

    def _is_named(self) -> bool:
        return self._linear_state.identity.given_name is not None

    def _gather_in_fp8(self, state: LinearState) -> None:
        self._check_fsdp()
        state.fp8_all_gather = True
        _wrap_weight(state)

    @property
    def name(self) -> str:
        """What statistics and messages call this layer; `Layer_<n>` if it was given none."""
        return self._linear_state.identity.name.removesuffix(self._suffix(self._linear_state))

    @name.setter
    def name(self, name: str | None) -> None:
        self._rename(name, None if name else next_default_name())

    def _tag_parameters(self) -> None:
        """Sets the attributes that torch drops when it replaces a Parameter."""

    def _weights_changed(self) -> None:
        for state in self._linear_states:
            state.forget_weight()
            if state.fp8_all_gather:
                _wrap_weight(state)
        self._claim_fp8_weights()
        self._tag_parameters()

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for state in self._linear_states:
            key = prefix + state.weight_name
            if keep_vars or key not in destination:
                continue
            # So that the layer notices a write into the state dict, which is how some tools load.
            if state.fp8_all_gather or (is_dtensor(destination[key]) and not is_under_fsdp(self)):
                destination[key] = shard.unwrapped(state.parameter())

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        *args: Any,
        **kwargs: Any,
    ) -> None:
        if local_metadata.get("assign_to_params_buffers"):
            for name, weight in fp8_weights.of_module(self).items():
                if prefix + name in state_dict:
                    state_dict[prefix + name] = fp8_weights.assigned(weight, state_dict[prefix + name])
        # A high-precision checkpoint has no scales, and loads strictly all the same.
        has_scales = stored_scales.holds_scales(state_dict.setdefault(prefix + "_extra_state", None))
        super()._load_from_state_dict(state_dict, prefix, local_metadata, *args, **kwargs)
        for state in self._linear_states:
            if not has_scales and prefix + state.weight_name in state_dict:
                state.scales.note_new_weight()
        self._weights_changed()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        with contextlib.ExitStack() as stack:
            for state in self._linear_states:
                stack.enter_context(state.scales.weight.same_values(state.scales.is_split))
            # torch would decode these, or drop their attributes.
            moved = {name: fp8_weights.moved(each, fn) for name, each in fp8_weights.of_module(self).items()}
            self._parameters.update(dict.fromkeys(moved))
            try:
                super()._apply(fn, recurse)
            finally:
                self._parameters.update(moved)
        self._weights_changed()
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._own(*self._linear_states)
        if not self._is_named():
            self._rename(None, self.name)
        self._claim_fp8_weights()
        self._tag_parameters()


def clear_weight_caches(model: nn.Module) -> None:
    """Frees the FP8 weights that `is_first_microbatch` cached. Call it on all ranks that share a weight."""
    for _, state in named_linear_states(model):
        state.forget_weight()


def reset_scales(model: nn.Module) -> None:
    """Forgets the delayed scales and their history, as if `model` had never run. Call it on all ranks."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"reset_scales takes an nn.Module, not {type(model).__name__}")
    for _, state in named_linear_states(model):
        state.reset_scales()
