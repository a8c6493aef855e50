"""`distfp8.set_tp_communication`."""

import warnings

from torch import nn

from distfp8.linear.checks import LayerChecks
from distfp8.linear.state import named_linear_states
from distfp8.parallel.overlap import Communication


def set_tp_communication(
    model: nn.Module,
    *,
    pipelined: bool = False,
    fp8_reduce_scatter: bool = False,
    symmetric_memory: bool | None = None,
) -> None:
    """Sets how the sequence-parallel column and row layers in `model` communicate. Call it on every rank.

    `pipelined` splits all-gather + GEMM and GEMM + reduce-scatter into a chunk for each rank.
    `fp8_reduce_scatter` sends the partial sums of FP8 GEMMs in FP8, which changes the results.
    `symmetric_memory` is for `pipelined`: None uses it where it applies, True insists, False never does.
    """
    options = Communication(pipelined, fp8_reduce_scatter, symmetric_memory)
    for name, value in options._asdict().items():
        if not isinstance(value, bool) and (value is not None or name != "symmetric_memory"):
            raise TypeError(f"{name} must be True or False, not {value!r}")
    if symmetric_memory and not pipelined:
        raise ValueError("symmetric_memory=True needs pipelined=True")
    states = [state for _, state in named_linear_states(model)]
    if not states:
        raise ValueError(f"{type(model).__name__} has no distfp8 layers: call distfp8.convert first")
    for state in states:
        state.communication, state.checks = options, LayerChecks()
    if (pipelined or fp8_reduce_scatter) and not any(state.identity.layout.gathered for state in states):
        warnings.warn(
            "set_tp_communication has no effect yet: the model has no sequence-parallel column or row layer "
            "with more than one rank",
            stacklevel=2,
        )
