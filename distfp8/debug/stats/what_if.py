"""Which FP8 copy a statistic describes: one that the layer made, or a what-if."""

from distfp8.debug.observed_tensor import Copy, ObservedTensor, Recast
from distfp8.debug.stats import stat_names
from distfp8.debug.stats.stat_names import COLUMNWISE, DELAYED_PREFIX, Source
from distfp8.quantization.plan import Cast, Slot
from distfp8.recipe import Float8BlockScaling, Float8CurrentScaling, Float8RowwiseScaling, MXFP8BlockScaling
from distfp8_kernels import BLOCK_1X128, BLOCK_128X128, PER_ROW, PER_TENSOR

_WHAT_IF_PLANS = {
    stat_names.CURRENT_PREFIX: Float8CurrentScaling().plan(),
    stat_names.ROWWISE_PREFIX: Float8RowwiseScaling().plan(),
    stat_names.BLOCK_PREFIX: Float8BlockScaling().plan(),
    stat_names.MX_PREFIX: MXFP8BlockScaling().plan(),
}


def _prefix_of(slot: Slot) -> str | None:
    """A static scale has none, nor have blocks that no built-in recipe uses."""
    if not isinstance(slot, Cast) or slot.source == "static":
        return None
    if slot.block == PER_TENSOR:
        return DELAYED_PREFIX if slot.source == "delayed" else stat_names.CURRENT_PREFIX
    if slot.block == PER_ROW:
        return stat_names.ROWWISE_PREFIX
    if slot.rule.e8m0:
        return stat_names.MX_PREFIX
    return stat_names.BLOCK_PREFIX if slot.block in (BLOCK_1X128, BLOCK_128X128) else None


def described_copy(observed: ObservedTensor, source: Source) -> Copy:
    columnwise, running = source.suffix == COLUMNWISE, observed.recipe_slots.rowwise
    copy, is_running = observed.copy(columnwise), source.prefix == _prefix_of(running)
    if source.prefix == DELAYED_PREFIX and running is not None and not is_running:
        raise RuntimeError(
            f"{observed.layer}: {DELAYED_PREFIX}* statistics need the DelayedScaling recipe, or MixedScaling "
            f"with a delayed {observed.name}"
        )
    if source.prefix not in _WHAT_IF_PLANS:
        return copy
    cast = observed.recipe_slots[columnwise] or running
    if not is_running:
        cast = _WHAT_IF_PLANS[source.prefix].uses[observed.name].rowwise
    assert isinstance(cast, Cast)
    # A feature may have replaced the recipe's cast, and a pass makes only the copies that it needs.
    slot = observed.slots.rowwise if copy is observed.rowwise else observed.slots.columnwise
    if is_running and copy is not None and slot == cast:
        return copy
    return Recast.of(cast._replace(dtype=running.dtype) if isinstance(running, Cast) else cast, columnwise)
