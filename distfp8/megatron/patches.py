"""Every change that we make to megatron-core, each for something that fails without Transformer Engine."""

import dataclasses
import functools
import importlib.util
import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from megatron.core import tensor_parallel
from megatron.core.models import backends
from megatron.core.optimizer import distrib_optimizer
from megatron.core.transformer import multi_latent_attention, multi_token_prediction
from torch import Tensor

from distfp8.megatron.norm import Norm

# (owner, attribute, new value)
Patch = tuple[Any, str, Any]

# Those that hold `te_checkpoint` in some version of megatron-core.
_CHECKPOINT_USERS = (
    "megatron.core.extensions.transformer_engine",
    "megatron.core.recompute",
    "megatron.core.transformer.transformer_block",
)
_REFUSED_BY_TORCH_NORM = ("sequence_parallel", "layernorm_zero_centered_gamma", "persist_layer_norm")


def _checkpoint(
    function: Callable[..., Any],
    distribute_saved_activations: bool,
    tracker: Any,
    tp_group: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Megatron's own, which it uses in high precision. Our layers replay themselves under it."""
    # Only positional tensors get gradients, and only tensors can be saved.
    tensors = {name: value for name, value in kwargs.items() if isinstance(value, Tensor)}
    others = {name: value for name, value in kwargs.items() if name not in tensors}
    count, names = len(args), list(tensors)

    def run(*values: Any) -> Any:
        return function(*values[:count], **dict(zip(names, values[count:], strict=True)), **others)

    return tensor_parallel.checkpoint(run, distribute_saved_activations, *args, *tensors.values())


def _recompute() -> Iterator[Patch]:
    """Under `config.fp8`, Megatron calls Transformer Engine's checkpoint whether or not it is there."""
    importlib.import_module(_CHECKPOINT_USERS[0])
    for name in _CHECKPOINT_USERS:
        if name in sys.modules:
            yield sys.modules[name], "te_checkpoint", _checkpoint


def _torch_norm() -> Iterator[Patch]:
    """Megatron builds some norms whatever the spec says, and those refuse sequence parallelism."""
    original = backends.WrappedTorchNorm.__new__

    def build(cls: type, config: Any, *args: Any, **kwargs: Any) -> Any:
        is_refused = any(getattr(config, option) for option in _REFUSED_BY_TORCH_NORM)
        return Norm(config, *args, **kwargs) if is_refused else original(cls, config, *args, **kwargs)

    yield backends.WrappedTorchNorm, "__new__", staticmethod(build)


def _latent_attention() -> Iterator[Patch]:
    """0.16 takes Transformer Engine for installed, and 0.21 looks for instances of its tensor class."""
    if multi_latent_attention.HAVE_TE:
        yield multi_latent_attention, "HAVE_TE", False
    if getattr(multi_latent_attention, "QuantizedTensor", Tensor) is None:
        yield multi_latent_attention, "QuantizedTensor", type("QuantizedTensor", (), {})


def _inference_layers() -> Iterator[Patch]:
    """Multi-token prediction looks for instances of classes that only Transformer Engine can supply."""
    if hasattr(multi_token_prediction, "is_inference_column_parallel_linear"):
        yield multi_token_prediction, "is_inference_column_parallel_linear", lambda module: False


def _padded_documents() -> Iterator[Patch]:
    """Multi-token prediction in 0.16 shifts packed tokens as if no document were padded."""
    original = multi_token_prediction._roll_tensor_packed_seq
    if "cu_seqlens_q_padded" in inspect.getsource(original):
        return

    def roll(tensor: Tensor, shifts: int, dims: int, packing: Any, *args: Any, **kwargs: Any) -> Any:
        if packing.cu_seqlens_q_padded is not None:
            packing = dataclasses.replace(packing, cu_seqlens_q=packing.cu_seqlens_q_padded)
        return original(tensor, shifts, dims, packing, *args, **kwargs)

    yield multi_token_prediction, "_roll_tensor_packed_seq", roll


def _adam_state(optimizer: Any) -> dict[Tensor, dict[str, Tensor]]:
    """torch's Adam starts it in its first step, but Megatron reads it to learn what it must load."""
    adam = optimizer.optimizer
    if not isinstance(adam, torch.optim.Adam) or optimizer.ddp_config.use_megatron_fsdp:
        return {}
    for group in adam.param_groups:
        for parameter in (each for each in group["params"] if not adam.state[each]):
            device = parameter.device if group.get("fused") or group.get("capturable") else "cpu"
            moments = {name: torch.zeros_like(parameter) for name in ("exp_avg", "exp_avg_sq")}
            adam.state[parameter] = {"step": torch.zeros((), dtype=torch.float32, device=device), **moments}
    return adam.state


def _distributed_optimizer() -> Iterator[Patch]:
    """Its checkpoints are made for an Adam that counts steps for each group, not for each parameter."""
    if distrib_optimizer.HAVE_APEX_OR_TE:
        return
    owner = distrib_optimizer.DistributedOptimizer
    save, load = owner.state_dict, owner.load_state_dict
    read, write = owner._get_main_param_and_optimizer_states, owner._set_main_param_and_optimizer_states

    def state_dict(self: Any) -> Any:
        _adam_state(self)
        return save(self)

    # In fp32, Megatron copies into views of the model's parameters.
    @torch.no_grad()
    def load_state_dict(self: Any, state_dict: Any) -> None:
        load(self, state_dict)
        # Megatron gives all parameters one tensor, to which each would then add 1 in every step.
        for state in _adam_state(self).values():
            state["step"] = state["step"].clone()

    def write_without_step(self: Any, parameter: Tensor, tensors: dict[str, Tensor]) -> None:
        # The right count has come from the groups by now.
        kept = {name: tensor for name, tensor in read(self, parameter).items() if name == "step"}
        write(self, parameter, tensors | kept)

    yield owner, "state_dict", state_dict
    yield owner, "load_state_dict", load_state_dict
    yield owner, "_set_main_param_and_optimizer_states", write_without_step


@functools.cache
def replaced() -> dict[tuple[Any, str], Any]:
    """Applies the patches once. Returns what Megatron had under each (owner, attribute)."""
    if importlib.util.find_spec("transformer_engine") is not None:
        return {}
    originals = {}
    for owner, name, value in (
        *_recompute(),
        *_torch_norm(),
        *_latent_attention(),
        *_inference_layers(),
        *_padded_documents(),
        *_distributed_optimizer(),
    ):
        originals[owner, name] = vars(owner).get(name)
        setattr(owner, name, value)
    return originals


def apply_patches() -> None:
    """Repairs what fails in Megatron without Transformer Engine. Building one of our layers calls it."""
    replaced()
