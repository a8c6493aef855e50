"""The rules of all sections that select one layer, merged."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from distfp8.debug.observed_tensor import ObservedTensor
from distfp8.debug.rules import Dump, Edit, EditContext, Watch, check_claims, edited
from distfp8.debug.sections import Section
from distfp8.debug.stats.stat_names import Stat
from distfp8.quantization.plan import Plan

# A loop may make a new recipe, and so a new plan, at every step.
_MAX_PLANS = 16


class Actions(NamedTuple):
    """All that is to be done with one tensor."""

    stats: tuple[Stat, ...]
    dump: Dump
    callbacks: tuple[Callable[[ObservedTensor], None], ...]

    @classmethod
    def of(cls, watches: list[Watch]) -> "Actions":
        return cls(
            tuple(stat for watch in watches for stat in watch.stats),
            Dump(*map(any, zip(Dump(), *(watch.dump for watch in watches), strict=True))),
            tuple(watch.callback for watch in watches if watch.callback is not None),
        )


class LayerRules:
    def __init__(self, name: str, sections: Iterable[Section]) -> None:
        self.name = name
        rules = [rule for section in sections if section.selects(name) for rule in section.rules]
        self.edits = [rule for rule in rules if isinstance(rule, Edit)]
        self.watches = [rule for rule in rules if isinstance(rule, Watch)]
        check_claims(self.edits, f"layer {name}")
        self._varies = any(edit.varies_by_step for edit in self.edits)
        self._step: int | None = None
        self._actions: dict[str, Actions] = {}
        # By id, because hashing a plan is slow. The entry keeps its key alive.
        self._plans: dict[int, tuple[Plan, Plan]] = {}

    def at_step(self, step: int) -> dict[str, Actions]:
        """What is to be done at `step`, by tensor."""
        if step != self._step:
            self._step = step
            firing = [watch for watch in self.watches if watch.schedule.fires(step)]
            tensors = {watch.tensor for watch in firing}
            self._actions = {
                name: Actions.of([watch for watch in firing if watch.tensor == name]) for name in tensors
            }
            if self._varies:
                self._plans.clear()
        return self._actions

    def plan(self, recipe_plan: Plan, step: int, log_plan: Callable[[str, Plan], None]) -> Plan:
        entry = self._plans.get(id(recipe_plan))
        if entry is None:
            if len(self._plans) == _MAX_PLANS:
                self._plans.clear()
            plan = (
                edited(recipe_plan, self.edits, EditContext(self.name, step)) if self.edits else recipe_plan
            )
            entry = self._plans[id(recipe_plan)] = recipe_plan, plan
            if self.edits or self.watches:
                log_plan(self.name, plan)
        return entry[1]
