"""The debugger between `initialize` and `end_debug`."""

import functools
import logging
import sys
import warnings
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from distfp8.checks.store import store_all_reduce
from distfp8.config_files import printable
from distfp8.debug import world
from distfp8.debug.agreement import Description, check_agreement
from distfp8.debug.expert_names import logged_name
from distfp8.debug.expert_pass import ExpertPass
from distfp8.debug.layer_rules import LayerRules
from distfp8.debug.observed_tensor import LayerPass, ObservedTensor
from distfp8.debug.output.dumps import QUANTIZED, DumpWriter
from distfp8.debug.output.messages import Messages
from distfp8.debug.output.write_guard import WriteGuard
from distfp8.debug.output.writer import LogWriter, ScalarSink
from distfp8.debug.rules import Watch
from distfp8.debug.sections import Section
from distfp8.debug.stats.collector import Collector
from distfp8.debug.stats.exchange import Exchange
from distfp8.debug.stats.shard_cast import with_materialized_copies
from distfp8.linear.hooks import Watchers
from distfp8.quantization.plan import Plan
from distfp8.scaling.delayed.state import live_layers
from distfp8.scaling.identity import LayerIdentity
from distfp8.scaling.requests import Copies
from distfp8_kernels import Groups

# What `log_scalar` and `inspect_tensor` give waits for a logged step, and must not pile up meanwhile.
MAX_STEPS_WITHOUT_EXCHANGE = 1000


def _on_any_rank(flags: list[list[bool]]) -> list[bool]:
    return [any(by_rank) for by_rank in zip(*flags, strict=True)]


class Session:
    def __init__(
        self,
        sections: list[Section],
        description: Description,
        log_dir: Path,
        step: int,
        sinks: dict[str, ScalarSink],
        with_text: bool,
    ) -> None:
        self.sections, self.log_dir, self.step = sections, log_dir, step
        self._description, self._guard = description, WriteGuard()
        # The TP groups that have compared configs. None once all ranks have.
        self._compared: set[ProcessGroup] | None = set() if world.size() == 1 else None
        self.messages = Messages(log_dir, self._guard)
        self.exchange, self.collector = Exchange(self.messages), Collector()
        watches = [rule for section in sections for rule in section.rules if isinstance(rule, Watch)]
        self.watched_tensors = {watch.tensor for watch in watches}
        self._schedules = {watch.schedule for watch in watches if watch.stats or watch.callback}
        stats = [source.label(column) for watch in watches for source, column in watch.stats]
        self._writer = LogWriter(log_dir, with_text, sinks, stats, self._guard)
        self._layers: dict[str, LayerRules] = {}
        # The layer and the index of each expert that has been watched, by its name in the log.
        self._experts: dict[str, tuple[str, int]] = {}
        self._observed_weights: set[tuple[LayerIdentity | str, int]] = set()
        self._dumps = DumpWriter(log_dir / "tensor_dumps")
        self._steps_without_exchange = 0
        self._has_trained = False
        # Any other step means a start or a resume.
        self._log_continues_at: int | None = None
        if world.global_rank() == 0:
            self.messages.write(logging.INFO, f"Debugging with {len(sections)} enabled sections")

    def rules_for(self, name: str) -> LayerRules:
        if name not in self._layers:
            rules = [rule for section in self.sections if section.selects(name) for rule in section.rules]
            self._layers[name] = LayerRules(name, rules, self.messages)
        return self._layers[name]

    def owner_named(self, name: str) -> tuple[str, int | None]:
        """The layer and the expert that a user's hook means by the name that it was given."""
        return self._experts.get(name, (name, None))

    def hook(
        self,
        layer: LayerIdentity,
        recipe_plan: Plan,
        training: bool,
        shape: torch.Size,
        groups: Groups | None,
    ) -> tuple[Plan, Watchers]:
        if self._compared is not None:
            self._compare_within(layer.layout.group, self._compared)
        plan, watches = self.rules_for(layer.name).apply(recipe_plan, self.step)
        if training and not self._has_trained:
            self._has_trained = True
            self.collector.drop_evaluation()
            self._observed_weights = {
                key for key in self._observed_weights if not isinstance(key[0], LayerIdentity)
            }
        # Evaluation is watched only in a run that does not train, where it is all there is to see.
        if not watches or training != self._has_trained:
            return plan, {}
        this_pass = LayerPass(layer, self.step, training, shape, recipe_plan, plan)
        experts = None if groups is None else self._begin_experts(this_pass, groups, watches)

        def watch(name: str, matrix: Tensor, copies: Copies | None) -> None:
            if experts is None:
                self.observe([this_pass.observed(name, matrix, copies)], watches[name], owner=layer)
            else:
                self.observe(experts.observed(name, matrix, copies), watches[name], owner=layer)

        return plan, {name: functools.partial(watch, name) for name in watches}

    def _begin_experts(
        self, this_pass: LayerPass, groups: Groups, watches: dict[str, list[Watch]]
    ) -> ExpertPass:
        """Waits for counts that are on the device."""
        layer = this_pass.layer
        assert layer.experts is not None
        counts = dict(zip(layer.experts.indices, groups.read_counts(), strict=True))
        self._experts |= {logged_name(layer.name, expert): (layer.name, expert) for expert in counts}
        # Dumps alone do not make a step on which the ranks exchange anything.
        if any(watch.stats or watch.callback for of_tensor in watches.values() for watch in of_tensor):
            self.collector.count_tokens(this_pass, counts, groups.device)
        return ExpertPass(this_pass, counts)

    def _compare_within(self, group: ProcessGroup | None, compared: set[ProcessGroup]) -> None:
        """For a debugger that started before the process group. Other stages cannot be waited for yet."""
        if group is not None and group not in compared:
            ranks = dist.get_process_group_ranks(group)
            check_agreement(self._description, self.step, "debug.initialize", ranks)
            compared.add(group)

    def observe(
        self, tensors: list[ObservedTensor], watches: list[Watch], owner: LayerIdentity | str
    ) -> None:
        """Takes a layer's tensor, or that of each of its experts. An `owner`'s weight counts once a step."""
        first = tensors[0]
        if first.name == "weight":
            if (owner, first.step) in self._observed_weights:
                return
            self._observed_weights.add((owner, first.step))
        self.collector.begin_turn(first)
        for observed in tensors:
            self._show(observed, watches)

    def _show(self, observed: ObservedTensor, watches: list[Watch]) -> None:
        forms = {form for watch in watches for form in watch.dump}
        callbacks = [watch.callback for watch in watches if watch.callback is not None]
        if QUANTIZED in forms or callbacks:
            observed = with_materialized_copies(observed)
        self.collector.observe(observed, [stat for watch in watches for stat in watch.stats])
        if forms:
            self._guard.write(self._dumps.folder, lambda: self._dumps.write(observed, forms))
        # Experts often have no tokens, and a hook that takes a mean or a maximum would fail on them.
        if observed.expert is None or observed.tensor.numel():
            for callback in callbacks:
                callback(observed)

    def end_step(self) -> None:
        step = self.step
        if step != self._log_continues_at:
            self._start_at(step)
        self.step = self._log_continues_at = step + 1
        self._observed_weights = set()
        self._dumps.end_step()
        self.collector.end_step()
        self._steps_without_exchange += 1
        if self._exchanges_at(step):
            self._steps_without_exchange = 0
            collector, self.collector = self.collector, Collector()
            self._writer.write(self.exchange.run(collector, step, list(self._layers)))
        elif self.collector.measurements and not self._logs_after(step):
            self._drop_unlogged()

    def _start_at(self, step: int) -> None:
        check_agreement(self._description, step, "debug.step", list(range(world.size())))
        self._compared = None
        if self._log_continues_at is None:
            self._warn_of_unmatched_sections()
        if world.global_rank() == 0:
            self._guard.write(self.log_dir, lambda: self._writer.start_at(step, self.messages))

    def _logs_after(self, step: int) -> bool:
        return any(schedule.fires_after(step) for schedule in self._schedules)

    def _exchanges_at(self, step: int) -> bool:
        if world.size() == 1:
            return bool(self.collector.measurements)
        # All ranks must decide alike, so only the config and the step have a say.
        overdue = self._steps_without_exchange >= MAX_STEPS_WITHOUT_EXCHANGE and self._logs_after(step)
        return overdue or any(schedule.fires(step) for schedule in self._schedules)

    def _drop_unlogged(self) -> None:
        text = "statistics were dropped: with several ranks they need a step on which the config logs"
        for measurement in self.collector.measurements:
            if measurement.step < self.step:
                self.messages.log(logging.WARNING, text, measurement.layer)
        self.collector = Collector()

    def _warn_of_unmatched_sections(self) -> None:
        """All ranks call this, since another pipeline stage may have the layer."""
        names = {layer.name for layer in live_layers()} | set(self._layers)
        matched = [any(map(section.selects, names)) for section in self.sections]
        if world.size() > 1:
            matched = store_all_reduce(matched, _on_any_rank, "debug.step", list(range(world.size())))
        examples = ", ".join(sorted(self._layers or names)[:3])
        hint = f" (names here: {examples})" if examples else ""
        for section, found in zip(self.sections, matched, strict=True):
            if not found and world.rank() == 0:
                text = f"{section.where}: this section matched no layer{hint}"
                self.messages.write(logging.WARNING, text, show=False)
                warnings.warn(printable(text), stacklevel=5)

    def close(self) -> None:
        # An exception on its way out has a better explanation.
        if self._log_continues_at is None and self.collector.measurements and sys.exception() is None:
            text = f"nothing was logged to {self.log_dir}: call debug.step() after each training step"
            self.messages.log(logging.WARNING, text)
        self._drop_unlogged()
        self.messages.show_unsent()
