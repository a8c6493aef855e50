"""A whole run on one rank of an existing process group."""

import contextlib
import math
import time
from collections.abc import Iterator
from pathlib import Path

import torch.distributed as dist

from distfp8 import CheckpointError, debug, load_checkpoint
from distfp8.train.checkpoints import save_step
from distfp8.train.config import Config
from distfp8.train.data import Corpus
from distfp8.train.errors import RunFailed, on_rank_0
from distfp8.train.fp8 import debug_source
from distfp8.train.optimizer import learning_rate
from distfp8.train.outputs import append_metrics, claim_out_dir, start_logs
from distfp8.train.progress import ProgressDisplay
from distfp8.train.resume import starting_point, unreadable
from distfp8.train.trainer import Trainer
from distfp8.train.world import build_world


def _describe(trainer: Trainer, out_dir: Path, checkpoint: Path | None) -> str:
    config, world, tp = trainer.config, trainer.world, trainer.config.parallel.tp
    size = sum(
        parameter.numel() * (tp if getattr(parameter, "tensor_model_parallel", False) else 1)
        for parameter in trainer.model.parameters()
    )
    sequence_parallel = " with SP" if tp > 1 and config.parallel.sequence_parallel else ""
    fp8 = "no FP8" if trainer.recipe is None else f"FP8 with {config.fp8.recipe} scaling"
    fsdp = " with FSDP" + " and FP8 all-gather" * config.fp8.all_gather if config.parallel.fsdp else ""
    resume = f"\nresume  from {checkpoint}" if checkpoint else ""
    return (
        f"model   {size:,} parameters, {'bf16' if trainer.bf16 else 'fp32'}, {fp8}\n"
        f"layout  TP={tp}{sequence_parallel} x DP={world.dp_size}{fsdp} on {world.device.type}\n"
        f"data    {trainer.corpus.name}: {len(trainer.corpus.tokens):,} tokens, "
        f"{trainer.tokens_per_step:,} a step\n"
        f"output  {out_dir}{resume}"
    )


def _records(trainer: Trainer, first_step: int) -> Iterator[dict[str, float]]:
    """Trains, and yields the metrics of each step."""
    config, steps = trainer.config, trainer.config.train.steps
    for step in range(first_step, steps):
        started, lr = time.perf_counter(), learning_rate(config.optim, step, steps)
        results = trainer.step(step, lr)
        if config.debug.config is not None:
            debug.step()
        loss, grad_norm = results.tolist()  # The step's one wait for the device.
        record = {
            "step": step,
            "loss": loss,
            "grad_norm": grad_norm,
            "lr": lr,
            "tokens": (step + 1) * trainer.tokens_per_step,
            "tokens_per_s": round(trainer.tokens_per_step / (time.perf_counter() - started), 1),
        }
        if config.eval.every and ((step + 1) % config.eval.every == 0 or step + 1 == steps):
            record["val_loss"] = trainer.validation_loss().item()
        yield record


def _stop_if_diverged(record: dict[str, float]) -> None:
    step, loss, grad_norm = record["step"], record["loss"], record["grad_norm"]
    if not (math.isfinite(loss) and math.isfinite(grad_norm)):
        # Every rank sees the same numbers. The first to exit ends the job, so rank 0 must log before.
        dist.barrier()
        raise RunFailed(f"training diverged at step {step}: loss {loss:g}, gradient norm {grad_norm:g}")


def _restore(trainer: Trainer, checkpoint: Path) -> None:
    try:
        load_checkpoint(checkpoint, trainer.model, trainer.optimizer)
    except CheckpointError as error:
        raise unreadable(error) from None


def train(config: Config, corpus: Corpus) -> Path:
    """Collective. Starts the run, or goes on from its newest checkpoint. Returns the run's folder."""
    world, steps, is_first = build_world(config), config.train.steps, dist.get_rank() == 0
    with contextlib.ExitStack() as cleanup:
        out_dir = on_rank_0(lambda: claim_out_dir(config, cleanup))
        checkpoint, first_step = on_rank_0(lambda: starting_point(out_dir, config, corpus))
        trainer = Trainer(config, world, corpus)
        if checkpoint is not None:
            _restore(trainer, checkpoint)
        if first_step == steps:
            if is_first:
                print(f"the run in {out_dir} has already finished its {steps} steps", flush=True)
            return out_dir
        # Only now, so that a resume that is refused leaves the folder as it was.
        on_rank_0(lambda: start_logs(out_dir, config, first_step))
        if (source := debug_source(config)) is not None:
            debug.initialize(config_file=source, log_dir=out_dir, init_training_step=first_step)
            cleanup.callback(debug.end_debug)
        display = None
        if is_first:
            print(_describe(trainer, out_dir, checkpoint), flush=True)
            display = cleanup.enter_context(ProgressDisplay(steps, config.log.every, first_step))
        for record in _records(trainer, first_step):
            if display is not None:
                append_metrics(out_dir, record)
                display.show(record)
            _stop_if_diverged(record)
            done, every = int(record["step"]) + 1, config.checkpoint.every
            if every and (done % every == 0 or done == steps):
                save_step(trainer, out_dir, done)
    return out_dir
