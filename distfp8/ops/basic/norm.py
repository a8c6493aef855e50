"""`ops.LayerNorm` and `ops.RMSNorm`."""

from collections.abc import Sequence

import torch
from torch import Tensor

from distfp8.nn import norms
from distfp8.ops.operation import BasicOperation


class NormOperation(BasicOperation, norms._Norm):  # type: ignore[misc]
    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        *,
        eps: float = 1e-5,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
        zero_centered_gamma: bool = False,
        sm_margin: int = 0,
        sequence_parallel: bool = False,
    ) -> None:
        if sm_margin != 0:
            raise ValueError("sm_margin is not supported: the kernels use all multiprocessors")
        super().__init__(
            normalized_shape,
            eps,
            zero_centered_gamma=zero_centered_gamma,
            sequence_parallel=sequence_parallel,
            dtype=dtype,
            device=device,
        )

    def _run(self, x: Tensor) -> Tensor:
        return norms._Norm.forward(self, x)


class LayerNorm(NormOperation, norms.LayerNorm):  # type: ignore[misc]
    """`distfp8.LayerNorm` as an op."""


class RMSNorm(NormOperation, norms.RMSNorm):  # type: ignore[misc]
    """`distfp8.RMSNorm` as an op."""
