"""What a trainer config asks to have timed, and which of its settings the times speak for."""

from collections.abc import Mapping

from distfp8.bench.linears import native_recipes
from distfp8.bench.roofline import Shape
from distfp8.recipe import Recipe
from distfp8.train.config.fp8 import build_recipe
from distfp8.train.config.schema import Config

_BF16_WGRAD = ", bf16 wgrad"
# Speed-ups within this factor are a tie.
_TIE = 1.02


def shapes_of(config: Config) -> dict[str, Shape]:
    """Of one tensor-parallel rank, in one microbatch."""
    model, train, tp = config.model, config.train, config.parallel.tp
    tokens = train.seq_len * min(train.micro_batch_size, train.global_batch_size)
    hidden, ffn = model.hidden_size, model.ffn_hidden_size // tp
    return {
        "qkv": Shape(tokens, hidden, (model.num_heads + 2 * model.num_kv_heads) * model.head_dim // tp),
        "proj": Shape(tokens, model.num_heads * model.head_dim // tp, hidden),
        "fc1": Shape(tokens, hidden, 2 * ffn),
        "fc2": Shape(tokens, ffn, hidden),
    }


def recipes_of(config: Config, device: str) -> dict[str, Recipe]:
    """The config's own recipe has its settings, and the others have their defaults."""
    own = build_recipe(config.fp8)
    name = config.fp8.recipe + _BF16_WGRAD * config.fp8.high_precision_wgrad
    return native_recipes(device) | ({} if own is None else {name: own})


def pick(speedups: Mapping[str, float]) -> str:
    """The settings of the fastest recipe. A tie goes to the finer scales, which come later, or to bf16."""
    # NaN is the time of one that failed, and is never larger.
    gains = {name: speedup for name, speedup in speedups.items() if speedup > _TIE}
    if not gains:
        return "fp8.recipe=none"
    name = [name for name, speedup in gains.items() if speedup * _TIE >= max(gains.values())][-1]
    if name.startswith("rowwise"):
        return f"fp8.recipe=rowwise fp8.high_precision_wgrad={str(_BF16_WGRAD in name).lower()}"
    return f"fp8.recipe={name}"
