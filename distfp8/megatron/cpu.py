"""Lets megatron-core run on CPU ranks, by pointing its CUDA calls at the CPU."""

import contextlib
import functools
import logging
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from megatron.core.models.common.embeddings import rotary_pos_embedding
from megatron.core.tensor_parallel import random
from megatron.core.transformer.moe import token_dispatcher

_FACTORIES = ("arange", "empty", "full", "ones", "tensor", "zeros")


def _on_cpu(factory: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(factory)
    def make(*args: Any, **options: Any) -> Any:
        if str(options.get("device")).startswith("cuda"):
            options["device"] = "cpu"
        if options.get("pin_memory"):
            options["pin_memory"] = False
        return factory(*args, **options)

    return make


def _as_cuda_type(original: Callable[..., Any]) -> Callable[..., Any]:
    def type_of(tensor: torch.Tensor, *args: Any, **options: Any) -> Any:
        found = original(tensor, *args, **options)
        return found.replace("torch.", "torch.cuda.") if isinstance(found, str) else found

    return type_of


class _TorchWithoutGPU:
    """For a file that calls `torch.device("cuda", ...)`. As a class, that cannot be replaced in torch."""

    def __getattr__(self, name: str) -> Any:
        return (lambda *_: torch.device("cpu")) if name == "device" else getattr(torch, name)


class _Stream:
    """Also stands for its events. On a CPU, all work is done when its call returns."""

    def __init__(self, *args: Any, **options: Any) -> None:
        pass

    def wait_stream(self, other: "_Stream") -> None:
        pass

    def record_event(self) -> "_Stream":
        return self

    def synchronize(self) -> None:
        pass


def _on_host(value: Any, as_numpy: bool = False, record_stream: bool = False) -> Any:
    return value.numpy() if as_numpy and isinstance(value, torch.Tensor) else value


def _with_unequal_sizes(all_gather: Callable[..., Any]) -> Callable[..., Any]:
    """Expert tensor parallelism gathers each rank's own number of tokens, which gloo refuses."""

    def gather(parts: list[torch.Tensor], tensor: torch.Tensor, group: Any = None, **options: Any) -> Any:
        if len({part.shape for part in parts}) == 1:
            return all_gather(parts, tensor, group, **options)
        parts[dist.get_rank(group)].copy_(tensor)
        for rank, part in enumerate(parts):
            dist.broadcast(part, group=group, group_src=rank)
        return None

    return gather


@functools.cache
def run_on_cpu() -> None:
    """Call it once in each rank, before any call to Megatron. It patches torch for the rest of the process.

    The config then needs `use_cpu_initialization=True`.
    """
    if torch.cuda.is_available():
        raise RuntimeError(
            "run_on_cpu is for a process that sees no GPU: set CUDA_VISIBLE_DEVICES to nothing"
        )
    cpu, generator, stream = torch.device("cpu"), torch.default_generator, _Stream()
    patches: dict[Any, dict[str, Any]] = {
        torch: {name: _on_cpu(getattr(torch, name)) for name in _FACTORIES},
        torch.cuda: {
            "current_device": lambda: cpu,
            "Stream": _Stream,
            "current_stream": lambda device=None: stream,
            "stream": contextlib.nullcontext,
            "is_current_stream_capturing": lambda: False,
            "synchronize": lambda device=None: None,
            "manual_seed": generator.manual_seed,
            "get_rng_state": lambda *_, **__: generator.get_state(),
        },
        # Megatron's optimizer sorts parameters by the names of their CUDA types.
        torch.Tensor: {"type": _as_cuda_type(torch.Tensor.type), "cuda": lambda tensor, *_, **__: tensor},
        rotary_pos_embedding: {"torch": _TorchWithoutGPU()},
        dist: {"all_gather": _with_unequal_sizes(dist.all_gather)},
        token_dispatcher: {"maybe_move_tensor_to_cpu": _on_host},
        random: {
            "_get_cuda_rng_state": lambda *_, **__: generator.get_state(),
            "_set_cuda_rng_state": lambda state, *_, **__: generator.set_state(state),
        },
    }
    for owner, replacements in patches.items():
        for name, replacement in replacements.items():
            setattr(owner, name, replacement)
    # One generator now plays both parts, which Megatron would report at every dropout.
    logging.getLogger(random.__name__).addFilter(
        lambda record: "CPU RNG state changed" not in record.getMessage()
    )
