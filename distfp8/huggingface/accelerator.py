"""For a training loop that is written with Accelerate."""

import json
import weakref
from pathlib import Path
from typing import Any

from accelerate import Accelerator
from accelerate.optimizer import AcceleratedOptimizer
from torch import nn
from torch.optim import Optimizer

from distfp8 import _compat
from distfp8.loops.steps import STATE_VERSION, TrainingSteps, checked_flag, checked_state

_FILE = "distfp8_steps.json"
_attached: "weakref.WeakSet[Optimizer]" = weakref.WeakSet()


def attach_to_accelerator(
    accelerator: Accelerator, model: nn.Module, optimizer: Optimizer, cache_weights: bool = True
) -> None:
    """Each step of `optimizer` then updates the delayed scales and steps the debugger.

    Each weight is cast once in such a step. Pass what `accelerator.prepare` returned.
    """
    if not isinstance(accelerator, Accelerator):
        raise TypeError(f"attach_to_accelerator takes an Accelerator first, not {type(accelerator).__name__}")
    if not isinstance(optimizer, AcceleratedOptimizer):
        raise TypeError(
            f"pass the optimizer that accelerator.prepare returned, not {type(optimizer).__name__}"
        )
    # The wrapper's `step` is called for every microbatch, and this one's only when the weights change.
    inner = optimizer.optimizer
    if not isinstance(inner, Optimizer):
        raise TypeError(f"the steps of {type(inner).__name__} cannot be followed: it is no torch optimizer")
    if inner in _attached:
        raise ValueError("attach_to_accelerator has been called for this optimizer already")
    caches = checked_flag(cache_weights) and accelerator.gradient_accumulation_steps > 1
    on_each_node = accelerator.project_configuration.save_on_each_node
    hooks = _Hooks(
        TrainingSteps(model, accelerator.num_processes),
        accelerator.is_local_main_process if on_each_node else accelerator.is_main_process,
    )
    hooks.steps.cache_weights(caches)
    _attached.add(inner)
    inner.register_step_post_hook(hooks.stepped)
    accelerator.register_save_state_pre_hook(hooks.save)
    accelerator.register_load_state_pre_hook(hooks.load)


class _Hooks:
    """Counts the steps for the debugger. `register_for_checkpointing` would refuse earlier checkpoints."""

    def __init__(self, steps: TrainingSteps, writes: bool) -> None:
        self.steps, self.writes, self.count = steps, writes, 0

    @_compat.disable_dynamo
    def stepped(self, *_: Any) -> None:
        self.steps.end()
        self.count += 1

    def save(self, models: Any, weights: Any, folder: str) -> None:
        if self.writes:
            Path(folder, _FILE).write_text(json.dumps({"version": STATE_VERSION, "steps": self.count}))

    def load(self, models: Any, folder: str) -> None:
        if (file := Path(folder, _FILE)).exists():
            self.count = checked_state(json.loads(file.read_bytes()), str(file))["steps"]
            self.steps.resume_at(self.count)
