"""Translates between a `config.json` of transformers and the `model` keys."""

from typing import Any

from distfp8.config_files import ConfigError
from distfp8.train.config.schema import Config, ModelConfig
from distfp8.train.pretrained.hub import one_line_errors, read_json, require

_CLASSES = {"llama": "LlamaForCausalLM", "qwen2": "Qwen2ForCausalLM", "qwen3": "Qwen3ForCausalLM"}
# Our keys, and their names in transformers.
_NAMES = {
    "vocab_size": "vocab_size",
    "hidden_size": "hidden_size",
    "ffn_hidden_size": "intermediate_size",
    "num_layers": "num_hidden_layers",
    "num_heads": "num_attention_heads",
    "num_kv_heads": "num_key_value_heads",
    "norm_eps": "rms_norm_eps",
    "init_std": "initializer_range",
    "tie_embeddings": "tie_word_embeddings",
}
# What our model has no key for.
_FIXED = {"hidden_act": "silu", "attention_bias": False, "mlp_bias": False, "attention_dropout": 0.0}
# These describe the files that a run started from, and not the model.
_OUTDATED = ("quantization_config", "rope_parameters", "torch_dtype", "transformers_version", "auto_map")


def stored_config(source: str) -> dict[str, Any]:
    stored = read_json(source, "config.json")
    if stored is None:
        raise ConfigError(f"model.init_from: {source} has neither a config.json nor a run's checkpoint")
    kind, classes = str(stored.get("model_type")), stored.get("architectures")
    if kind not in _CLASSES or classes not in (None, [], [_CLASSES[kind]]):
        name = classes[0] if isinstance(classes, list) and classes else kind
        raise ConfigError(
            f"model.init_from: {source} has the architecture {name}, and the trainer takes only "
            f"{', '.join(_CLASSES.values())}"
        )
    return stored


def model_config(source: str) -> ModelConfig:
    stored = stored_config(source)
    with one_line_errors(f"model.init_from: transformers cannot read the config of {source}"):
        # It knows each architecture's defaults, and the older spellings.
        theirs = require("transformers").AutoConfig.for_model(**stored)
    found = [f"{k}={getattr(theirs, k)}" for k, value in _FIXED.items() if getattr(theirs, k, value) != value]
    found += sorted(set(getattr(theirs, "layer_types", None) or ()) - {"full_attention"})
    if found:
        raise ConfigError(f"model.init_from: {source} has {found[0]}, which the trainer's model lacks")
    rope = {key: value for key, value in theirs.rope_parameters.items() if value is not None}
    theta = float(rope.pop("rope_theta"))
    rope.pop("type", None)  # The older name of `rope_type`.
    if rope.get("partial_rotary_factor") == 1:
        del rope["partial_rotary_factor"]
    head_dim = getattr(theirs, "head_dim", None) or 0
    return ModelConfig(
        **{ours: getattr(theirs, name) for ours, name in _NAMES.items()},
        kv_channels=0 if head_dim * theirs.num_attention_heads == theirs.hidden_size else head_dim,
        qkv_bias=theirs.model_type == "qwen2",
        qk_norm=theirs.model_type == "qwen3",
        rope_theta=theta,
        rope_scaling=None if rope == {"rope_type": "default"} else dict(sorted(rope.items())),
    )


def transformers_config(config: Config, base: dict[str, Any]) -> dict[str, Any]:
    """`base` is the config of the model that the run started from, and gives what no key does."""
    model = config.model
    kind = "qwen3" if model.qk_norm else "qwen2" if model.qkv_bias else "llama"
    # Left out, they would default to the ids of Llama's tokenizer.
    kept = {"bos_token_id": None, "eos_token_id": None} | base
    return {
        **{key: value for key, value in kept.items() if key not in _OUTDATED},
        **{name: getattr(model, ours) for ours, name in _NAMES.items()},
        "architectures": [_CLASSES[kind]],
        "model_type": kind,
        "dtype": "bfloat16",
        "hidden_act": "silu",
        "head_dim": model.head_dim,
        "max_position_embeddings": max(config.train.seq_len, base.get("max_position_embeddings", 0)),
        # The spelling that transformers 4 and 5 both read.
        "rope_theta": model.rope_theta,
        "rope_scaling": model.rope_scaling,
    }
