"""From accumulators to statistics, for all tensors at once."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from distfp8.debug.expert_names import COUNT
from distfp8.debug.stats import stat_names
from distfp8_kernels import statistics_buffer as buffer


class Totals(NamedTuple):
    """A row for each tensor. `fields` is laid out as an accumulator, of which the pivoted sums are unused."""

    fields: Tensor
    total: Tensor
    # The sum of squared distances from the mean.
    deviation: Tensor

    @property
    def numel(self) -> Tensor:
        return self.fields[:, buffer.COUNT]

    @property
    def mean(self) -> Tensor:
        return self.total / self.numel

    def deviation_from(self, mean: Tensor) -> Tensor:
        """Chan's rule: each row's squared distances from another mean."""
        return torch.where(self.numel > 0, self.deviation + self.numel * (self.mean - mean) ** 2, 0.0)


def merge(accumulators: Tensor, target: Tensor, rows: int) -> Totals:
    """Merges accumulator `i` into row `target[i]`."""
    count, pivot, shifted, shifted_squares = accumulators[:, : buffer.ABS_SUM].unbind(1)
    parts = Totals(accumulators, count * pivot + shifted, (shifted_squares - shifted**2 / count).clamp(min=0))
    fields = buffer.blank(rows, accumulators.device)
    fields[:, : buffer.MAX].index_add_(0, target, accumulators[:, : buffer.MAX])
    maxima = accumulators[:, buffer.MAX :]
    fields[:, buffer.MAX :].scatter_reduce_(0, target[:, None].expand_as(maxima), maxima, "amax")
    total = accumulators.new_zeros(rows).index_add_(0, target, parts.total)
    deviation = parts.deviation_from((total / fields[:, buffer.COUNT])[target])
    return Totals(fields, total, accumulators.new_zeros(rows).index_add_(0, target, deviation))


def statistics(totals: Totals) -> Tensor:
    """[tensors, len(COLUMNS)]. NaN and inf have the effect that they have in torch's own reductions."""
    field = totals.fields.unbind(1)
    count, has_nan = totals.numel, field[buffer.NANS] > 0
    largest, neg_min = (field[index].masked_fill(has_nan, math.nan) for index in (buffer.MAX, buffer.NEG_MIN))
    amax = torch.maximum(largest, neg_min).abs()
    spread = torch.where(largest == -neg_min, 0.0, totals.deviation).masked_fill(~amax.isfinite(), math.nan)
    values = {
        "min": -neg_min,
        "max": largest,
        "mean": totals.mean,
        "std": (spread / (count - 1)).sqrt(),
        "l1_norm": field[buffer.ABS_SUM],
        "l2_norm": field[buffer.SQUARES].sqrt(),
        "cur_amax": amax,
        "dynamic_range": torch.where(amax == 0, 0.0, amax.log2() - (-field[buffer.NEG_SMALLEST]).log2()),
        # Replicas are averaged, which leaves a fraction if they disagree.
        "nan_count": (field[buffer.NANS] - 1e-6).ceil(),
        "inf_count": (field[buffer.INFS] - 1e-6).ceil(),
        "underflows%": 100 * field[buffer.UNDERFLOWS] / count,
        "overflows%": 100 * field[buffer.OVERFLOWS] / count,
        "scale_inv_min": -field[buffer.NEG_SCALE_INV_MIN],
        "scale_inv_max": field[buffer.SCALE_INV_MAX],
        "mse": field[buffer.SQUARED_ERROR] / count,
        stat_names.BLOCKWISE: field[buffer.BLOCK_RANGE],
        stat_names.SCALAR: totals.mean,
        COUNT: count.round(),
    }
    return torch.stack([values[column] for column in stat_names.COLUMNS], dim=1)
