"""RoPE's angles. Scaled ones come from transformers' own functions, so that an export computes alike."""

import torch
from torch import Tensor

import distfp8
from distfp8.config_files import ConfigError
from distfp8.train.config.schema import ModelConfig
from distfp8.train.pretrained.hub import one_line_errors, require

_ORIGINAL = "original_max_position_embeddings"
# For each `rope_type`: the keys that it needs, and those that it may have.
_KEYS = {
    "linear": (("factor",), ()),
    "llama3": (("factor", _ORIGINAL, "low_freq_factor", "high_freq_factor"), ()),
    "yarn": (
        ("factor", _ORIGINAL),
        ("attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate"),
    ),
}


def check_scaling(model: ModelConfig) -> None:
    """transformers only warns of a key that it does not know."""
    if model.rope_scaling is None:
        return
    options = dict(model.rope_scaling)
    kind = str(options.pop("rope_type", None))
    if kind not in _KEYS:
        raise ConfigError(f"model.rope_scaling needs a rope_type of {', '.join(_KEYS)}, not {kind}")
    needed, optional = _KEYS[kind]
    if missing := [key for key in needed if key not in options]:
        raise ConfigError(f"model.rope_scaling: {kind} needs {', '.join(missing)}")
    for key, value in options.items():
        if key not in needed + optional:
            raise ConfigError(f"model.rope_scaling: {kind} takes no {key}")
        if not isinstance(value, int | float) or not (0 if key in optional else 1e-9) <= value < torch.inf:
            raise ConfigError(f"model.rope_scaling: {key} must be a positive number, not {value!r}")
    _scaled_frequencies(model, model.rope_scaling)


def _scaled_frequencies(model: ModelConfig, scaling: dict) -> tuple[Tensor, float]:
    functions = require("transformers.modeling_rope_utils").ROPE_INIT_FUNCTIONS
    with one_line_errors("model.rope_scaling"), torch.device("cpu"):
        theirs = require("transformers").LlamaConfig(
            head_dim=model.head_dim,
            # Only so that its checks of the lengths hold.
            max_position_embeddings=round(scaling["factor"] * scaling.get(_ORIGINAL, 1)),
            rope_parameters=scaling | {"rope_theta": model.rope_theta, "factor": float(scaling["factor"])},
        )
        return functions[scaling["rope_type"]](theirs)


def rope(model: ModelConfig, seq_len: int) -> tuple[Tensor, float]:
    """The angles, and the factor by which YaRN lengthens queries and keys."""
    if model.rope_scaling is None:
        return distfp8.RotaryPositionEmbedding(model.head_dim, rotary_base=model.rope_theta)(seq_len), 1.0
    frequencies, factor = _scaled_frequencies(model, model.rope_scaling)
    positions = torch.arange(seq_len, dtype=torch.float64)
    angles = torch.outer(positions, frequencies.to(positions)).remainder(2 * torch.pi).float()
    return angles.repeat(1, 2)[:, None, None], factor
