"""The debugger between `initialize` and `end_debug`."""

import functools
import logging
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path

import torch
from torch import Tensor

from distfp8.debug.collector import Collector
from distfp8.debug.config import Section
from distfp8.debug.dumps import DumpWriter
from distfp8.debug.exchange import Exchange
from distfp8.debug.layer_rules import Due, LayerRules
from distfp8.debug.messages import Messages, global_rank
from distfp8.debug.part_cast import with_bytes
from distfp8.debug.reader import Record
from distfp8.debug.reduction import world
from distfp8.debug.rules import Watch, slot_of
from distfp8.debug.sighting import LayerPass, Sighting
from distfp8.debug.unmatched import unmatched_sections
from distfp8.debug.writer import LogWriter, scalar_name
from distfp8.functional.hooks import Watchers
from distfp8.quantization.caster import Copies
from distfp8.quantization.delayed import live_layers
from distfp8.quantization.identity import LayerIdentity
from distfp8.quantization.plan import GEMM_TENSORS, Cast, Plan

# Takes (name, value, step).
ScalarSink = Callable[[str, float, int], object]


def _scales(cast: Cast) -> str:
    rows, cols = cast.block
    if rows is None:
        return f"{cast.source} scale"
    return "a scale for each " + ("row" if cols is None else f"{rows}x{cols} block")


class Session:
    def __init__(
        self, sections: list[Section], log_dir: Path, step: int, sinks: list[ScalarSink], with_text: bool
    ) -> None:
        self.sections, self.log_dir, self.step, self.sinks = sections, log_dir, step, sinks
        self.messages, self.writer = Messages(log_dir), LogWriter(log_dir, with_text)
        self.exchange, self.collector = Exchange(self.messages), Collector()
        watches = [rule for section in sections for rule in section.rules if isinstance(rule, Watch)]
        self.watched_tensors = {watch.tensor for watch in watches}
        self._schedules = {watch.schedule for watch in watches if watch.stats or watch.callback}
        labels = dict.fromkeys(source.label(column) for watch in watches for source, column in watch.stats)
        self._stat_order = {label: position for position, label in enumerate(labels)}
        self._layers: dict[str, LayerRules] = {}
        self._weights_seen: set[tuple[LayerIdentity | str, int]] = set()
        self._dumps = DumpWriter()
        self._has_trained = self._has_stepped = False
        # Any other step means a start or a resume.
        self._log_continues_at: int | None = None
        if global_rank() == 0:
            self.writer.create()
            self.messages.write(logging.INFO, f"Debugging with {len(sections)} enabled sections")

    def rules_for(self, name: str) -> LayerRules:
        if name not in self._layers:
            self._layers[name] = LayerRules(name, self.sections)
        return self._layers[name]

    def hook(
        self, layer: LayerIdentity, recipe_plan: Plan, training: bool, shape: torch.Size
    ) -> tuple[Plan, Watchers]:
        rules, step = self.rules_for(layer.name), self.step
        due = rules.at_step(step)
        plan = rules.plan(recipe_plan, step, self._announce)
        if training and not self._has_trained:
            self._has_trained = True
            self.collector.drop_evaluation()
            self._weights_seen = {key for key in self._weights_seen if not isinstance(key[0], LayerIdentity)}
        # Evaluation is watched only in a run that does not train, where it is all there is to see.
        if not due or training != self._has_trained:
            return plan, {}
        this_pass = LayerPass(layer, step, training, shape, recipe_plan, plan)

        def watch(name: str, matrix: Tensor, copies: Copies | None) -> None:
            self.see(this_pass.sighting(name, matrix, copies), due[name], owner=layer)

        return plan, {name: functools.partial(watch, name) for name in due}

    def see(self, seen: Sighting, due: Due, owner: LayerIdentity | str) -> None:
        """The weight of an `owner` counts once a step."""
        if seen.name == "weight":
            if (owner, seen.step) in self._weights_seen:
                return
            self._weights_seen.add((owner, seen.step))
        if due.dump.quantized or due.callbacks:
            seen = with_bytes(seen)
        self.collector.observe(seen, due.stats)
        if any(due.dump):
            self._dumps.write(self.log_dir / "tensor_dumps" / f"rank_{global_rank()}", seen, due.dump)
        for callback in due.callbacks:
            callback(seen)

    def _announce(self, layer: str, plan: Plan) -> None:
        for gemm, tensors in GEMM_TENSORS.items() if global_rank() == 0 else ():
            gemm_plan = getattr(plan, gemm)
            for tensor in tensors[:2]:
                slot = slot_of(gemm_plan, gemm, tensor)
                how = "High Precision" if slot is None else "modify_tensor()"
                if isinstance(slot, Cast):
                    how = f"{'Quantize' if gemm_plan.fp8 else 'FakeQuant'} ({_scales(slot)}, {slot.dtype})"
                text = f"Tensor: {tensor}, gemm {gemm} - {how}"
                self.messages.log(logging.INFO, text, layer, key=text)

    def end_step(self) -> None:
        step = self.step
        if not self._has_stepped:
            self._has_stepped = True
            self._warn_of_unmatched_sections()
        if step != self._log_continues_at and global_rank() == 0:
            for path in self.writer.start_at(step):
                self.messages.write(logging.WARNING, f"A new run starts at step 0; the old log is now {path}")
        self.step = self._log_continues_at = step + 1
        self._weights_seen, self._dumps = set(), DumpWriter()
        # All ranks must decide alike, so with several only the config has a say.
        if self.collector.observations if world()[1] == 1 else any(s.fires(step) for s in self._schedules):
            collector, self.collector = self.collector, Collector()
            self._publish(self.exchange.run(collector, step, list(self._layers)))
        elif self.collector.observations and not any(s.fires_after(step) for s in self._schedules):
            self._drop_unlogged()

    def _drop_unlogged(self) -> None:
        text = "statistics were dropped: with several ranks they need a step on which the config logs"
        for seen in self.collector.observations:
            if seen.step < self.step:
                self.messages.log(logging.WARNING, text, seen.layer, key=text)
        self.collector = Collector()

    def _warn_of_unmatched_sections(self) -> None:
        names = {layer.name for layer in live_layers()} | set(self._layers)
        for section in unmatched_sections(self.sections, names):
            examples = ", ".join(sorted(self._layers or names)[:3])
            text = f"{section.where}: this section matched no layer" + (
                examples and f" (names here: {examples})"
            )
            self.messages.write(logging.WARNING, text, show=False)
            warnings.warn(text, stacklevel=4)

    def _publish(self, records: Iterable[Record]) -> None:
        if global_rank() != 0 and not self.sinks:
            return
        layers: dict[str, int] = {}
        tensors: dict[tuple[str, str], int] = {}
        ordered = sorted(
            records,
            key=lambda record: (
                record["step"],
                layers.setdefault(record["layer"], len(layers)),
                tensors.setdefault((record["layer"], record["tensor"]), len(tensors)),
                self._stat_order.get(record["stat"], len(self._stat_order)),
            ),
        )
        if global_rank() == 0:
            self.writer.write(ordered)
        for sink in self.sinks:
            for record in ordered:
                sink(scalar_name(record), record["value"], record["step"])

    def close(self) -> None:
        self._drop_unlogged()
        self.messages.close()
