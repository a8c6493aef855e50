"""`ops.ConstantScale`."""

from torch import Tensor

from distfp8.ops.operation import BasicOperation


class ConstantScale(BasicOperation):
    """x * scale."""

    def __init__(self, scale: float) -> None:
        super().__init__()
        if not isinstance(scale, int | float):
            raise TypeError(f"scale must be a number, not {type(scale).__name__}")
        self.scale = scale

    def _run(self, x: Tensor) -> Tensor:
        return x * self.scale

    def extra_repr(self) -> str:
        return str(self.scale)
