"""Megatron's all-to-all dispatcher, with FP8 bytes wherever a message ends in an FP8 GEMM.

Those are the tokens on their way to fc1, and the gradient on its way to fc2. Both answers are sums, and come
back in high precision.
"""

import copy
from typing import Any

import torch
from megatron.core.tensor_parallel import all_to_all
from megatron.core.transformer.moe.moe_layer import MoELayer
from megatron.core.transformer.moe.token_dispatcher import MoEAlltoAllTokenDispatcher
from torch import Tensor

from distfp8.linear.state import LinearState
from distfp8.megatron.place import find_place
from distfp8.quantization.plan import Cast
from distfp8.quantization.tensor import Float8Tensor
from distfp8.scaling.scope import this_thread
from distfp8_kernels import QuantizedMatrix

_PLAIN = MoEAlltoAllTokenDispatcher
_NEEDED = {
    "moe_token_dispatcher_type": ("alltoall",),
    "fp8": ("e4m3", "hybrid"),
    # Only their scales stay with a token.
    "fp8_recipe": ("blockwise", "mxfp8"),
    # fc1 would have to round the tokens a second time.
    "moe_apply_probs_on_input": (False,),
    "moe_permute_fusion": (False,),
    "moe_shared_expert_overlap": (False,),
    "overlap_moe_expert_parallel_comm": (False,),
}


def _packed(rows: Tensor, cast: Cast) -> Tensor:
    """Each row's bytes, and then those of its scales."""
    matrix = cast.quantizer.cast(rows.detach(), True, False)[0]
    assert matrix is not None
    scales = matrix.scale_inv.clone(memory_format=torch.contiguous_format)
    return torch.cat([matrix.data.view(torch.uint8), scales.view(torch.uint8)], 1)


def _unpacked(packed: Tensor, cast: Cast, like: Tensor) -> Float8Tensor:
    width = like.shape[1]
    data, scales = (
        part.clone(memory_format=torch.contiguous_format) for part in packed.tensor_split([width], 1)
    )
    scale_dtype = torch.float8_e8m0fnu if cast.rule.e8m0 else torch.float32
    matrix = QuantizedMatrix(data.view(cast.dtype), scales.view(scale_dtype), cast.block)
    return Float8Tensor(data.shape, like.dtype, matrix)


def _from_experts(route: Any, rows: Tensor) -> Tensor:
    return _PLAIN.token_combine(route, _PLAIN.combine_preprocess(route, rows))


class _Dispatched(torch.autograd.Function):
    """Ties the bytes that have arrived to the tokens that were sent."""

    @staticmethod
    def forward(ctx: Any, sent: Tensor, arrived: Tensor, cast: Cast, route: Any) -> Tensor:
        ctx.route = route
        return _unpacked(arrived, cast, sent)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return _from_experts(ctx.route, gradient), None, None, None


class _Combine(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, output: Tensor, cast: Cast, route: Any) -> Tensor:
        ctx.cast, ctx.route = cast, route
        return _from_experts(route, output)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        route = ctx.route
        packed = all_to_all(
            route.ep_group, _packed(gradient, ctx.cast), route.output_splits, route.input_splits
        )
        # Megatron sorts probabilities along with the rows. Any column will do for them.
        packed = _PLAIN.dispatch_postprocess(route, packed, packed[:, 0].contiguous())[0]
        return _unpacked(packed, ctx.cast, gradient), None, None


def _cast_of(state: LinearState, tensor: str) -> Cast | None:
    """None where the layer stays in high precision."""
    slot = this_thread.scope.for_layer(state.own_scope).plan(state.identity).uses[tensor].rowwise
    return slot if isinstance(slot, Cast) and slot.block.rows == 1 else None


class Fp8Dispatcher(MoEAlltoAllTokenDispatcher):
    def __init__(self, layer: MoELayer, groups: Any) -> None:
        super().__init__(layer.num_local_experts, layer.local_expert_indices, layer.config, groups)
        self._first, self._second = (each._linear_state for each in layer.experts.children())
        self._sent: tuple[Tensor, Cast] | None = None

    def _route(self) -> Any:
        """This microbatch's sizes and orders, which the next one replaces before backward needs them."""
        route = copy.copy(self)
        route.probs, route.routing_map = self.probs.new_empty(0), None
        return route

    def token_dispatch(self, tokens: Tensor, probs: Tensor) -> tuple[Tensor, Tensor]:
        if (cast := _cast_of(self._first, "activation")) is not None:
            self._sent, tokens = (tokens, cast), _packed(tokens, cast)
        return super().token_dispatch(tokens, probs)

    def dispatch_postprocess(self, tokens: Tensor, probs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        tokens, counts, probs = super().dispatch_postprocess(tokens, probs)
        if self._sent is not None:
            (sent, cast), self._sent = self._sent, None
            tokens = _Dispatched.apply(sent, tokens, cast, self._route())
        return tokens, counts, probs

    def combine_preprocess(self, output: Tensor) -> Tensor:
        """`token_combine` does it."""
        return output

    def token_combine(self, output: Tensor) -> Tensor:
        cast = _cast_of(self._second, "gradient")
        return _from_experts(self, output) if cast is None else _Combine.apply(output, cast, self._route())


class Fp8DispatchLayer(MoELayer):
    def __init__(self, config: Any, submodules: Any, pg_collection: Any = None, **options: Any) -> None:
        for option, allowed in _NEEDED.items():
            if (value := getattr(config, option)) not in allowed:
                wanted = " or ".join(map(repr, allowed))
                raise ValueError(f"fp8_dispatch needs config.{option}={wanted}, not {value!r}")
        # megatron-core 0.16 gives the groups only to the classes that it knows.
        pg_collection = pg_collection or find_place(None).groups
        super().__init__(config, submodules, pg_collection=pg_collection, **options)
        self.token_dispatcher = Fp8Dispatcher(self, pg_collection)

    @classmethod
    def as_mlp_submodule(cls, **options: Any) -> Any:
        return cls(**options)
