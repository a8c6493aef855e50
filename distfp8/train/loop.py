"""A whole run on one rank of an existing process group."""

import contextlib
import math
import time
from collections.abc import Iterator
from pathlib import Path

import torch.distributed as dist

from distfp8 import debug
from distfp8.train.config import Config
from distfp8.train.data import Corpus
from distfp8.train.errors import RunFailed
from distfp8.train.fp8 import debug_source
from distfp8.train.optimizer import learning_rate
from distfp8.train.outputs import append_metrics, claim_out_dir
from distfp8.train.progress import ProgressDisplay
from distfp8.train.trainer import Trainer
from distfp8.train.world import build_world


def _describe(trainer: Trainer, out_dir: Path) -> str:
    config, world, tp = trainer.config, trainer.world, trainer.config.parallel.tp
    size = sum(
        parameter.numel() * (tp if getattr(parameter, "tensor_model_parallel", False) else 1)
        for parameter in trainer.model.parameters()
    )
    sequence_parallel = " with SP" if tp > 1 and config.parallel.sequence_parallel else ""
    fp8 = "no FP8" if trainer.recipe is None else f"FP8 with {config.fp8.recipe} scaling"
    return (
        f"model   {size:,} parameters, {'bf16' if trainer.bf16 else 'fp32'}, {fp8}\n"
        f"layout  TP={tp}{sequence_parallel} x DP={world.dp_size} on {world.device.type}\n"
        f"data    {trainer.corpus.name}: {len(trainer.corpus.tokens):,} tokens, "
        f"{trainer.tokens_per_step:,} a step\n"
        f"output  {out_dir}"
    )


def _records(trainer: Trainer) -> Iterator[dict[str, float]]:
    """Trains, and yields the metrics of each step."""
    config, steps = trainer.config, trainer.config.train.steps
    for step in range(steps):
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
        if not (math.isfinite(loss) and math.isfinite(grad_norm)):
            # Every rank sees the same numbers. The first to exit ends the job, so rank 0 must log before.
            dist.barrier()
            raise RunFailed(f"training diverged at step {step}: loss {loss:g}, gradient norm {grad_norm:g}")


def train(config: Config, corpus: Corpus) -> Path:
    """Collective. Returns the run's folder."""
    world = build_world(config)
    out_dir = claim_out_dir(config)
    with contextlib.ExitStack() as cleanup:
        if (source := debug_source(config)) is not None:
            debug.initialize(config_file=source, log_dir=out_dir)
            cleanup.callback(debug.end_debug)
        trainer = Trainer(config, world, corpus)
        display = None
        if dist.get_rank() == 0:
            print(_describe(trainer, out_dir), flush=True)
            display = cleanup.enter_context(ProgressDisplay(config.train.steps, config.log.every))
        for record in _records(trainer):
            if display is not None:
                append_metrics(out_dir, record)
                display.show(record)
    return out_dir
