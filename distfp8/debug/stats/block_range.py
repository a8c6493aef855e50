"""The largest dynamic range within any block of a matrix."""

import math

import torch
from torch import Tensor


def _largest_range(size: Tensor, rows: int, cols: int) -> Tensor:
    # Zeros fill the last blocks, and take no part in a range.
    padded = torch.nn.functional.pad(size, (0, -size.shape[1] % cols, 0, -size.shape[0] % rows))
    blocks = padded.reshape(padded.shape[0] // rows, rows, padded.shape[1] // cols, cols)
    top = blocks.amax((1, 3)).double()
    bottom = torch.where(blocks > 0, blocks, math.inf).amin((1, 3)).double()
    return torch.where(top == 0, 0.0, top.log2() - bottom.log2()).max()


def block_range(matrix: Tensor, shapes: tuple[tuple[int, int], ...]) -> Tensor:
    size = matrix.abs()
    return torch.stack([_largest_range(size, *shape) for shape in shapes]).max()
