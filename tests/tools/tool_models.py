"""The small models that other people's tools are given."""

import torch
from torch import nn

import distfp8


def mlp():
    return nn.Sequential(nn.Linear(64, 128), nn.GELU(), nn.Linear(128, 128), nn.GELU(), nn.Linear(128, 64))


def llama(dtype=torch.float32):
    import transformers

    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    torch.manual_seed(0)
    config = transformers.LlamaConfig(vocab_size=48, tie_word_embeddings=False, use_cache=False, **sizes)
    return transformers.LlamaForCausalLM(config).to(dtype)


def without_head(module, path):
    return path != "lm_head"


def train_step(model, optimizer=None, size=1.0):
    x = size * torch.randn(32, 64)
    (model(x) - 3 * x.roll(1, 1)).square().mean().backward()
    distfp8.update_scales(model)
    if optimizer is not None:
        optimizer.step()
    model.zero_grad()


def state_of(model):
    return {key: value.clone() for key, value in model.state_dict().items()}


def assert_same(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
