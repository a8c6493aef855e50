"""Tiny random models and a tokenizer, saved by transformers."""

import functools

import pytest
import torch

transformers = pytest.importorskip("transformers")
tokenizers = pytest.importorskip("tokenizers")

TEXT = "".join(
    f"Line {n}: un café, s'il vous plaît.  日本語 {'ab' * (n % 7)}\n{chr(10) * (n % 3)}" for n in range(60)
)
_SIZES = {
    "vocab_size": 320,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 64,
    "bos_token_id": 0,
    "eos_token_id": 1,
}
_ROPE = {"rope_theta": 50.0, "factor": 4.0, "original_max_position_embeddings": 16}
MODELS = {
    "smollm2": ("llama", {"tie_word_embeddings": True}),
    "llama3": (
        "llama",
        {"rope_parameters": _ROPE | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}},
    ),
    "qwen2": (
        "qwen2",
        {"tie_word_embeddings": True, "rope_parameters": {"rope_type": "linear", "factor": 2.0}},
    ),
    "qwen3": ("qwen3", {"head_dim": 16, "rope_parameters": _ROPE | {"rope_type": "yarn"}}),
}


@functools.cache
def tokenizer():
    """Byte-level BPE that adds a BOS, as Llama 3's."""
    inner = tokenizers.ByteLevelBPETokenizer(trim_offsets=True)
    inner.train_from_iterator([TEXT], 300, special_tokens=["<s>", "</s>"], show_progress=False)
    inner = tokenizers.Tokenizer.from_str(inner.to_str())
    adds_bos = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    inner.post_processor = tokenizers.processors.Sequence([inner.post_processor, adds_bos])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner, bos_token="<s>", eos_token="</s>")


def save_model(folder, name, **options):
    """Its weights are large and none is constant, so that a misplaced row shows in the loss."""
    kind, own = MODELS[name]
    config = transformers.AutoConfig.for_model(kind, **_SIZES | own | options)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for parameter in model.parameters():
        parameter.detach().add_(0.3 * torch.randn_like(parameter))
    model.save_pretrained(folder, max_shard_size="60KB" if kind == "qwen3" else "1GB")
    tokenizer().save_pretrained(folder)
    (folder / "text.txt").write_text(TEXT)
    return model


@torch.no_grad()
def loss_of(model, batch):
    batch = torch.from_numpy(batch)
    return model(batch, labels=batch).loss.item()
