"""What a run prints: its set-up, then a progress bar on a terminal and plain lines anywhere else."""

import contextlib
import sys
from pathlib import Path
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from distfp8.config_files import printable
from distfp8.persistence.errors import first_few
from distfp8.train.config.schema import DataConfig
from distfp8.train.console import complain, say
from distfp8.train.run.metrics import Record
from distfp8.train.run.resume import Start
from distfp8.train.run.trainer import Trainer
from distfp8.train.run.tuning import tuning_in_use

# Whoever trains on such a file probably means the text in one field.
_RECORD_SUFFIXES = (".csv", ".json", ".jsonl", ".ndjson", ".tsv")


def describe(trainer: Trainer, out_dir: Path, start: Start) -> str:
    config, world, tp = trainer.config, trainer.world, trainer.config.parallel.tp
    size = sum(
        parameter.numel() * (tp if getattr(parameter, "tensor_model_parallel", False) else 1)
        for parameter in trainer.model.parameters()
    )
    sequence_parallel = " with SP" if tp > 1 and config.parallel.sequence_parallel else ""
    sequence_parallel += ", pipelined" * config.parallel.pipelined
    sequence_parallel += ", FP8 reduce-scatter" * config.parallel.fp8_reduce_scatter
    fp8 = "no FP8" if trainer.recipe is None else f"FP8 with {config.fp8.recipe} scaling"
    fsdp = " with FSDP" + " and FP8 all-gather" * config.fp8.all_gather if config.parallel.fsdp else ""
    origin = start.checkpoint or "step 0: the run in this folder stopped before its first checkpoint"
    resume = "" if start.is_new else f"\nresume  from {origin}"
    notes = "".join(
        f"text    {printable(first_few(paths))}: {note}\n" for note, paths in trainer.corpus.notes.items()
    )
    if (tuning := tuning_in_use(world.device)) is not None:
        notes += f"tuning  {printable(str(tuning.path))}\n"
    source = f"weights {printable(start.weights_from)}\n" if start.weights_from else ""
    return (
        f"model   {size:,} parameters, {'bf16' if trainer.bf16 else 'fp32'}, {fp8}\n{source}"
        f"layout  TP={tp}{sequence_parallel} x DP={world.dp_size}{fsdp} on {world.device.type}\n"
        f"data    {trainer.corpus.name}: {len(trainer.corpus.tokens):,} tokens, "
        f"{trainer.tokens_per_step:,} a step\n{notes}"
        f"output  {out_dir}{resume}"
    )


def warn_of_records(data: DataConfig) -> None:
    paths = [path for path in data.path + data.val_path if Path(path).suffix.lower() in _RECORD_SUFFIXES]
    if paths and data.text_field is None:
        complain(
            f"warning: {printable(first_few(paths))} is read as plain text, so the model learns "
            "the JSON or CSV itself, with its keys, quotes and escapes. To train on one field of JSON "
            "Lines, set data.text_field."
        )


class ProgressDisplay:
    def __init__(self, steps: int, line_every: int, first_step: int) -> None:
        self.steps, self.line_every = steps, line_every
        self.bar: Progress | None = None
        console = Console()
        if sys.stdout.isatty() and console.is_interactive:
            columns = (
                BarColumn(bar_width=24),
                MofNCompleteColumn(),
                TextColumn("{task.description}"),
                TimeRemainingColumn(elapsed_when_finished=True),
            )
            self.bar = Progress(*columns, console=console, refresh_per_second=4)
            self.task = self.bar.add_task("starting", total=steps, completed=first_step)

    def __enter__(self) -> Self:
        if self.bar:
            self.bar.start()
            # A rank that is killed would leave the cursor hidden.
            self.bar.console.show_cursor()
        return self

    def __exit__(self, *exception: object) -> None:
        if self.bar:
            # The terminal may have closed.
            with contextlib.suppress(OSError):
                self.bar.stop()

    def add(self, record: Record) -> None:
        step = int(record["step"])
        summary = f"loss {record['loss']:.4f}  {record['tokens_per_s']:,.0f} tokens/s"
        line = f"step {step:>{len(str(self.steps - 1))}}  {summary}"
        if self.bar:
            self.bar.update(self.task, completed=step + 1, description=summary)
        if "skipped" in record:
            complain(f"skipped step {step}: loss {record['loss']:g}, gradient norm {record['grad_norm']:g}")
        if "val_loss" in record:
            say(f"{line}  validation loss {record['val_loss']:.4f}")
        elif not self.bar and (step % self.line_every == 0 or step == self.steps - 1):
            say(line)
