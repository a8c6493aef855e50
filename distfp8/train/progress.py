"""A progress bar on a terminal, and plain lines anywhere else."""

import sys
from collections.abc import Mapping
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn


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
            self.bar.stop()

    def show(self, record: Mapping[str, float]) -> None:
        step = int(record["step"])
        summary = f"loss {record['loss']:.4f}  {record['tokens_per_s']:,.0f} tokens/s"
        line = f"step {step:>{len(str(self.steps - 1))}}  {summary}"
        if self.bar:
            self.bar.update(self.task, completed=step + 1, description=summary)
        if "val_loss" in record:
            print(f"{line}  validation loss {record['val_loss']:.4f}", flush=True)
        elif not self.bar and (step % self.line_every == 0 or step == self.steps - 1):
            print(line, flush=True)
