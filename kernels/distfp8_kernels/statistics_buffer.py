"""The float64 row that a statistics pass fills, and from which every statistic follows."""

import math

import torch
from torch import Tensor

# Sums of (x - pivot) keep the variance exact when the mean is far from 0.
COUNT, PIVOT, SHIFTED_SUM, SHIFTED_SQUARES = range(4)
ABS_SUM, SQUARES, NANS, INFS, UNDERFLOWS, OVERFLOWS, SQUARED_ERROR = range(4, 11)
# Maxima, which skip NaN. Minima are kept negated. "Smallest" is the least magnitude that is not 0.
MAX, NEG_MIN, NEG_SMALLEST, SCALE_INV_MAX, NEG_SCALE_INV_MIN, BLOCK_RANGE = range(11, 17)
WIDTH = 17

# The element that a scale was made for is no overflow, however the scale and its inverse were rounded.
OVERFLOW_SLACK = 1 + 2**-21


def blank(rows: int, device: torch.device | str) -> Tensor:
    buffers = torch.zeros(rows, WIDTH, dtype=torch.float64, device=device)
    buffers[:, MAX:] = -math.inf
    return buffers
