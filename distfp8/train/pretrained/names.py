"""Which rows of which of transformers' tensors make up each of our parameters."""

from typing import NamedTuple

from distfp8.train.config.schema import ModelConfig


class Rows(NamedTuple):
    key: str
    start: int
    length: int


class Parts(NamedTuple):
    """A parameter is its `rows`, one after another. `columns` is empty for a vector."""

    rows: list[Rows]
    columns: tuple[int, ...] = ()

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Those of transformers' tensors."""
        return {run.key: (run.start + run.length, *self.columns) for run in self.rows}


def _whole(key: str, rows: int, *columns: int) -> Parts:
    return Parts([Rows(key, 0, rows)], columns)


def _qkv(prefix: str, kind: str, model: ModelConfig) -> list[Rows]:
    """Each key-value head follows its own query heads, so that a TP rank holds one stretch."""
    queries = model.num_heads // model.num_kv_heads * model.head_dim
    sizes = {"q": queries, "k": model.head_dim, "v": model.head_dim}
    return [
        Rows(f"{prefix}.{name}_proj.{kind}", group * size, size)
        for group in range(model.num_kv_heads)
        for name, size in sizes.items()
    ]


def _layer(prefix: str, model: ModelConfig) -> dict[str, Parts]:
    hidden, ffn, attention = model.hidden_size, model.ffn_hidden_size, f"{prefix}.self_attn"
    gate_and_up = [Rows(f"{prefix}.mlp.{name}_proj.weight", 0, ffn) for name in ("gate", "up")]
    heads = model.num_heads * model.head_dim
    parts = {
        "self_attention.layernorm_qkv.layer_norm_weight": _whole(f"{prefix}.input_layernorm.weight", hidden),
        "self_attention.layernorm_qkv.weight": Parts(_qkv(attention, "weight", model), (hidden,)),
        "self_attention.proj.weight": _whole(f"{attention}.o_proj.weight", hidden, heads),
        "layernorm_mlp.layer_norm_weight": _whole(f"{prefix}.post_attention_layernorm.weight", hidden),
        "layernorm_mlp.fc1_weight": Parts(gate_and_up, (hidden,)),
        "layernorm_mlp.fc2_weight": _whole(f"{prefix}.mlp.down_proj.weight", hidden, ffn),
    }
    if model.qkv_bias:
        parts["self_attention.layernorm_qkv.bias"] = Parts(_qkv(attention, "bias", model))
    for norm in ("q_norm", "k_norm") if model.qk_norm else ():
        parts[f"self_attention.{norm}.weight"] = _whole(f"{attention}.{norm}.weight", model.head_dim)
    return parts


def parameter_parts(model: ModelConfig) -> dict[str, Parts]:
    """By our names. A tied head is left out, as transformers leaves it out."""
    parts = {"embedding.weight": _whole("model.embed_tokens.weight", model.vocab_size, model.hidden_size)}
    for n in range(model.num_layers):
        parts |= {f"layers.{n}.{name}": each for name, each in _layer(f"model.layers.{n}", model).items()}
    parts["norm.weight"] = _whole("model.norm.weight", model.hidden_size)
    if not model.tie_embeddings:
        parts["lm_head.weight"] = _whole("lm_head.weight", model.vocab_size, model.hidden_size)
    return parts
