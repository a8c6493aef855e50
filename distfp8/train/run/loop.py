"""A whole run on one rank of an existing process group."""

import contextlib
import math
import signal
import time
from pathlib import Path

import torch
import torch.distributed as dist

from distfp8 import CheckpointError, debug, load_checkpoint
from distfp8.checks import amax_group
from distfp8.train.config.fp8 import debug_source
from distfp8.train.config.schema import Config
from distfp8.train.console import complain, say
from distfp8.train.data.corpus import Corpus
from distfp8.train.errors import RunFailed, on_rank_0
from distfp8.train.model.optimizer import learning_rate
from distfp8.train.model.world import build_world
from distfp8.train.pretrained.load import load_weights
from distfp8.train.pretrained.run_files import record_files
from distfp8.train.run.checkpoints import save_step
from distfp8.train.run.metrics import MetricsLog, Record
from distfp8.train.run.outputs import claim_out_dir, start_logs
from distfp8.train.run.progress import ProgressDisplay, describe, warn_of_records
from distfp8.train.run.resume import Start, starting_point, unreadable
from distfp8.train.run.stop_request import StopRequest
from distfp8.train.run.trainer import Trainer
from distfp8.train.run.tuning import record_tuning


def _take_step(trainer: Trainer, step: int, request: StopRequest) -> tuple[Record, int]:
    """The metrics, and the signal that asks the run to stop or 0. All ranks get the same."""
    config, steps = trainer.config, trainer.config.train.steps
    started, lr = time.perf_counter(), learning_rate(config.optim, step, steps)
    results = trainer.step(step, lr)
    if config.debug.config is not None:
        debug.step()
    # The step's one wait for the device.
    loss, grad_norm, stop = torch.cat((results, request.of_any_rank())).tolist()
    record: Record = {
        "step": step,
        "loss": loss,
        "grad_norm": grad_norm,
        "lr": lr,
        "tokens": (step + 1) * trainer.tokens_per_step,
        "tokens_per_s": round(trainer.tokens_per_step / (time.perf_counter() - started), 1),
    }
    if not (math.isfinite(loss) and math.isfinite(grad_norm)):
        record["skipped"] = True
    if config.eval.every and ((step + 1) % config.eval.every == 0 or step + 1 == steps):
        record["val_loss"] = trainer.validation_loss().item()
    return record, int(stop)


def _end(message: str, status: int = 1) -> RunFailed:
    """Collective. The first rank to exit ends the job, so rank 0 must be done with its files before."""
    dist.barrier()
    return RunFailed(message, status)


def _save(trainer: Trainer, out_dir: Path, done: int, skipped: int, is_last_chance: bool) -> None:
    try:
        save_step(trainer, out_dir, done, skipped)
    except CheckpointError as error:
        if is_last_chance:
            raise _end(str(error)) from None
        if dist.get_rank() == 0:
            complain(f"{error}; training goes on, and the earlier checkpoints stay")


def _run_steps(trainer: Trainer, out_dir: Path, start: Start, cleanup: contextlib.ExitStack) -> None:
    config, skipped = trainer.config, start.skipped
    steps, every = config.train.steps, config.checkpoint.every
    request = cleanup.enter_context(StopRequest(trainer.world.device))
    cleanup.enter_context(amax_group.unchecked(trainer.amax_group))
    outputs: list[MetricsLog | ProgressDisplay] = []
    if dist.get_rank() == 0:
        say(describe(trainer, out_dir, start))
        warn_of_records(trainer.config.data)
        outputs.append(MetricsLog(out_dir, start.step))
        outputs.append(cleanup.enter_context(ProgressDisplay(steps, config.log.every, start.step)))
    for step in range(start.step, steps):
        record, stop = _take_step(trainer, step, request)
        for output in outputs:
            output.add(record)
        done, skipped = step + 1, skipped + 1 if "skipped" in record else 0
        if skipped > config.optim.max_skipped_steps or skipped == steps:
            raise _end(
                f"training diverged: steps {done - skipped} to {step} all had a non-finite loss or gradient "
                f"(optim.max_skipped_steps={config.optim.max_skipped_steps})"
            )
        # A folder whose newest checkpoint is not the last step's would pass for an unfinished run.
        if stop or (done == steps and (every or start.checkpoint)):
            _save(trainer, out_dir, done, skipped, is_last_chance=True)
        elif every and done % every == 0:
            _save(trainer, out_dir, done, skipped, is_last_chance=False)
        if stop and done < steps:
            cause = signal.Signals(stop).name
            raise _end(f"saved after {done} steps on {cause}; resume with out_dir={out_dir}", 128 + stop)


def train(config: Config, corpus: Corpus) -> Path:
    """Collective. Starts the run, or goes on from its newest checkpoint. Returns the run's folder."""
    world = build_world(config)
    with contextlib.ExitStack() as cleanup:
        out_dir = on_rank_0(lambda: claim_out_dir(config, cleanup))
        start = on_rank_0(lambda: starting_point(out_dir, config, corpus))
        trainer = Trainer(config, world, corpus)
        if start.checkpoint is not None:
            try:
                load_checkpoint(start.checkpoint, trainer.model, trainer.optimizer)
            except CheckpointError as error:
                raise unreadable(error) from None
        elif config.model.init_from is not None:
            start = start._replace(
                weights_from=load_weights(trainer.model, config.model, config.model.init_from)
            )
        if start.step == config.train.steps:
            if dist.get_rank() == 0:
                say(f"the run in {out_dir} has already finished its {start.step} steps")
            return out_dir
        # Only now, so that a resume that is refused leaves the folder as it was.
        on_rank_0(lambda: start_logs(out_dir, config, start.step, start.is_new))
        if start.checkpoint is None:
            on_rank_0(lambda: record_files(out_dir, config, corpus.tokenizer))
        if dist.get_rank() == 0:
            record_tuning(out_dir, world.device, start.step)
        if (source := debug_source(config)) is not None:
            debug.initialize(config_file=source, log_dir=out_dir, init_training_step=start.step)
            cleanup.callback(debug.end_debug)
        _run_steps(trainer, out_dir, start, cleanup)
    return out_dir
