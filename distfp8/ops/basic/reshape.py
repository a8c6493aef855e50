"""`ops.Reshape`."""

from collections.abc import Iterable

from torch import Tensor

from distfp8.ops.operation import BasicOperation


class Reshape(BasicOperation):
    """As `torch.reshape`: one size may be -1."""

    def __init__(self, shape: Iterable[int]) -> None:
        super().__init__()
        self.shape = tuple(shape)
        if any(not isinstance(size, int) or size < -1 for size in self.shape) or self.shape.count(-1) > 1:
            raise ValueError(f"shape must be sizes, of which one may be -1, not {self.shape}")

    def _run(self, x: Tensor) -> Tensor:
        return x.reshape(self.shape)

    def extra_repr(self) -> str:
        return str(self.shape)
