"""Transformer Engine's padding of each expert's rows, for scripts that call it. Our layers need none."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from distfp8.recipe import MXFP8BlockScaling
from distfp8.scaling.scope import this_thread


class _Padding(nn.Module):
    def __init__(self, num_gemms: int, align_size: int | None = None) -> None:
        super().__init__()
        if align_size is not None and align_size < 1:
            raise ValueError(f"align_size must be positive, not {align_size}")
        self.num_gemms, self.align_size = num_gemms, align_size

    def _places(self, m_splits: Sequence[int] | Tensor) -> tuple[Tensor, list[int]]:
        """Where each row stands among the padded ones, and the padded counts."""
        counts = torch.as_tensor(m_splits, device="cpu")
        if counts.shape != (self.num_gemms,) or (counts < 0).any():
            raise ValueError(f"m_splits must be {self.num_gemms} counts, not {counts.tolist()}")
        size = self.align_size or (32 if isinstance(this_thread.scope.recipe, MXFP8BlockScaling) else 16)
        padding = -counts % size
        shifts = (padding.cumsum(0) - padding).repeat_interleave(counts)
        return torch.arange(len(shifts), device="cpu") + shifts, (counts + padding).tolist()

    def _check_rows(self, inp: Tensor, rows: int) -> None:
        if len(inp) != rows:
            raise ValueError(
                f"{type(self).__name__}: m_splits make {rows} rows, but the input has {len(inp)}"
            )


class Fp8Padding(_Padding):
    """Fills each expert's rows up with zeros to a multiple of `align_size`: by default 16, under MXFP8 32."""

    def forward(self, inp: Tensor, m_splits: Sequence[int] | Tensor) -> tuple[Tensor, list[int]]:
        """Returns the padded rows and their counts."""
        places, padded = self._places(m_splits)
        self._check_rows(inp, len(places))
        return inp.new_zeros(sum(padded), *inp.shape[1:]).index_put((places,), inp), padded


class Fp8Unpadding(_Padding):
    """Drops the rows that `Fp8Padding` added."""

    def forward(self, inp: Tensor, m_splits: Sequence[int] | Tensor) -> Tensor:
        """`m_splits` are the counts before the padding."""
        places, padded = self._places(m_splits)
        self._check_rows(inp, sum(padded))
        return inp[places]
