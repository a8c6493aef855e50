"""`ops.Identity`."""

from torch import Tensor

from distfp8.ops.operation import BasicOperation


class Identity(BasicOperation):
    """Returns its input."""

    def _run(self, x: Tensor) -> Tensor:
        return x
