"""A converted layer whose weight `parallelize_module` has made a DTensor."""

from typing import Any, cast

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from distfp8 import _compat
from distfp8.linear.function import linear
from distfp8.linear.state import LinearState
from distfp8.linear.steps import LinearStep
from distfp8.parallel.distributed_tensors import mode_of_weight
from distfp8.parallel.layout import Layout, checked_group


def linear_on_dtensors(x: Tensor, step: LinearStep) -> Tensor:
    """The layer runs its own collectives on the local tensors."""
    state, weight, bias = step.state, cast(DTensor, step.weight[0]), cast(DTensor | None, step.bias)
    mode, mesh, layout = mode_of_weight(weight), weight.device_mesh, state.identity.layout
    if not isinstance(x, DTensor):
        raise TypeError(f"{state.identity.name}: the weight is a DTensor, so the input must be one too")
    if layout.sequence_parallel and layout.sequence_dim == x.dim() - 1:
        # Only an input tells that the dimension which the style named is that of the features.
        if torch.compiler.is_dynamo_compiling():
            raise ValueError("for fullgraph=True, write Shard(-1) in a style that splits the last dimension")
        layout = state.identity.layout = Layout(mode, False, layout.group)
    features, dim = Shard(x.dim() - 1), layout.sequence_dim
    tokens: Placement = Shard(dim) if layout.sequence_parallel else Replicate()
    if layout.sequence_parallel and x.shape[dim] % mesh.size():
        raise ValueError(
            f"{state.identity.name}: dimension {dim} of shape {tuple(x.shape)} cannot be split evenly over "
            f"{mesh.size()} ranks"
        )
    gradients = None
    if mode is None and x.placements[0].is_shard() and x.placements[0] != features:
        # A replicated layer may see only this rank's tokens.
        tokens, gradients = x.placements[0], [Partial()]
    wanted = features if mode == "row" else tokens
    local = (x if x.placements[0] == wanted else x.redistribute(mesh, [wanted])).to_local()
    local_bias = None if bias is None else bias.to_local(grad_placements=gradients)
    if local_bias is not None and layout.gathered == "gradient":
        local_bias = _SumGradient.apply(bias)
    if local_bias is not None and layout.returns_partial_sum:
        local_bias = _Share.apply(local_bias, layout.size)
    y = linear(local, step._replace(weight=(weight.to_local(grad_placements=gradients),), bias=local_bias))
    shape, strides = (*x.shape[:-1], weight.shape[0]), [1]
    for size in shape[:0:-1]:
        strides.insert(0, strides[0] * size)
    placements = [features if mode == "column" else Partial() if layout.returns_partial_sum else tokens]
    return DTensor.from_local(
        y, mesh, placements, run_check=False, shape=torch.Size(shape), stride=tuple(strides)
    )


class _Share(torch.autograd.Function):
    """What each rank adds of a bias to its partial sum. All get the gradient of the whole."""

    @staticmethod
    def forward(ctx: Any, bias: Tensor, ranks: int) -> Tensor:
        return bias / ranks

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


class _SumGradient(torch.autograd.Function):
    """Forward unwraps a replicated DTensor. Backward sums what each rank's tokens gave its gradient."""

    @staticmethod
    def forward(ctx: Any, replicated: DTensor) -> Tensor:
        ctx.mesh = replicated.device_mesh
        return replicated.to_local().clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> DTensor:
        partial = DTensor.from_local(gradient, ctx.mesh, [Partial()], run_check=False)
        return partial.redistribute(ctx.mesh, [Replicate()])


def follow_output_hook(state: LinearState, weight: Any, hook: Any) -> None:
    """Leaves the sum undone if `hook` is that of a style whose `output_layouts` is `Partial()`.

    torch's styles tell a layer nothing, and DTensor cannot turn a finished sum into a partial one.
    """
    if any(isinstance(each, Partial) for each in _compat.output_layouts_of(hook)):
        group = checked_group(weight.device_mesh.get_group(), "device_mesh")
        state.identity.layout = Layout(mode_of_weight(weight), False, group, communicates=False)
