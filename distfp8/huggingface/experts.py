"""What `convert` makes of a module of experts."""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from distfp8.huggingface import interface, routing
from distfp8.linear.function import linear
from distfp8.linear.fusion import fused
from distfp8.linear.state import LinearState
from distfp8.linear.steps import LinearStep
from distfp8.nn.converted import ConvertedModule
from distfp8.parallel.distributed_tensors import is_dtensor
from distfp8.parallel.layout import Experts, Layout

_EXPORTED = "an exported program cannot follow the token counts of FP8 experts, so they run in high precision"
_SPLIT = "experts that were split over ranks after convert run in high precision"


class ConvertedExperts(ConvertedModule):
    """An implementation of transformers' interface for experts.

    The class chooses it, and not a name in the config: all layers share that, as may other models, and
    `set_experts_implementation` overwrites it.
    """

    _original: type[nn.Module]

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        if reason := self._reason_to_run_as_before():
            self._linear_state.identity.notify(reason)
            return self._original.forward(self, hidden_states, top_k_index, top_k_weights)
        routes = routing.sort_by_expert(top_k_index, top_k_weights, self._linear_state.identity.matrices)
        rows = self._weighted_outputs(routing.dispatch(hidden_states, routes), routes)
        return routing.combine(rows, routes).to(hidden_states.dtype)

    def _reason_to_run_as_before(self) -> str | None:
        # torch 2.11 traces `is_exporting` as True under torch.compile too.
        if not torch.compiler.is_dynamo_compiling() and torch.compiler.is_exporting():
            return _EXPORTED
        return self._reason_for_high_precision()

    def _reason_for_high_precision(self) -> str | None:
        for state in self._linear_states:
            weight, layer = getattr(self, state.weight_name), state.identity
            if (
                is_dtensor(weight)
                or weight.numel() != layer.matrices * layer.out_features * layer.in_features
            ):
                return _SPLIT
        return None

    def _step(self, state: LinearState, counts: Tensor) -> LinearStep:
        weight, bias = interface.projection(self, state.weight_name)
        return LinearStep(state, [weight], bias, counts=counts)

    def _weighted_outputs(self: Any, x: Tensor, routes: routing.Routes) -> Tensor:
        up, down = (self._step(state, routes.counts) for state in self._linear_states)
        has_norm, activation = interface.has_post_expert_norm(self), interface.as_producer(self)
        # The probability can move in front of the down projection only if all that follows is linear.
        if activation is not None and down.bias is None and not has_norm:
            return fused(x, None, up, activation, down, probs=routes.prob.float())
        hidden = (self._apply_gate if interface.has_gate(self) else self.act_fn)(linear(x, up))
        y = linear(hidden.masked_fill(routes.is_skipped[:, None], 0), down)
        if has_norm:
            y = self._apply_post_expert_norm(y, routes.expert)
        return (y * routes.prob[:, None]).to(y.dtype)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _blank, (self._original,), self.__getstate__()


def take_over(module: nn.Module) -> None:
    states = []
    for name in interface.weight_names(module):
        count, out_features, in_features = interface.projection(module, name).weight.shape
        layout = Layout(None, False, None)
        states.append(LinearState(None, in_features, out_features, layout, name, Experts(count)))
    original: type = type(module)
    module.__class__ = _converted_class(original)
    assert isinstance(module, ConvertedExperts)
    module._own(*states)
    module.name = None


@functools.cache
def _converted_class(original: type) -> type[ConvertedExperts]:
    return type(f"Converted{original.__name__}", (ConvertedExperts, original), {"_original": original})


def _blank(original: type) -> ConvertedExperts:
    return object.__new__(_converted_class(original))
