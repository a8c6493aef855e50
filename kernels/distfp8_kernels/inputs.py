"""What every cast does with its arguments first."""

import functools

from torch import Tensor

from distfp8_kernels import reference
from distfp8_kernels.backend import producer_backend
from distfp8_kernels.formats import HIGH_PRECISION_DTYPES, Block
from distfp8_kernels.producers import Source


@functools.cache
def check_block(block: Block) -> None:
    if any(extent is not None and 128 % extent for extent in block):
        raise ValueError(f"each side of a block must divide 128 or be a whole axis, unlike {block}")


def materialize(x: Source) -> Tensor:
    """The values of `x`. A producer computes them once."""
    if isinstance(x, Tensor):
        return x
    if x.value is None:
        x.value = producer_backend(x).materialize(x)
    return x.value


def readable(x: Source) -> Source:
    """`x` as its back end casts it. Only the Triton kernels compute a producer on the way."""
    if x.dtype not in HIGH_PRECISION_DTYPES:
        raise TypeError(f"FP8 casts take float32, bfloat16 or float16 tensors, not {x.dtype}")
    if isinstance(x, Tensor) or (x.value is None and producer_backend(x) is not reference):
        return x
    return materialize(x)
