"""What is compared with what."""

from typing import Any, NamedTuple

BASELINE = "high precision"
_BF16 = "fp8.recipe=none train.dtype=bf16"


class Variant(NamedTuple):
    # Trainer settings. They come after those of the command line.
    settings: str = "fp8.recipe=none"
    # The variant whose run with the same seed the gap is taken to.
    baseline: str = BASELINE
    # A second one, so that the share of one change can be read.
    also_against: str | None = None
    experts: bool = False
    # One of our recipes, which torchao then runs.
    torchao: str | None = None
    # The arguments of `distfp8.optim.AdamW`, which gets bf16 parameters. None is torch's AdamW in fp32.
    optimizer: dict[str, Any] | None = None
    # The debugger's features for all layers.
    features: dict[str, Any] | None = None
    # This share of the steps, at the end, runs in high precision.
    high_precision_end: float = 0.0

    @property
    def is_baseline(self) -> bool:
        return self is VARIANTS[self.baseline]

    @property
    def ranks(self) -> int:
        return 2 if "parallel.tp=2" in self.settings else 1


def _changed(recipe: str, settings: str = "", **more: Any) -> Variant:
    return Variant(f"fp8.recipe={recipe} {settings}".strip(), also_against=recipe, **more)


def _without_fp8_in(*gemms: str, **features: Any) -> Variant:
    disabled = {"DisableFP8GEMM": {"enabled": True, "gemms": list(gemms)}}
    return _changed("rowwise", features=disabled | features)


def _only_in_fprop(tensor: str) -> Variant:
    """MXFP8 stands in for rowwise scaling. All power-of-two scales round alike until a value underflows."""
    cast = {"enabled": True, "gemms": ["fprop"], "tensors": [tensor], "quant_format": "MXFP8E4M3"}
    return _without_fp8_in("dgrad", "wgrad", FakeQuant=cast)


def _experts(recipe: str) -> Variant:
    return Variant(f"fp8.recipe={recipe}", "experts, high precision", experts=True)


def _optimizer(moments: str, master_weights: bool = True, recipe: str = "none") -> Variant:
    arguments = {"moments": moments, "master_weights": master_weights}
    control = "bf16 autocast" if recipe == "none" else recipe
    return Variant(f"fp8.recipe={recipe} train.dtype=bf16", also_against=control, optimizer=arguments)


GROUPS = {
    "recipes": {
        BASELINE: Variant(),
        "bf16 autocast": Variant(_BF16),
        "torchao tensorwise": Variant(torchao="current"),
        "torchao rowwise": Variant(torchao="rowwise"),
        "delayed": Variant("fp8.recipe=delayed", also_against="current"),
        "current": Variant("fp8.recipe=current", also_against="torchao tensorwise"),
        "rowwise": Variant("fp8.recipe=rowwise", also_against="torchao rowwise"),
        "rowwise, fp32 scales": _changed("rowwise", "fp8.power_of_two_scales=false"),
        "blockwise": Variant("fp8.recipe=blockwise", also_against="current"),
        "blockwise, fp32 scales": _changed("blockwise", "fp8.power_of_two_scales=false"),
        "mxfp8": Variant("fp8.recipe=mxfp8", also_against="current"),
    },
    "options": {
        "rowwise, high-precision wgrad": _changed("rowwise", "fp8.high_precision_wgrad=true"),
        "rowwise, stochastic wgrad": _changed("rowwise", "fp8.stochastic_wgrad=true"),
        "current, stochastic wgrad": _changed("current", "fp8.stochastic_wgrad=true"),
        "rowwise, last fifth in high precision": _changed("rowwise", high_precision_end=0.2),
        "delayed, FP8 activation input": _changed("delayed", "fp8.cache_quantized_input=true"),
        "delayed, TP=2, FP8 reduce-scatter": _changed(
            "delayed", "parallel.tp=2 parallel.fp8_reduce_scatter=true"
        ),
    },
    "causes": {
        "rowwise, only the weight in fprop": _only_in_fprop("weight"),
        "rowwise, only the activation in fprop": _only_in_fprop("activation"),
        "rowwise, only dgrad and wgrad": _without_fp8_in("fprop"),
    },
    "experts": {
        "experts, high precision": _experts("none"),
        "experts, bf16 autocast": _experts("none")._replace(settings=_BF16),
        "experts, current": _experts("current"),
        "experts, blockwise": _experts("blockwise"),
        "experts, current, only dgrad and wgrad": _experts("current")._replace(
            also_against="experts, current", features=_without_fp8_in("fprop").features
        ),
    },
    "optimizer": {
        "masters, fp32 moments": _optimizer("fp32"),
        "masters, bf16 moments": _optimizer("bf16"),
        "masters, fp8 moments": _optimizer("fp8"),
        "no masters, fp32 moments": _optimizer("fp32", master_weights=False),
        "no masters, fp8 moments": _optimizer("fp8", master_weights=False),
        "current, bf16 autocast": Variant("fp8.recipe=current train.dtype=bf16"),
        "current, masters, fp8 moments": _optimizer("fp8", recipe="current"),
        "current, no masters, fp8 moments": _optimizer("fp8", master_weights=False, recipe="current"),
    },
}
VARIANTS = {name: variant for group in GROUPS.values() for name, variant in group.items()}


def with_baselines(names: list[str]) -> list[str]:
    """In the order of the table."""
    needed = {*names, *(VARIANTS[name].baseline for name in names)}
    return [name for name in VARIANTS if name in needed]
