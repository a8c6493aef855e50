"""A tensor's ordinary statistics, and what its FP8 copy lost."""

import math

import torch
from torch import Tensor

from distfp8_kernels import statistics_buffer as fields
from distfp8_kernels.formats import FP8_MAX
from distfp8_kernels.matrix import QuantizedMatrix


def _count_elements(x: Tensor, buffer: Tensor) -> None:
    buffer[fields.COUNT].fill_(x.numel())
    buffer[fields.NANS], buffer[fields.INFS] = x.isnan().sum(), x.isinf().sum()


def statistics(x: Tensor, buffer: Tensor) -> None:
    wide = x.double()
    pivot, size = wide[0, 0].nan_to_num(0.0, 0.0, 0.0), wide.abs()
    shifted = wide - pivot
    _count_elements(x, buffer)
    buffer[fields.PIVOT] = pivot
    buffer[fields.SHIFTED_SUM], buffer[fields.SHIFTED_SQUARES] = shifted.sum(), shifted.square_().sum()
    buffer[fields.ABS_SUM], buffer[fields.SQUARES] = size.sum(), wide.square().sum()
    buffer[fields.MAX] = wide.nan_to_num(-math.inf, math.inf, -math.inf).max()
    buffer[fields.NEG_MIN] = -wide.nan_to_num(math.inf, math.inf, -math.inf).min()
    buffer[fields.NEG_SMALLEST] = -torch.where(size > 0, size, math.inf).min()


def fp8_statistics(x: Tensor, copy: QuantizedMatrix, buffer: Tensor) -> None:
    x, data, scale_inv = x.float(), copy.data.float(), copy.element_scale_inv()
    _count_elements(x, buffer)
    buffer[fields.SQUARED_ERROR] = (x.double() - data.double() * scale_inv.double()).square_().sum()
    buffer[fields.UNDERFLOWS] = ((x != 0) & (data == 0)).sum()
    limit = FP8_MAX[copy.data.dtype] * fields.OVERFLOW_SLACK
    buffer[fields.OVERFLOWS] = (x.abs() > limit * scale_inv).sum()
    buffer[fields.SCALE_INV_MAX], buffer[fields.NEG_SCALE_INV_MIN] = scale_inv.max(), -scale_inv.min()
