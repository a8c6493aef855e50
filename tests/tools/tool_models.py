"""The small models that other people's tools are given."""

import contextlib
import os
from unittest import mock

import torch
import torch.distributed as dist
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


@contextlib.contextmanager
def as_under_torchrun():
    import accelerate

    rank, size = str(dist.get_rank()), str(dist.get_world_size())
    names = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size}
    with mock.patch.dict(os.environ, names, MASTER_ADDR="127.0.0.1", OMP_NUM_THREADS="1"):
        try:
            yield
        finally:
            accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)


_groups = {}


def _shared_group(ranks, **options):
    if tuple(ranks) not in _groups:
        _groups[tuple(ranks)] = dist.new_group(ranks, **options)
    return _groups[tuple(ranks)]


def load(folder, **sizes):
    """Its meshes share their groups, whose threads would otherwise restart the rank pool after each test."""
    import transformers

    if not sizes:
        return transformers.AutoModelForCausalLM.from_pretrained(folder).train()
    config = transformers.distributed.DistributedConfig(**sizes)
    with as_under_torchrun(), mock.patch("torch.distributed.device_mesh.new_group", _shared_group):
        return transformers.AutoModelForCausalLM.from_pretrained(folder, distributed_config=config).train()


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
