"""The steps of a fused call, as modules and ops describe them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from distfp8.linear.call import Call
from distfp8.linear.state import Counts, LinearState


class Norm(NamedTuple):
    eps: float
    rms: bool
    zero_centered: bool


class Activation(NamedTuple):
    """One of `distfp8_kernels.producers.FUNCTIONS`. With `saves_fp8`, backward sees its input rounded."""

    function: str
    gated: bool
    saves_fp8: bool = False


# Transformer Engine's names.
ACTIVATIONS = {
    "gelu": Activation("gelu", False),
    "geglu": Activation("gelu", True),
    "qgelu": Activation("qgelu", False),
    "qgeglu": Activation("qgelu", True),
    "relu": Activation("relu", False),
    "reglu": Activation("relu", True),
    "srelu": Activation("srelu", False),
    "sreglu": Activation("srelu", True),
    "silu": Activation("silu", False),
    "swiglu": Activation("silu", True),
    "glu": Activation("sigmoid", True),
}


class NormStep(NamedTuple):
    """Over the last dimension. `weight` and `bias` are 1-D."""

    settings: Norm
    weight: Tensor
    bias: Tensor | None


class LinearStep(NamedTuple):
    state: LinearState
    # The weight's rows. Only a chain's first layer may have several parts.
    weight: Sequence[Tensor]
    bias: Tensor | None = None
    is_first_microbatch: bool | None = None
    fuse_wgrad: bool = False
    delay_wgrad: bool = False
    # For a layer of experts.
    counts: Counts | None = None

    def prepare(
        self, shape: torch.Size, device: torch.device, dtype: torch.dtype, grad_enabled: bool
    ) -> Call:
        return self.state.prepare(
            shape,
            device,
            dtype,
            grad_enabled,
            self.is_first_microbatch,
            self.fuse_wgrad,
            self.delay_wgrad,
            self.counts,
        )

    def edges(self) -> Sequence[Tensor]:
        """The weight as autograd sees it. A delayed wgrad must not set off its hooks before it has run."""
        if not self.delay_wgrad:
            return self.weight
        return [self.state.anchor if part.requires_grad else part for part in self.weight]


@dataclass(slots=True)
class Residual:
    """The residual stream, where it passes a norm. Neither its sum nor its gradient's costs a pass."""

    # The norm adds this to its input, whose shape and dtype it has.
    branch: Tensor | None = None
    # What the norm read, if that is another tensor than its input.
    stream: Tensor | None = None
