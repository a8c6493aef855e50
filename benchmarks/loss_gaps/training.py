"""One run. Its weights and the order of its batches depend on the seed alone, so runs can be paired."""

import contextlib
import tempfile
from collections.abc import Iterator

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

import distfp8
from distfp8.train.config.fp8 import build_recipe, debug_source
from distfp8.train.config.schema import Config
from distfp8.train.data.corpus import Corpus
from distfp8.train.model.gpt import GPT, Sharding
from distfp8.train.model.optimizer import learning_rate
from distfp8.train.model.world import World
from distfp8.train.pretrained.load import load_weights
from harness.timing import Row
from loss_gaps.models import Experts, torchao_twins
from loss_gaps.variants import Variant


def build_model(config: Config, variant: Variant, world: World) -> GPT:
    torch.manual_seed(config.train.seed)
    sharding = Sharding(world.tp_group, config.parallel.sequence_parallel and world.tp_group is not None)
    with world.device:
        model = GPT(
            config.model,
            config.train.seq_len,
            sharding,
            config.fp8.cache_quantized_input,
            config.train.recompute,
        )
        for number, layer in enumerate(model.layers if variant.experts else ()):
            layer.layernorm_mlp = Experts(config.model, f"layers.{number}.experts")
    if config.model.init_from is not None:
        load_weights(model, config.model, config.model.init_from)
    distfp8.set_tp_communication(model, fp8_reduce_scatter=config.parallel.fp8_reduce_scatter)
    for module in model.modules():
        if hasattr(module, "fuse_wgrad_accumulation"):
            module.fuse_wgrad_accumulation = False
    if variant.optimizer is not None:
        # Not `model.bfloat16()`, which would round RoPE's angles too.
        for parameter in model.parameters():
            parameter.data = parameter.data.bfloat16()
    return model


def _optimizer(model: nn.Module, config: Config, variant: Variant) -> torch.optim.Optimizer:
    optim = config.optim
    groups = [
        {"params": [p for p in model.parameters() if p.ndim > 1], "weight_decay": optim.weight_decay},
        {"params": [p for p in model.parameters() if p.ndim <= 1], "weight_decay": 0.0},
    ]
    arguments = (groups, optim.lr, (optim.beta1, optim.beta2), optim.eps)
    if variant.optimizer is None:
        return torch.optim.AdamW(*arguments, fused=True)
    return distfp8.optim.AdamW(*arguments, **variant.optimizer)


@contextlib.contextmanager
def _debugger(config: Config, variant: Variant) -> Iterator[None]:
    source = None if config.fp8.recipe == "none" else debug_source(config)
    if variant.features:
        layers = {"layer_types": ["layers."]}
        source = {"causes": {"enabled": True, "layers": layers, "transformer_engine": variant.features}}
    with tempfile.TemporaryDirectory() as logs, contextlib.ExitStack() as stack:
        if source is not None:
            distfp8.debug.initialize(source, log_dir=logs)
            stack.callback(distfp8.debug.end_debug)
        yield


def _microbatches(batch: np.ndarray, config: Config, world: World) -> list[Tensor]:
    parts = torch.from_numpy(batch).to(world.device).split(config.train.micro_batch_size)
    return [part.T.contiguous() for part in parts]


def _clip(model: nn.Module, max_norm: float, world: World) -> None:
    group = world.tp_group
    is_first = group is None or group.rank() == 0
    counted = [p.grad for p in model.parameters() if is_first or getattr(p, "tensor_model_parallel", False)]
    squares = torch.stack([torch.linalg.vector_norm(g, dtype=torch.float32) for g in counted]).square().sum()
    if group is not None:
        dist.all_reduce(squares, group=group)
    nn.utils.clip_grads_with_norm_(model.parameters(), max_norm, squares.sqrt())


def _train(model: GPT, config: Config, variant: Variant, corpus: Corpus, world: World) -> list[float]:
    train, recipe, optimizer = config.train, build_recipe(config.fp8), _optimizer(model, config, variant)
    bf16 = world.device.type == "cuda" if train.dtype == "auto" else train.dtype == "bf16"
    experts = [module for module in model.modules() if isinstance(module, Experts)]
    losses = torch.zeros(train.steps, device=world.device)
    for step in range(train.steps):
        in_fp8 = recipe is not None and step < train.steps * (1 - variant.high_precision_end)
        for tokens in _microbatches(corpus.train_batch(step), config, world):
            with (
                torch.autocast(world.device.type, torch.bfloat16, enabled=bf16),
                distfp8.autocast(in_fp8, recipe=recipe),
            ):
                loss = model(tokens[:-1], tokens[1:]).mean()
            share = tokens.shape[1] / train.global_batch_size
            ((loss + sum(layer.balance_loss for layer in experts)) * share).backward()
            losses[step] += loss.detach() * share
        if world.tp_group is not None:
            distfp8.reduce_sequence_parallel_grads(model, world.tp_group)
        if config.optim.max_grad_norm:
            _clip(model, config.optim.max_grad_norm, world)
        for group in optimizer.param_groups:
            group["lr"] = learning_rate(config.optim, step, train.steps)
        optimizer.step()
        optimizer.zero_grad()
        distfp8.debug.step()
    return losses.tolist()


@torch.no_grad()
def _validation_loss(model: GPT, config: Config, corpus: Corpus, world: World) -> float:
    """In fp32, so that it measures what was learned and not the rounding of this pass."""
    total = 0.0
    for index in range(config.eval.batches):
        for tokens in _microbatches(corpus.val_batch(index), config, world):
            total += model(tokens[:-1], tokens[1:]).double().sum().item()
    return total / (config.eval.batches * config.train.global_batch_size * config.train.seq_len)


def run(config: Config, variant: Variant, corpus: Corpus, world: World) -> Row:
    model = build_model(config, variant, world)
    layers = model.layers
    if variant.torchao:
        model.layers = torchao_twins(layers, config.model, variant.torchao, world.device.type)
    with _debugger(config, variant):
        losses = _train(model, config, variant, corpus, world)
    model.layers = layers
    return {"val_loss": _validation_loss(model.float(), config, corpus, world), "losses": losses}
