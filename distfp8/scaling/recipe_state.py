"""`distfp8.RecipeState`."""

from typing import Any

import torch

from distfp8.quantization.plan import Cast
from distfp8.quantization.quantizers import (
    Float8CurrentScalingQuantizer,
    Float8Quantizer,
    Quantizer,
    new_quantizer,
)
from distfp8.recipe import Recipe, Stateful, checked_recipe
from distfp8.scaling.delayed.scale_bank import initial_state


class RecipeState:
    """Quantizers for a recipe, with `scale` and `amax_history` if it is delayed. No layer updates them."""

    def __init__(self, recipe: Recipe, *, mode: str, num_quantizers: int = 1, device: Any = None) -> None:
        if mode not in ("forward", "backward"):
            raise ValueError(f"mode must be 'forward' or 'backward', not {mode!r}")
        if checked_recipe(recipe).plans_by_layer:
            raise TypeError(
                f"RecipeState takes a built-in recipe. Ask a {type(recipe).__name__} for its quantizer(role)."
            )
        if getattr(recipe, "stochastic_wgrad", False):
            raise ValueError("RecipeState cannot have stochastic_wgrad: only a layer rounds in that way")
        uses = recipe.plan().uses
        # Slots in turn: activation, weight, output; or gradient, dgrad.
        names = ("activation", "weight", "activation") if mode == "forward" else ("gradient",)
        casts = [cast for name in names if isinstance(cast := uses[name].rowwise, Cast)]
        self._casts = [casts[slot % len(casts)] for slot in range(num_quantizers)]
        self.recipe, self.mode, self.num_quantizers, self.dtype = recipe, mode, num_quantizers, casts[0].dtype
        self.device = torch.get_default_device() if device is None else torch.device(device)
        if isinstance(recipe, Stateful):
            self.scale, self.amax_history = initial_state(
                recipe.amax_history_len, num_quantizers, self.device
            )
            for slot, cast in enumerate(self._casts):
                self.scale[slot] = cast.static_scale

    @classmethod
    def create(
        cls, recipe: Recipe, *, mode: str, num_quantizers: int = 1, device: Any = None
    ) -> "RecipeState":
        return cls(recipe, mode=mode, num_quantizers=num_quantizers, device=device)

    def make_quantizers(self) -> list[Quantizer]:
        return [self._quantizer(slot, cast) for slot, cast in enumerate(self._casts)]

    def _quantizer(self, slot: int, cast: Cast) -> Quantizer:
        if cast.source != "current":
            return Float8Quantizer(
                self.scale[slot : slot + 1], self.amax_history[0, slot : slot + 1], cast.dtype
            )
        quantizer = new_quantizer(cast.dtype, cast.block, cast.rule)
        if isinstance(quantizer, Float8CurrentScalingQuantizer):
            quantizer.device = self.device
        return quantizer
