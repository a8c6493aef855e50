"""Trains megatron-core's GPTModel in FP8, with Megatron's schedule, DDP and distributed optimizer.

    torchrun --standalone --nproc-per-node 4 examples/megatron_gpt.py --tp 2 --pp 2 --sp --recipe delayed

It prints one JSON line a step. The weights and the data are the same in every layout.
"""

import argparse
import json
import os
import zlib
from collections.abc import Iterator
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from megatron.core import parallel_state, tensor_parallel
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.models.gpt import GPTModel
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.transformer import MLATransformerConfig, TransformerConfig

import distfp8.megatron
from distfp8 import debug

LENGTH, MICROBATCH, MICROBATCHES, VOCABULARY = 64, 4, 4, 256
TEXT = torch.frombuffer(bytearray("".join(topics.values()).encode()), dtype=torch.uint8)
RECIPES = ("none", "delayed", "current", "tensorwise", "blockwise", "mxfp8")
# With --packed, a row holds three documents of these lengths. Each is padded to a multiple of 2 x --cp.
DOCUMENTS, PADDED = (5, 32, 19), (8, 32, 24)
LATENT_ATTENTION = {
    "num_query_groups": None,
    "q_lora_rank": 64,
    "kv_lora_rank": 32,
    "qk_head_dim": 16,
    "qk_pos_emb_head_dim": 8,
    "v_head_dim": 16,
    "qk_layernorm": True,
    "rope_type": "rope",
}


class Batch(NamedTuple):
    """What this rank has of a microbatch. The tensors are [batch, sequence]."""

    tokens: torch.Tensor
    labels: torch.Tensor
    positions: torch.Tensor
    loss_mask: torch.Tensor
    packing: PackedSeqParams | None


def make_config(
    tp: int, pp: int, sp: bool, recipe: str, cp: int = 1, mla: bool = False, **others: Any
) -> TransformerConfig:
    settings = {
        "num_layers": 4,
        "hidden_size": 128,
        "ffn_hidden_size": 256,
        "num_attention_heads": 8,
        "num_query_groups": 4,
        "normalization": "RMSNorm",
        "gated_linear_unit": True,
        "activation_func": F.silu,
        "add_bias_linear": False,
        "hidden_dropout": 0.0,
        "attention_dropout": 0.0,
        "tensor_model_parallel_size": tp,
        "pipeline_model_parallel_size": pp,
        "context_parallel_size": cp,
        "sequence_parallel": sp and tp > 1,
        "pipeline_dtype": torch.float32,
        "use_cpu_initialization": True,
        # Gradients of a sum do not shrink with the batch, so they survive delayed scaling's first scale, 1.
        "calculate_per_token_loss": True,
        "finalize_model_grads_func": finalize_model_grads,
    }
    if recipe != "none":
        settings |= {"fp8": "hybrid", "fp8_recipe": "tensorwise" if recipe == "current" else recipe}
    if recipe == "delayed":
        settings |= {"fp8_amax_history_len": 16, "fp8_amax_compute_algo": "max"}
    if mla:
        return MLATransformerConfig(**settings | LATENT_ATTENTION | others)
    return TransformerConfig(**settings | others)


def make_model(config: TransformerConfig, spec: Any = None, **others: Any) -> GPTModel:
    stage = {
        "pre_process": parallel_state.is_pipeline_first_stage(),
        "post_process": parallel_state.is_pipeline_last_stage(),
    }
    positions = {"position_embedding_type": "rope" if config.multi_latent_attention else "learned_absolute"}
    # The one line that brings FP8.
    spec = spec or distfp8.megatron.get_gpt_decoder_block_spec(config)
    return GPTModel(config, spec, VOCABULARY, LENGTH, **stage | positions | others)


@torch.no_grad()
def draw_by_name(model: GPTModel) -> None:
    """Megatron's own start depends on the pipeline size, so each matrix gets a seed from its global name."""
    tp, rank = (
        parallel_state.get_tensor_model_parallel_world_size(),
        parallel_state.get_tensor_model_parallel_rank(),
    )
    parts = {f"layers.{layer.layer_number}": layer for layer in model.decoder.layers}
    parts |= {name: part for name, part in model.named_children() if name != "decoder"}
    for name, weight in (pair for prefix, part in parts.items() for pair in part.named_parameters(prefix)):
        if weight.dim() == 2:
            split = getattr(weight, "tensor_model_parallel", False)
            ranks, dim, stride = (tp, weight.partition_dim, weight.partition_stride) if split else (1, 0, 1)
            shape = [size * (ranks if axis == dim else 1) for axis, size in enumerate(weight.shape)]
            whole = 0.02 * torch.randn(
                shape, generator=torch.Generator().manual_seed(zlib.crc32(name.encode()))
            )
            weight.copy_(torch.cat(whole.chunk(ranks * stride, dim)[rank % ranks :: ranks], dim))


def make_batch(rows: torch.Tensor, packed: bool) -> Batch:
    """`rows` are [batch, LENGTH + 1]. Packing puts them one after another."""
    lengths, padded = (DOCUMENTS * len(rows), PADDED * len(rows)) if packed else ((LENGTH,), (LENGTH,))
    tokens, labels = (each.reshape(-1, sum(padded)) for each in (rows[:, :-1], rows[:, 1:]))
    positions = torch.cat([torch.arange(size) for size in padded])
    is_real = positions < torch.tensor(lengths).repeat_interleave(torch.tensor(padded))
    # Of each sequence, a context-parallel rank has one early and one late chunk.
    ranks, rank = parallel_state.get_context_parallel_world_size(), parallel_state.get_context_parallel_rank()
    chunks = [sequence.view(2 * ranks, -1) for sequence in torch.arange(sum(padded)).split(padded)]
    ours = torch.cat([sequence[[rank, -1 - rank]].flatten() for sequence in chunks])
    device, packing = torch.cuda.current_device(), None
    if packed:
        ends, padded_ends = (
            torch.tensor((0, *sizes), device=device).cumsum(0, dtype=torch.int32)
            for sizes in (lengths, padded)
        )
        packing = PackedSeqParams("thd", ends, ends, padded_ends, padded_ends, max(padded), max(padded))
    whole = (tokens, labels, positions.expand_as(tokens), is_real.expand_as(tokens))
    return Batch(*[each[:, ours].to(device) for each in whole], packing)


def microbatches(step: int, shared: bool = True, packed: bool = False) -> list[Batch]:
    """The data-parallel ranks share each microbatch, so that delayed scales see the same ones."""
    seeded = torch.Generator().manual_seed(step)
    starts = torch.randint(len(TEXT) - LENGTH, (MICROBATCHES, MICROBATCH, 1), generator=seeded)
    if shared:
        ranks = parallel_state.get_data_parallel_world_size()
        starts = starts.chunk(ranks, 1)[parallel_state.get_data_parallel_rank()]
    return [make_batch(rows, packed) for rows in TEXT[starts + torch.arange(LENGTH + 1)].long()]


def forward_step(batches: Iterator[Batch], model: Any) -> tuple[torch.Tensor, Any]:
    tokens, labels, positions, loss_mask, packing = next(batches)

    def loss_of(losses: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        total, count = (losses * loss_mask).sum(), loss_mask.sum(dtype=torch.int)
        return total, count, torch.stack((total.detach(), count)).double()

    # Attention is causal without a mask, and faster.
    output = model(tokens, positions, None, labels=labels, loss_mask=loss_mask, packed_seq_params=packing)
    return output, loss_of


def run_schedule(model: Any, batches: list[Batch], forward_only: bool = False) -> float:
    """The mean loss, on every rank."""
    schedule, tokens = get_forward_backward_func(), batches[0].tokens
    reports = (torch.no_grad()(schedule) if forward_only else schedule)(
        forward_step_func=forward_step,
        data_iterator=iter(batches),
        model=model,
        num_microbatches=len(batches),
        seq_length=tokens.shape[1] * parallel_state.get_context_parallel_world_size(),
        micro_batch_size=len(tokens),
        forward_only=forward_only,
    )
    # Only the last stage has reports.
    totals = sum(reports, tokens.new_zeros(2, dtype=torch.float64))
    dist.all_reduce(totals)
    return float(totals[0] / totals[1])


def wrap(model: GPTModel, overlap: bool = True) -> tuple[Any, Any]:
    options = DistributedDataParallelConfig(use_distributed_optimizer=True, overlap_grad_reduce=overlap)
    wrapped = DistributedDataParallel(model.config, options, model.to(torch.cuda.current_device()))
    model.config.no_sync_func = wrapped.no_sync if overlap else None
    settings = OptimizerConfig(
        optimizer="adam", lr=1e-3, bf16=model.config.bf16, use_distributed_optimizer=True
    )
    return wrapped, get_megatron_optimizer(settings, [wrapped])


def train_step(model: Any, optimizer: Any, batches: list[Batch]) -> float:
    model.zero_grad_buffer()
    optimizer.zero_grad()
    loss = run_schedule(model, batches)
    optimizer.step()
    return loss


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tp", type=int, default=1, help="tensor-parallel ranks")
    parser.add_argument("--pp", type=int, default=1, help="pipeline stages")
    parser.add_argument("--cp", type=int, default=1, choices=(1, 2, 4), help="context-parallel ranks")
    parser.add_argument("--packed", action="store_true", help="pack documents of several lengths")
    parser.add_argument("--mla", action="store_true", help="multi-latent attention")
    parser.add_argument("--sp", action="store_true", help="sequence parallelism")
    parser.add_argument("--recipe", choices=RECIPES, default="delayed")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--debug-config", help="a debug config, such as configs/debug/fp8_stats.yaml")
    parser.add_argument("--log-dir", default="runs/megatron", help="where its statistics go")
    args = parser.parse_args()
    if "WORLD_SIZE" not in os.environ:
        parser.error("start it with torchrun")
    replicas, rest = divmod(int(os.environ["WORLD_SIZE"]), args.tp * args.pp * args.cp)
    if rest or not replicas or MICROBATCH % replicas:
        parser.error(f"the ranks must be --tp x --pp x --cp x a data-parallel size that divides {MICROBATCH}")

    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    else:
        distfp8.megatron.run_on_cpu()
    dist.init_process_group("nccl" if torch.cuda.is_available() else "gloo")
    parallel_state.initialize_model_parallel(args.tp, args.pp, context_parallel_size=args.cp)
    tensor_parallel.model_parallel_cuda_manual_seed(0)
    model = make_model(make_config(args.tp, args.pp, args.sp, args.recipe, args.cp, args.mla))
    draw_by_name(model)
    model, optimizer = wrap(model)
    if args.debug_config:
        debug.initialize(args.debug_config, log_dir=args.log_dir)
    for step in range(args.steps):
        loss = train_step(model, optimizer, microbatches(step, packed=args.packed))
        if args.debug_config:
            debug.step()
        if dist.get_rank() == 0:
            print(json.dumps({"step": step, "loss": loss}), flush=True)
    if args.debug_config:
        debug.end_debug()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
