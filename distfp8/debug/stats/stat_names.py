"""The statistics that exist, and how their names are written."""

import difflib
from collections.abc import Mapping
from typing import NamedTuple

from distfp8.debug.config.settings import Settings
from distfp8.debug.expert_names import COUNT

ORDINARY = (
    "min",
    "max",
    "mean",
    "std",
    "l1_norm",
    "l2_norm",
    "cur_amax",
    "dynamic_range",
    "nan_count",
    "inf_count",
)
FP8 = ("underflows%", "overflows%", "scale_inv_min", "scale_inv_max", "mse")
BLOCKWISE = "max_blockwise_dynamic_range"
# What `log_scalar` logs is the mean of its values, under the name in `Source.prefix`.
SCALAR = ""
COLUMNS = (*ORDINARY, *FP8, BLOCKWISE, SCALAR, COUNT)

DELAYED_PREFIX, CURRENT_PREFIX = "fp8_delayed_scaling_", "fp8_current_scaling_"
ROWWISE_PREFIX, BLOCK_PREFIX, MX_PREFIX = "fp8_rowwise_scaling_", "fp8_block_scaling_", "mxfp8_"
COLUMNWISE = "_columnwise"


class Source(NamedTuple):
    """One pass over a tensor, which gives several statistics."""

    kind: str
    prefix: str = ""
    suffix: str = ""
    # Of the blockwise range: the shapes of the blocks.
    blocks: tuple[tuple[int, int], ...] = ()

    def label(self, column: str) -> str:
        return f"{self.prefix}{column}{self.suffix}"


class Stat(NamedTuple):
    source: Source
    column: str


def _blockwise(options: Settings, tensor: str) -> Stat:
    options.allow_only(["block_size", "dims"])
    size, dims = options.integer("block_size", 32, least=1), options.integer("dims", 1, least=1)
    if dims > 2:
        options.fail("dims", f"dims must be 1 or 2, not {dims}")
    both = tensor in ("activation", "weight")
    suffix = f"_block_size_{size}_dims_{dims}" + ("_max_over_orientations" if both else "")
    rows = size if dims == 2 else 1
    blocks = ((rows, size), (size, rows)) if both and dims == 1 else ((rows, size),)
    return Stat(Source("blockwise", suffix=suffix, blocks=blocks), BLOCKWISE)


def parse_ordinary(settings: Settings, entry: object, tensor: str) -> Stat:
    if isinstance(entry, Mapping):
        holder = settings.child("stats", entry)
        holder.allow_only([BLOCKWISE])
        return _blockwise(holder.child(BLOCKWISE, holder.required(BLOCKWISE) or {}), tensor)
    if str(entry).lower() in FP8:
        settings.fail("stats", f"{entry} is a statistic of LogFp8TensorStats")
    name = settings.as_choice("stats", entry, (*ORDINARY, BLOCKWISE), "statistic")
    if name == BLOCKWISE:
        return _blockwise(settings.child("stats", {}), tensor)
    return Stat(Source("ordinary"), name)


_FP8_STATS = {
    f"{prefix}{spelling}{suffix}": Stat(Source("fp8", prefix, suffix), column)
    for prefix in ("", DELAYED_PREFIX, CURRENT_PREFIX, ROWWISE_PREFIX, BLOCK_PREFIX, MX_PREFIX)
    for suffix in ("", COLUMNWISE)
    for column in FP8
    # Older configs leave out the percent sign.
    for spelling in (column, column.removesuffix("%"))
}


def parse_fp8(settings: Settings, entry: object, tensor: str) -> Stat:
    if str(entry).lower() in ORDINARY:
        settings.fail("stats", f"{entry} is a statistic of LogTensorStats")
    # The full list is too long for a message about a name that is like none of them.
    choices = _FP8_STATS if difflib.get_close_matches(str(entry).lower(), _FP8_STATS, n=1) else FP8
    return _FP8_STATS[settings.as_choice("stats", entry, choices, "statistic")]
