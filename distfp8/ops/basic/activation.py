"""The activations. A gated one returns f(a) * b for the halves a and b of the last dimension."""

from typing import ClassVar

from torch import Tensor

from distfp8.linear.fusion import fused
from distfp8.linear.steps import ACTIVATIONS, Activation
from distfp8.ops.operation import BasicOperation, check_floating


class ActivationOperation(BasicOperation):
    """`cache_quantized_input` saves the input in FP8, so that backward sees it rounded."""

    _kind: ClassVar[str]
    glu_interleave_size: int | None = None

    def __init__(self, *, cache_quantized_input: bool = False) -> None:
        super().__init__()
        self.cache_quantized_input = cache_quantized_input

    def _activation(self) -> Activation:
        kind = ACTIVATIONS[self._kind]
        return Activation(kind.function, kind.gated, self.cache_quantized_input)

    def _run(self, x: Tensor) -> Tensor:
        check_floating(self, x)
        return fused(x, activation=self._activation())

    def extra_repr(self) -> str:
        return "cache_quantized_input=True" * self.cache_quantized_input


class GELU(ActivationOperation):
    """In its tanh form."""

    _kind = "gelu"


class QGELU(ActivationOperation):
    """x * sigmoid(1.702 x)."""

    _kind = "qgelu"


class ReLU(ActivationOperation):
    """max(x, 0)."""

    _kind = "relu"


class SReLU(ActivationOperation):
    """max(x, 0)²."""

    _kind = "srelu"


class SiLU(ActivationOperation):
    """x * sigmoid(x)."""

    _kind = "silu"


class GLU(ActivationOperation):
    """sigmoid(a) * b: the other way round from `torch.nn.GLU`."""

    _kind = "glu"


class GEGLU(ActivationOperation):
    """GELU(a) * b."""

    _kind = "geglu"


class QGEGLU(ActivationOperation):
    """QGELU(a) * b."""

    _kind = "qgeglu"


class ReGLU(ActivationOperation):
    """ReLU(a) * b."""

    _kind = "reglu"


class SReGLU(ActivationOperation):
    """SReLU(a) * b."""

    _kind = "sreglu"


class SwiGLU(ActivationOperation):
    """SiLU(a) * b. With `glu_interleave_size`, blocks of that many features belong to a and b in turn."""

    _kind = "swiglu"

    def __init__(
        self, *, cache_quantized_input: bool = False, glu_interleave_size: int | None = None
    ) -> None:
        super().__init__(cache_quantized_input=cache_quantized_input)
        size = self.glu_interleave_size = glu_interleave_size
        if size is not None and (isinstance(size, bool) or not isinstance(size, int) or size < 1):
            raise ValueError(f"glu_interleave_size must be a positive integer or None, not {size!r}")

    def _run(self, x: Tensor) -> Tensor:
        size = self.glu_interleave_size
        if size is not None:
            if not x.dim() or x.shape[-1] % (2 * size):
                raise ValueError(f"shape {tuple(x.shape)} does not end in pairs of blocks of {size}")
            x = x.unflatten(-1, (x.shape[-1] // (2 * size), 2, size)).transpose(-3, -2).flatten(-3)
        return super()._run(x)
