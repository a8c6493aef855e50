"""Every kind of FP8 layer behind one call, `model(x, is_first_microbatch)`."""

import contextlib

import torch
from torch import nn

import distfp8
from distfp8 import ops
from distfp8.recipe import (
    DelayedScaling,
    Float8BlockScaling,
    Float8CurrentScaling,
    Float8RowwiseScaling,
    MixedScaling,
    MXFP8BlockScaling,
)

WIDTH = 40
# Free scales, because a power of two hides a wrong amax.
RECIPES = {
    "delayed": DelayedScaling(amax_history_len=2),
    "warm": DelayedScaling(amax_history_len=2, warm_start=True),
    "current": Float8CurrentScaling(),
    "mixed": MixedScaling("delayed", "current", 100.0, amax_history_len=2),
    "rowwise": Float8RowwiseScaling(use_power_2_scales=False),
    "plain wgrad": Float8RowwiseScaling(high_precision_wgrad=True, use_power_2_scales=False),
    "blockwise": Float8BlockScaling(use_f32_scales=True),
    "mxfp8": MXFP8BlockScaling(),
}
KINDS = {
    "Linear": lambda: distfp8.Linear(WIDTH, WIDTH, name="layer"),
    "converted": lambda: nn.Linear(WIDTH, WIDTH),
    "LayerNormLinear": lambda: distfp8.LayerNormLinear(WIDTH, WIDTH, name="layer"),
    "LayerNormMLP": lambda: distfp8.LayerNormMLP(WIDTH, 24, activation="swiglu", name="layer"),
    "TransformerLayer": lambda: distfp8.TransformerLayer(
        WIDTH, 24, 2, hidden_dropout=0.0, attention_dropout=0.0, name="layer"
    ),
    "ops": lambda: ops.Sequential(
        ops.RMSNorm(WIDTH), ops.Linear(WIDTH, 24), ops.GELU(), ops.Linear(24, WIDTH)
    ),
}


class Model(nn.Module):
    def __init__(self, kind, recipe, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.kind, self.recipe, self.layer = kind, RECIPES[recipe], KINDS[kind]()
        if kind == "converted":
            distfp8.convert(self, self.recipe)

    def forward(self, x, flag=None):
        return self.layer(x) if self.kind == "ops" else self.layer(x, is_first_microbatch=flag)

    def fp8(self):
        return contextlib.nullcontext() if self.kind == "converted" else distfp8.autocast(recipe=self.recipe)

    def step(self, x, dy, flag=None):
        """The output and every gradient."""
        x = x.detach().requires_grad_()
        with self.fp8():
            y = self(x, flag)
        gradients = torch.autograd.grad(y, [x, *self.parameters()], dy)
        distfp8.update_scales(self)
        return [y.detach(), *gradients]


def batch(seed=0, shape=(5, 3)):
    return torch.randn(2, *shape, WIDTH, generator=torch.Generator().manual_seed(seed)) * (1 + seed % 3)


def assert_same(found, expected):
    for index, (ours, theirs) in enumerate(zip(found, expected, strict=True)):
        assert ours.dtype == theirs.dtype and torch.equal(ours, theirs), f"result {index} differs"
