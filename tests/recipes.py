"""Every recipe beside an oracle for it, which casts each of the six operands by itself."""

import functools
import itertools

import numpy as np

import block_oracle
import oracle
from distfp8.recipe import (
    DelayedScaling,
    Float8BlockScaling,
    Float8CurrentScaling,
    Float8RowwiseScaling,
    Format,
    MixedScaling,
    MXFP8BlockScaling,
)
from oracle import E4M3, E5M2

ROW, WHOLE, RUN, TILE, MX = (1, None), (None, None), (1, 128), (128, 128), (1, 32)


class BlockLinear:
    """`blocks` has a block for both operands of fprop, dgrad and wgrad; None is high precision."""

    def __init__(self, blocks, gradient_dtype=E4M3, **rule):
        self.blocks, self.gradient_dtype, self.rule = blocks, gradient_dtype, rule

    def _product(self, gemm, left, right):
        dtypes = (self.gradient_dtype if gemm else E4M3, E4M3)
        a, b = (
            m.detach().double().cpu()
            if block is None
            else block_oracle.round_trip(m, block, dtype, **self.rule)
            for m, block, dtype in zip((left, right), self.blocks[gemm], dtypes, strict=True)
        )
        return a @ b.T

    def step(self, x, weight, bias, dy):
        flat_x, flat_dy = x.flatten(0, -2), dy.flatten(0, -2)
        y = self._product(0, flat_x, weight) + (0 if bias is None else bias.detach().double().cpu())
        dx = self._product(1, flat_dy, weight.T)
        return y.view(dy.shape), dx.view(x.shape), self._product(2, flat_dy.T, flat_x.T)


def _blocks(x, weight, gradient, **options):
    return functools.partial(BlockLinear, [(x, weight), (gradient, weight), (gradient, x)], **options)


class Static(oracle.Current):
    def __init__(self, dtype, value):
        self.dtype, self.value = dtype, np.float32(value)

    def scale(self, x):
        return self.value


class PowerOfTwo(oracle.Delayed):
    def scale(self, x):
        return np.exp2(np.floor(np.log2(super().scale(x))))


def _mixed_oracle(*sources):
    layer = oracle.Linear(oracle.Current)
    kinds = {"current": oracle.Current, "delayed": oracle.Delayed}
    layer.activation, layer.weight, layer.gradient = (
        kinds[source](dtype) if source in kinds else Static(dtype, source)
        for source, dtype in zip(sources, (E4M3, E4M3, E5M2), strict=True)
    )
    return layer


MIXES = {
    "-".join(map(str, sources)): (MixedScaling(*sources), functools.partial(_mixed_oracle, *sources))
    for sources in itertools.product(*(("delayed", "current", static) for static in (20.0, 300.0, 1000.0)))
}
# name: (the product's recipe, the oracle's layer)
BLOCKED = {
    "rowwise": (Float8RowwiseScaling(), _blocks(ROW, ROW, ROW, power_of_two=True)),
    "rowwise, plain wgrad": (
        Float8RowwiseScaling(high_precision_wgrad=True),
        functools.partial(BlockLinear, [(ROW, ROW), (ROW, WHOLE), (None, None)], power_of_two=True),
    ),
    "blockwise": (Float8BlockScaling(), _blocks(RUN, TILE, RUN, power_of_two=True)),
    "mxfp8": (MXFP8BlockScaling(), _blocks(MX, MX, MX, e8m0=True)),
}
VARIANTS = {
    "rowwise, hybrid, any scale": (
        Float8RowwiseScaling(fp8_format=Format.HYBRID, use_power_2_scales=False),
        _blocks(ROW, ROW, ROW, gradient_dtype=E5M2),
    ),
    "blockwise, tiled activation": (
        Float8BlockScaling(True, Format.HYBRID, x_block_scaling_dim=2, w_block_scaling_dim=1),
        _blocks(TILE, RUN, RUN, gradient_dtype=E5M2),
    ),
    "blockwise, tiled gradient": (
        Float8BlockScaling(w_block_scaling_dim=1, grad_block_scaling_dim=2),
        _blocks(RUN, RUN, TILE, power_of_two=True),
    ),
    "mxfp8, tiled weight": (
        MXFP8BlockScaling(enable_2d_quantization=True),
        _blocks(MX, (32, 32), MX, e8m0=True),
    ),
    "current, power of two": (
        Float8CurrentScaling(use_power_2_scales=True),
        _blocks(WHOLE, WHOLE, WHOLE, gradient_dtype=E5M2, power_of_two=True),
    ),
    "delayed, power of two": (
        DelayedScaling(use_power_2_scales=True),
        functools.partial(oracle.Linear, PowerOfTwo),
    ),
}
MAIN = {
    "delayed": (DelayedScaling(), functools.partial(oracle.Linear, oracle.Delayed)),
    "current": (Float8CurrentScaling(), functools.partial(oracle.Linear, oracle.Current)),
    "mixed": MIXES["current-delayed-1000.0"],
    **BLOCKED,
}
EVERY = MAIN | VARIANTS | MIXES
