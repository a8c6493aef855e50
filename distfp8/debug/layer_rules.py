"""Applies the rules of all sections that select one layer."""

import dataclasses
import logging

from distfp8.debug import world
from distfp8.debug.output.messages import Messages
from distfp8.debug.rules import ChangeSlot, DisableGemm, EditContext, Rule, Watch, check_conflicts
from distfp8.quantization.plan import GEMM_TENSORS, Cast, Gemm, Plan, Slot

# A loop may make a new recipe, and so a new plan, at every step.
_MAX_PLANS = 16


def edited(plan: Plan, rules: list[Rule], context: EditContext) -> Plan:
    """GEMMs are disabled first, so that the order of sections does not matter."""
    gemms = {name: getattr(plan, name) for name in GEMM_TENSORS}
    for rule in rules:
        if isinstance(rule, DisableGemm) and not (rule.unless and rule.unless(context)):
            gemms[rule.gemm] = Gemm()
    for rule in rules:
        if isinstance(rule, ChangeSlot):
            field = ("left", "right", "result")[GEMM_TENSORS[rule.gemm].index(rule.tensor)]
            slot = rule.change(getattr(gemms[rule.gemm], field), context)
            gemms[rule.gemm] = dataclasses.replace(gemms[rule.gemm], **{field: slot})
    return Plan(**gemms)


def _describe(slot: Slot, fp8_gemm: bool) -> str:
    if not isinstance(slot, Cast):
        return "High Precision" if slot is None else "modify_tensor()"
    rows, cols = slot.block
    if rows is None:
        scales = f"{slot.source} scale"
    else:
        scales = "a scale for each " + ("row" if cols is None else f"{rows}x{cols} block")
    return f"{'Quantize' if fp8_gemm else 'FakeQuant'} ({scales}, {slot.dtype})"


class LayerRules:
    def __init__(self, name: str, rules: list[Rule], messages: Messages) -> None:
        check_conflicts(rules, f"layer {name}")
        self._name, self._messages = name, messages
        self._edits: list[Rule] = [rule for rule in rules if not isinstance(rule, Watch)]
        self.watches = [rule for rule in rules if isinstance(rule, Watch)]
        self._varies = any(not isinstance(rule, Watch) and rule.varies_by_step for rule in rules)
        self._step: int | None = None
        self._active: dict[str, list[Watch]] = {}
        # By id, because hashing a plan is slow. The entry keeps its key alive.
        self._plans: dict[int, tuple[Plan, Plan]] = {}

    def apply(self, recipe_plan: Plan, step: int) -> tuple[Plan, dict[str, list[Watch]]]:
        """The edited plan, and for each tensor the watches that fire at `step`."""
        if step != self._step:
            self._step, self._active = step, {}
            for watch in self.watches:
                if watch.schedule.fires(step):
                    self._active.setdefault(watch.tensor, []).append(watch)
            if self._varies:
                self._plans.clear()
        if id(recipe_plan) not in self._plans:
            if len(self._plans) == _MAX_PLANS:
                self._plans.clear()
            context = EditContext(self._name, step)
            plan = edited(recipe_plan, self._edits, context) if self._edits else recipe_plan
            self._plans[id(recipe_plan)] = recipe_plan, plan
            if (self._edits or self.watches) and world.global_rank() == 0:
                self._log(plan)
        return self._plans[id(recipe_plan)][1], self._active

    def _log(self, plan: Plan) -> None:
        for name, (left, right, _) in GEMM_TENSORS.items():
            gemm = getattr(plan, name)
            for tensor, slot in ((left, gemm.left), (right, gemm.right)):
                text = f"Tensor: {tensor}, gemm {name} - {_describe(slot, gemm.fp8)}"
                self._messages.log(logging.INFO, text, self._name)
