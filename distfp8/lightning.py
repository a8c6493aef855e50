"""For Lightning's `Trainer`. Nothing else imports this."""

from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from distfp8.loops.steps import STATE_VERSION, TrainingSteps, checked_flag, checked_state
from distfp8.nn.module import clear_weight_caches

__all__ = ["Fp8Callback"]


class Fp8Callback(Callback):
    """Updates the delayed scales, steps the debugger, and casts each weight once a step."""

    def __init__(self, cache_weights: bool = True) -> None:
        self.cache_weights = checked_flag(cache_weights)
        self._steps: TrainingSteps | None = None
        # Ours are batches in which an optimizer stepped. `global_step` counts each optimizer's.
        self._count = self._global_step = 0
        self._caches = False

    def state_dict(self) -> dict[str, Any]:
        return {"version": STATE_VERSION, "steps": self._count}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._count = checked_state(state_dict, "the checkpoint's Fp8Callback")["steps"]

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._steps = TrainingSteps(pl_module, trainer.world_size)
        self._global_step, self._caches = trainer.global_step, False
        # A checkpoint that was written without this callback has only Lightning's count.
        self._count = (self._count or trainer.global_step) if trainer.global_step else 0
        if self._count:
            self._steps.resume_at(self._count)

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        assert self._steps is not None
        # A scheduler may change the number of batches in any epoch.
        caches = self.cache_weights and trainer.accumulate_grad_batches > 1
        if caches != self._caches:
            self._caches = caches
            self._steps.cache_weights(caches)

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        assert self._steps is not None
        if trainer.global_step != self._global_step:
            self._steps.end()
            self._count, self._global_step = self._count + 1, trainer.global_step

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Validation may come in the middle of a step, and averages are swapped in and out through `.data`.
        clear_weight_caches(pl_module)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._stop()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._stop()

    def _stop(self) -> None:
        if self._steps is not None:
            self._steps.cache_weights(False)
        self._steps = None
