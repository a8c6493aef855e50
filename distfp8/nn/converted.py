"""What `convert` makes of a module, and of an `nn.Linear` in particular."""

import functools
from typing import Any

from torch import Tensor, nn
from torch.nn.utils import parametrize

from distfp8.linear.function import linear
from distfp8.linear.state import LinearState
from distfp8.linear.steps import LinearStep
from distfp8.nn.module import Fp8Module
from distfp8.parallel.distributed_tensors import is_dtensor
from distfp8_kernels import HIGH_PRECISION_DTYPES

OWN_FORWARD = "they have a forward of their own"


def weight_obstacle(module: nn.Module, name: str) -> str | None:
    """Why a `ConvertedModule` could not keep scales for the module's weight `name`."""
    if type(module).get_extra_state is not nn.Module.get_extra_state:
        return "they have extra state of their own"
    weight = module._parameters.get(name)
    if parametrize.is_parametrized(module) or weight is None:
        return "their weight is computed"
    if nn.parameter.is_lazy(weight):
        return "they have no shape yet"
    return None if weight.dtype in HIGH_PRECISION_DTYPES else f"their weight is {weight.dtype}"


class ConvertedModule(Fp8Module):
    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        # Only delayed scaling adds a key to those that the module had.
        if not any(map(_is_delayed, self._linear_states)):
            del destination[prefix + "_extra_state"]

    def extra_repr(self) -> str:
        scope = self._linear_state.own_scope
        return f"{super().extra_repr()}, recipe={type(scope and scope.recipe).__name__}".removeprefix(", ")


def _is_delayed(state: LinearState) -> bool:
    scope = state.own_scope
    return state.scales.home is not None or (scope is not None and scope.plan(state.identity).is_delayed)


class ConvertedLinear(ConvertedModule, nn.Linear):
    def forward(self, input: Tensor, is_first_microbatch: bool | None = None) -> Tensor:
        weight = self.weight
        step = LinearStep(
            self._linear_state, (weight,), self.bias, is_first_microbatch, False, self.delay_wgrad_compute
        )
        if is_dtensor(weight):
            from distfp8.nn.dtensor_linear import linear_on_dtensors

            return linear_on_dtensors(input, step)
        return linear(input, step)

    def register_forward_hook(self, hook: Any, **options: Any) -> Any:  # type: ignore[override]
        self._follow(hook)
        return super().register_forward_hook(hook, **options)

    def _follow(self, hook: Any) -> None:
        if is_dtensor(self.weight):
            from distfp8.nn.dtensor_linear import follow_output_hook

            follow_output_hook(self._linear_state, self.weight, hook)

    def reset_parameters(self) -> None:
        super().reset_parameters()
        self._linear_state.reset_scales()


@functools.cache
def converted_class(original: type) -> type[ConvertedLinear]:
    """A subclass of nn.Linear keeps its own methods."""
    if original is nn.Linear:
        return ConvertedLinear

    def reduce(module: nn.Module, protocol: int) -> tuple[Any, ...]:
        return _blank, (original,), module.__getstate__()

    return type(f"Converted{original.__name__}", (original, ConvertedLinear), {"__reduce_ex__": reduce})


def _blank(original: type) -> ConvertedLinear:
    return object.__new__(converted_class(original))
