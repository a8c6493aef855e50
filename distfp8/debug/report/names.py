"""What the names in a log mean, and how to show text that came from one."""

import functools
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

# The first GEMM of an operand uses its rowwise cast, the second its columnwise one.
GEMMS_OF = {"activation": ("fprop", "wgrad"), "weight": ("fprop", "dgrad"), "gradient": ("dgrad", "wgrad")}

UNDERFLOW, OVERFLOW = "underflows%", "overflows%"
# Not in the log: the root of `mse` as a percentage of the tensor's size.
ERROR = "error%"
DELAYED, CURRENT = "fp8_delayed_scaling", "fp8_current_scaling"
BLOCK_RECIPES = {
    "fp8_rowwise_scaling": "Float8RowwiseScaling",
    "fp8_block_scaling": "Float8BlockScaling",
    "mxfp8": "MXFP8BlockScaling",
}

_LISTED = 3
_FP8_STAT = re.compile(
    r"(?:(fp8_\w+_scaling|mxfp8)_)?(underflows%|overflows%|scale_inv_min|scale_inv_max|mse|error%)(_columnwise)?"
)


class Fp8Stat(NamedTuple):
    recipe: str
    measure: str
    columnwise: bool

    @property
    def name(self) -> str:
        prefix = f"{self.recipe}_" if self.recipe else ""
        return prefix + self.measure + ("_columnwise" if self.columnwise else "")

    @property
    def real(self) -> bool:
        """Whether this surely describes the cast that training used. Another prefix may be a what-if."""
        return self.recipe in ("", DELAYED)


@functools.lru_cache(maxsize=1024)
def parse_fp8(stat: str) -> Fp8Stat | None:
    match = _FP8_STAT.fullmatch(stat)
    return Fp8Stat(match[1] or "", match[2], bool(match[3])) if match else None


def limit(measure: str, tensor: str) -> float | None:
    """The percentage above which a cast counts as bad."""
    if measure == ERROR:
        # Half a unit in the last place of E5M2 and of E4M3: rounding alone cannot do more.
        return 12.5 if tensor == "gradient" else 6.25
    return {UNDERFLOW: 5.0, OVERFLOW: 0.1}.get(measure)


def is_head(layer: str) -> bool:
    """By the names that the trainer, Hugging Face, Megatron and torchtitan give it."""
    return layer.rpartition(".")[2] in ("lm_head", "output_layer") or layer in ("head", "output")


def model_order(layers: Iterable[str]) -> list[str]:
    """Keeps the log's order, but puts numbered blocks (`blocks.2.fc1`) in the order of their numbers."""
    first_seen: dict[str, int] = {}

    def key(name: str) -> tuple[int, int]:
        match = re.match(r"(.*?\.)(\d{1,9})(\.|$)", name)
        family, number = (match[1], int(match[2])) if match else (name, -1)
        return first_seen.setdefault(family, len(first_seen)), number

    return sorted(layers, key=key)


def listed(experts: Sequence[object]) -> str:
    """The first few, however many there are. A bare index would be read as a count."""
    first, more = ", ".join(map(str, experts[:_LISTED])), len(experts) - _LISTED
    return f"expert{'s' * (len(experts) > 1)} {first}" + (f" and {more:,} more" if more > 0 else "")


def of_experts(experts: Sequence[int | None]) -> str:
    """What follows a tensor's name. A dense tensor's expert is None."""
    named = [expert for expert in experts if expert is not None]
    return f" of {listed(named)}" if named else ""


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
