"""All that layers know of the debugger: a hook that may edit a plan and watch tensors."""

from collections.abc import Callable, Mapping

from torch import Size, Tensor

from distfp8.quantization.plan import Plan
from distfp8.scaling.identity import LayerIdentity
from distfp8.scaling.requests import Copies
from distfp8_kernels import Groups

# For each tensor that is watched, what sees this rank's part of it, and its operands if it is not a result.
Watchers = Mapping[str, Callable[[Tensor, Copies | None], None]]
# Asked once in each forward pass that is not a recomputation, with the layer, its plan, whether it
# trains, the shape of its input, and each expert's tokens if it has experts.
Hook = Callable[[LayerIdentity, Plan, bool, Size, Groups | None], tuple[Plan, Watchers]]

installed: Hook | None = None


def install(hook: Hook | None) -> None:
    global installed
    installed = hook
