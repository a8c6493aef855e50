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


def _without_fp8_in(*gemms: str, **features: Any) -> Variant:
    disabled = {"DisableFP8GEMM": {"enabled": True, "gemms": list(gemms)}}
    return Variant("fp8.recipe=current", also_against="current", features=disabled | features)


def _only_in_fprop(tensor: str) -> Variant:
    cast = {"enabled": True, "gemms": ["fprop"], "tensors": [tensor], "quant_format": "E4M3"}
    return _without_fp8_in("dgrad", "wgrad", FakeQuant=cast)


def _experts(recipe: str) -> Variant:
    return Variant(f"fp8.recipe={recipe}", "experts, high precision", experts=True)


def _optimizer(moments: str, master_weights: bool = True, recipe: str = "none") -> Variant:
    arguments = {"moments": moments, "master_weights": master_weights}
    control = "bf16 autocast" if recipe == "none" else f"{recipe}, bf16 autocast"
    return Variant(f"fp8.recipe={recipe} train.dtype=bf16", also_against=control, optimizer=arguments)


GROUPS = {
    "recipes": {
        BASELINE: Variant(),
        "bf16 autocast": Variant(_BF16),
        "torchao tensorwise": Variant(torchao="current"),
        "torchao rowwise": Variant(torchao="rowwise"),
        "delayed": Variant("fp8.recipe=delayed"),
        "current": Variant("fp8.recipe=current", also_against="torchao tensorwise"),
        "rowwise": Variant("fp8.recipe=rowwise", also_against="torchao rowwise"),
        "rowwise, high-precision wgrad": Variant(
            "fp8.recipe=rowwise fp8.high_precision_wgrad=true", also_against="rowwise"
        ),
        "blockwise": Variant("fp8.recipe=blockwise"),
        "mxfp8": Variant("fp8.recipe=mxfp8"),
    },
    "options": {
        "current, last fifth in high precision": Variant(
            "fp8.recipe=current", also_against="current", high_precision_end=0.2
        ),
        "delayed, FP8 activation input": Variant(
            "fp8.recipe=delayed fp8.cache_quantized_input=true", also_against="delayed"
        ),
        "delayed, TP=2, FP8 reduce-scatter": Variant(
            "fp8.recipe=delayed parallel.tp=2 parallel.fp8_reduce_scatter=true", also_against="delayed"
        ),
    },
    "causes": {
        "current, only the weight in fprop": _only_in_fprop("weight"),
        "current, only the activation in fprop": _only_in_fprop("activation"),
        "current, only dgrad and wgrad": _without_fp8_in("fprop"),
    },
    "experts": {
        "experts, high precision": _experts("none"),
        "experts, bf16 autocast": _experts("none")._replace(settings=_BF16),
        "experts, current": _experts("current"),
        "experts, blockwise": _experts("blockwise"),
    },
    "optimizer": {
        "masters, fp32 moments": _optimizer("fp32"),
        "masters, bf16 moments": _optimizer("bf16"),
        "masters, fp8 moments": _optimizer("fp8"),
        "no masters, fp32 moments": _optimizer("fp32", master_weights=False),
        "no masters, fp8 moments": _optimizer("fp8", master_weights=False),
        "current, bf16 autocast": Variant("fp8.recipe=current train.dtype=bf16"),
        "current, no masters, fp8 moments": _optimizer("fp8", master_weights=False, recipe="current"),
    },
}
VARIANTS = {name: variant for group in GROUPS.values() for name, variant in group.items()}


def with_baselines(names: list[str]) -> list[str]:
    """In the order of the table."""
    needed = {*names, *(VARIANTS[name].baseline for name in names)}
    return [name for name in VARIANTS if name in needed]
