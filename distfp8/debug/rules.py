"""What a feature turns into: edits of a layer's plan, and watches on its tensors."""

import dataclasses
import enum
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from distfp8.config_files import ConfigError
from distfp8.debug.config.schedule import Schedule
from distfp8.debug.observed_tensor import ObservedTensor
from distfp8.debug.stats.stat_names import Stat
from distfp8.quantization.plan import GEMM_TENSORS, Gemm, Plan, Slot


class Stage(enum.IntEnum):
    """Edits apply in this order, so that the order of sections does not matter."""

    LEAVE_FP8 = 0
    CHANGE_SLOT = 1


class EditContext(NamedTuple):
    layer: str
    step: int


@dataclass(frozen=True)
class Edit:
    where: str
    stage: Stage
    gemm: str
    # The tensor whose slot it replaces. Two edits may not claim the same one.
    tensor: str | None
    apply: Callable[[Gemm, EditContext], Gemm]
    varies_by_step: bool = False


class Dump(NamedTuple):
    high_precision: bool = False
    quantized: bool = False


NO_DUMP = Dump()


@dataclass(frozen=True)
class Watch:
    """Statistics to log of a tensor, forms of it to dump, or a function to call with it."""

    tensor: str
    schedule: Schedule
    stats: tuple[Stat, ...] = ()
    dump: Dump = NO_DUMP
    callback: Callable[[ObservedTensor], None] | None = None


Rule = Edit | Watch


def _field(gemm: str, tensor: str) -> str:
    return ("left", "right", "result")[GEMM_TENSORS[gemm].index(tensor)]


def slot_of(plan: Gemm, gemm: str, tensor: str) -> Slot:
    return getattr(plan, _field(gemm, tensor))


def with_slot(plan: Gemm, gemm: str, tensor: str, slot: Slot) -> Gemm:
    return dataclasses.replace(plan, **{_field(gemm, tensor): slot})  # type: ignore[arg-type]


def check_claims(edits: Iterable[Edit], layer: str) -> None:
    claims: dict[tuple[str, str], Edit] = {}
    for edit in edits:
        if (
            edit.tensor is not None
            and (first := claims.setdefault((edit.gemm, edit.tensor), edit)) is not edit
        ):
            raise ConfigError(
                f"{edit.where}: the {edit.tensor} of {edit.gemm} in {layer} is already changed "
                f"by {first.where}"
            )


def edited(plan: Plan, edits: Iterable[Edit], context: EditContext) -> Plan:
    gemms = {name: getattr(plan, name) for name in GEMM_TENSORS}
    for edit in sorted(edits, key=lambda edit: edit.stage):
        gemms[edit.gemm] = edit.apply(gemms[edit.gemm], context)
    return Plan(**gemms)
