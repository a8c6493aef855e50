"""What a feature turns into: edits of a layer's plan, and watches on its tensors."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from distfp8.config_files import ConfigError
from distfp8.debug.config.schedule import Schedule
from distfp8.debug.observed_tensor import ObservedTensor
from distfp8.debug.stats.stat_names import Stat
from distfp8.quantization.plan import Slot


class EditContext(NamedTuple):
    layer: str
    step: int


class DisableGemm(NamedTuple):
    """Runs a GEMM in high precision."""

    gemm: str
    unless: Callable[[EditContext], bool] | None = None
    varies_by_step: bool = False


class ChangeSlot(NamedTuple):
    """Replaces how one tensor of one GEMM is quantized. `where` is its place in the config."""

    where: str
    gemm: str
    tensor: str
    change: Callable[[Slot, EditContext], Slot]
    varies_by_step: bool = False


class Watch(NamedTuple):
    """Statistics to log of a tensor, forms of it to dump, or a function to call with it."""

    tensor: str
    schedule: Schedule
    stats: tuple[Stat, ...] = ()
    dump: tuple[str, ...] = ()
    callback: Callable[[ObservedTensor], None] | None = None


Rule = DisableGemm | ChangeSlot | Watch


def check_conflicts(rules: Iterable[Rule], scope: str) -> None:
    """Two rules may not change the same slot."""
    changes: dict[tuple[str, str], ChangeSlot] = {}
    for rule in rules:
        if isinstance(rule, ChangeSlot):
            first = changes.setdefault((rule.gemm, rule.tensor), rule)
            if first is not rule:
                raise ConfigError(
                    f"{rule.where}: the {rule.tensor} of {rule.gemm} in {scope} is already changed "
                    f"by {first.where}"
                )
