"""Looks, at a few early optimizer steps, whether the TP ranks still agree on the parameters that they share.

They drift apart if a training loop leaves out a reduction, and no result shows it. Checksums go through
the store and are read a step later, so no rank waits for another.
"""

import functools
import warnings
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.distributed import ProcessGroup
from torch.optim.optimizer import register_optimizer_step_pre_hook

from distfp8 import _compat
from distfp8.capture import is_capturing
from distfp8.checks.data_parallel import check_fsdp
from distfp8.checks.store import StoreGather
from distfp8.parallel.distributed_tensors import is_dtensor
from distfp8.parallel.group_state import GROUP_STATES, group_state

# Each look makes the host wait. The later ones come after a warm-up of the learning rate.
_STEPS = (2, 20, 200)
# Such a mistake affects all layers, so a sample shows it.
_MODULES = 8
_DRIFT = (
    "should be the same on all tensor-parallel ranks, but is not. Under sequence parallelism, call "
    "distfp8.reduce_sequence_parallel_grads before each optimizer step. Clip by the norm over all ranks, "
    "and without sequence parallelism give them the same batch and seed."
)


class Replicas:
    """Of one tensor-parallel group."""

    def __init__(self) -> None:
        # The modules that have run in training since the last step, weakly and by their numbers.
        self.trained: dict[int, Callable[[], Any]] = {}
        self.steps = 0
        self._numbers = self._first_step = 0
        self._gather: StoreGather | None = None

    def new_number(self) -> int:
        """For a new module, whose training is then watched from its start. All ranks ask alike."""
        self._numbers, self._first_step, self._gather = self._numbers + 1, self.steps, None
        return self._numbers

    def before_step(self, group: ProcessGroup) -> None:
        if not self.trained:
            return  # Another optimizer of the same step.
        self.steps += 1
        step, pending, trained = self.steps - self._first_step, self._gather, self.trained
        self._gather, self.trained = None, {}
        if step == 1:
            for _, name, parameter in _parameters(trained):
                check_fsdp(name, parameter, group)
        elif step in _STEPS and not is_capturing():
            name = f"{group_state(group).run_id}/replicas/{self._numbers}/{step}"
            self._gather = StoreGather.in_group(group, name)
            self._gather.put({key: _checksum(tensor) for key, _, tensor in _shared(trained)})
        elif pending is not None and pending.is_complete():
            checksums = pending.values()
            for key, name, _ in _shared(trained):
                if len({theirs[key] for theirs in checksums if key in theirs}) > 1:
                    warnings.warn(f"{name} {_DRIFT}", stacklevel=1)
                    self._first_step -= max(_STEPS)
                    break


def _parameters(trained: dict[int, Callable[[], Any]]) -> Iterator[tuple[str, str, Any]]:
    """With a key that is the same on all ranks, and a name that need not be."""
    for number in sorted(trained)[:_MODULES]:
        if (module := trained[number]()) is not None:
            # FSDP2 replaces Parameters, and with them their marks.
            module._tag_parameters()
            for name, parameter in module.named_parameters(recurse=False):
                yield f"{number}.{name}", f"{module.name}: {name}", parameter


def _shared(trained: dict[int, Callable[[], Any]]) -> Iterator[tuple[str, str, torch.Tensor]]:
    for key, name, parameter in _parameters(trained):
        if parameter.dim() == 1 and not getattr(parameter, "tensor_model_parallel", True):
            if is_dtensor(parameter):
                yield f"{key} at {parameter.device_mesh.get_coordinate()}", name, parameter.to_local()
            else:
                yield key, name, parameter


def _checksum(tensor: torch.Tensor) -> int:
    return zlib.crc32(tensor.detach().cpu().double().numpy().tobytes())


def _before_step(*_: object) -> None:
    for group, state in list(GROUP_STATES.items()):
        if state.replicas is not None:
            state.replicas.before_step(group)


@functools.cache
def _watch_optimizers() -> None:
    register_optimizer_step_pre_hook(_compat.disable_dynamo(_before_step))


def replicas_of(group: ProcessGroup) -> Replicas:
    _watch_optimizers()
    state = group_state(group)
    state.replicas = state.replicas or Replicas()
    return state.replicas
