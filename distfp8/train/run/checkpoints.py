"""Saves a run's checkpoints, and removes the old ones."""

from pathlib import Path

import torch.distributed as dist

from distfp8 import save_checkpoint
from distfp8.persistence.manifest import is_complete, is_unfinished, remove
from distfp8.train.config.arguments import settings_of
from distfp8.train.console import complain
from distfp8.train.run.outputs import sync_logs
from distfp8.train.run.trainer import Trainer
from distfp8.train.saved_runs import saved_checkpoints, step_folders


def _prune(out_dir: Path, keep: int, done: int) -> None:
    kept = saved_checkpoints(out_dir)[-keep:]
    for path, step in step_folders(out_dir).items():
        if path not in kept and step < done:
            try:
                if is_complete(path) or is_unfinished(path):
                    remove(path)
            except OSError as error:
                complain(f"cannot remove the old checkpoint {path}: {error}")


def save_step(trainer: Trainer, out_dir: Path, done: int, skipped: int) -> None:
    """Collective. Batches depend on the seed and the step alone, so `done` is also the data position."""
    config, is_first = trainer.config, dist.get_rank() == 0
    if is_first:
        sync_logs(out_dir)
    extra = {
        "steps_done": done,
        "skipped_in_a_row": skipped,
        "config": settings_of(config),
        "corpus": trainer.corpus.fingerprint,
    }
    save_checkpoint(out_dir / f"checkpoints/step_{done:06d}", trainer.model, trainer.optimizer, extra=extra)
    if is_first:
        _prune(out_dir, config.checkpoint.keep, done)
