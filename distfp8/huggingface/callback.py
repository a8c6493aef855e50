"""For `transformers.Trainer`."""

import base64
import json
import warnings
import zlib
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import TrainerCallback
from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_callback import ExportableState

from distfp8.loops.steps import STATE_VERSION, TrainingSteps, checked_flag, checked_state
from distfp8.nn.layer_kinds import named_modules
from distfp8.nn.module import ModuleWithScales


class Fp8Callback(TrainerCallback, ExportableState):
    """Updates the delayed scales, steps the debugger, and casts each weight once a step.

    The scales go into a checkpoint's `trainer_state.json`. That is all of a checkpoint that Trainer shows a
    callback on resuming, and it is also there when only adapters are saved.
    """

    def __init__(self, cache_weights: bool = True) -> None:
        self.cache_weights = checked_flag(cache_weights)
        self._steps: TrainingSteps | None = None

    def state(self) -> dict[str, Any]:
        scales = {} if self._steps is None else _encoded_scales(self._steps.model)
        for_trainer = {"args": {"cache_weights": self.cache_weights}, "attributes": {}}
        return for_trainer | {"version": STATE_VERSION, "scales": scales}

    def on_train_begin(self, args: Any, state: Any, control: Any, model: nn.Module, **_: Any) -> None:
        if args.n_gpu > 1:
            raise ValueError(
                f"Trainer would use nn.DataParallel, whose {args.n_gpu} replicas share a layer's scales and "
                "caches. Start the script with torchrun, or show it one GPU."
            )
        # Trainer needs the entry at its next save, also after a checkpoint that was written without it.
        stored = state.stateful_callbacks.setdefault(type(self).__name__, {})
        if isinstance(stored, list):
            raise ValueError(f"Trainer has {len(stored)} of {type(self).__name__}: pass it one")
        self._steps = TrainingSteps(model, args.world_size)
        if state.global_step:
            _restore_scales(model, stored)
            self._steps.resume_at(state.global_step)
        self._steps.cache_weights(self.cache_weights and args.gradient_accumulation_steps > 1)

    def on_optimizer_step(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        assert self._steps is not None
        self._steps.end()

    def on_train_end(self, args: Any, state: Any, control: Any, model: nn.Module, **_: Any) -> None:
        assert self._steps is not None
        self._steps.cache_weights(False)
        name = type(self).__name__
        if args.load_best_model_at_end and state.best_model_checkpoint is not None:
            best = json.loads(Path(state.best_model_checkpoint, TRAINER_STATE_NAME).read_bytes())
            _restore_scales(model, best["stateful_callbacks"].get(name, {}))
        # For `trainer.save_state()`, which does not ask again.
        state.stateful_callbacks[name] = self.state()
        self._steps = None


def _with_scales(model: nn.Module) -> dict[str, ModuleWithScales]:
    return {path: module for path, module in named_modules(model) if isinstance(module, ModuleWithScales)}


def _encoded_scales(model: nn.Module) -> dict[str, str]:
    return {
        path: base64.b64encode(zlib.compress(module.get_extra_state().numpy().tobytes())).decode()
        for path, module in _with_scales(model).items()
        if any(state.scales.home is not None for state in module._linear_states)
    }


def _restore_scales(model: nn.Module, stored: dict[str, Any]) -> None:
    if not stored:  # The checkpoint was written without this callback.
        return
    modules = _with_scales(model)
    scales = checked_state(stored, f"the Fp8Callback in {TRAINER_STATE_NAME}")["scales"]
    if unknown := [path for path in scales if path not in modules]:
        warnings.warn(
            f"the checkpoint has scales for {len(unknown)} layers that are not in FP8 now: {unknown[:4]}",
            stacklevel=1,
        )
    for path in filter(modules.__contains__, scales):
        try:
            content = zlib.decompress(base64.b64decode(scales[path], validate=True))
        except (ValueError, zlib.error):
            raise ValueError(f"{path}: its scales in {TRAINER_STATE_NAME} are damaged") from None
        modules[path].set_extra_state(torch.frombuffer(bytearray(content), dtype=torch.uint8))
