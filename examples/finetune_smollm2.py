"""Fine-tunes a Hugging Face model in FP8, with FSDP2 gathering FP8 weights. See docs/finetuning.md.

torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2 examples/finetune_smollm2.py --recipe rowwise
"""

import argparse
import os
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from transformers import AutoModelForCausalLM, AutoTokenizer

import distfp8
from distfp8 import recipe

RECIPES = {
    # A pretrained model's activations do not fit delayed scaling's usual first scale of 1.
    "delayed": recipe.DelayedScaling(warm_start=True),
    "current": recipe.Float8CurrentScaling(),
    "rowwise": recipe.Float8RowwiseScaling(),
    "rowwise_hp_wgrad": recipe.Float8RowwiseScaling(high_precision_wgrad=True),
    "blockwise": recipe.Float8BlockScaling(),
    "mxfp8": recipe.MXFP8BlockScaling(),
}
ON_GPU = torch.cuda.is_available()


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--recipe", choices=["none", *RECIPES, "torchao"], default="current")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name or a folder")
    parser.add_argument("--text", type=Path, help="a UTF-8 file (default: Python's own help texts)")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--batch-size", type=int, default=1, help="sequences on each rank")
    parser.add_argument("--seq-len", type=int, default=128)
    parser.add_argument("--eval-batches", type=int, default=4)
    parser.add_argument("--lr", type=float, default=1e-4)
    args = parser.parse_args()
    if min(args.steps, args.batch_size, args.seq_len - 1, args.eval_batches) < 1:
        parser.error("--steps, --batch-size and --eval-batches must be at least 1, and --seq-len at least 2")
    return args


def load_batches(args: argparse.Namespace) -> tuple[Tensor, Tensor]:
    """This rank's [batches, batch size, tokens] for training, and those of the text's held-out last tenth."""
    # The help topics quote each other, so each paragraph is kept once.
    paragraphs = dict.fromkeys(p.strip("\n") for name in sorted(topics) for p in topics[name].split("\n\n"))
    text = args.text.read_text(encoding="utf-8") if args.text else "\n\n".join(paragraphs)
    tokens = torch.tensor(AutoTokenizer.from_pretrained(args.model)(text, verbose=False).input_ids)
    shape = dist.get_world_size(), args.batch_size, args.seq_len
    needed = 10 * args.eval_batches * torch.Size(shape).numel()
    if len(tokens) < needed:
        raise SystemExit(f"the text has {len(tokens)} tokens, and these sizes need {needed}")

    def shuffled(part: Tensor) -> Tensor:
        windows = part.unfold(0, args.seq_len, args.seq_len)
        order = torch.randperm(len(windows), generator=torch.Generator().manual_seed(0))
        whole_batches = len(order) - len(order) % (shape[0] * shape[1])
        return windows[order[:whole_batches]].view(-1, *shape)[:, dist.get_rank()]

    held_out = len(tokens) // 10
    return shuffled(tokens[:-held_out]), shuffled(tokens[-held_out:])


def in_fp8(module: nn.Module, name: str) -> bool:
    return name != "lm_head"  # It shares its weight with the embedding.


def load_model(args: argparse.Namespace) -> nn.Module:
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).train()
    if args.recipe in RECIPES:
        distfp8.convert(model, RECIPES[args.recipe], filter_fn=in_fp8, fp8_all_gather=True)
    elif args.recipe == "torchao":
        from torchao.float8 import Float8LinearConfig, convert_to_float8_training

        config = Float8LinearConfig(enable_fsdp_float8_all_gather=True, emulate=not ON_GPU)
        convert_to_float8_training(model, config=config, module_filter_fn=in_fp8)

    mesh = init_device_mesh("cuda" if ON_GPU else "cpu", (dist.get_world_size(),))
    policy = MixedPrecisionPolicy(torch.bfloat16 if ON_GPU else None, reduce_dtype=torch.float32)
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh, mp_policy=policy)
    return model


def loss_of(model: nn.Module, batch: Tensor) -> Tensor:
    batch = batch.cuda() if ON_GPU else batch
    return model(input_ids=batch, labels=batch, use_cache=False).loss


def mean_over_ranks(loss: Tensor) -> float:
    total = loss.detach().clone()
    dist.all_reduce(total)
    return total.item() / dist.get_world_size()


@torch.no_grad()
def evaluate(model: nn.Module, train: Tensor, held_out: Tensor) -> str:
    losses = [mean_over_ranks(loss_of(model, batches.flatten(0, 1))) for batches in (train, held_out)]
    return "training loss {:.4f}, held-out loss {:.4f}".format(*losses)


def say(text: str) -> None:
    if dist.get_rank() == 0:
        print(text, flush=True)


def main() -> None:
    args = parse_arguments()
    if ON_GPU:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if ON_GPU else "gloo")
    torch.manual_seed(0)
    train, held_out = load_batches(args)
    samples = train[: args.eval_batches], held_out[: args.eval_batches]
    model = load_model(args)
    optimizer = torch.optim.AdamW(model.parameters(), lr=args.lr)

    say(f"before: {evaluate(model.eval(), *samples)}")
    model.train()
    for step in range(args.steps):
        loss = loss_of(model, train[step % len(train)])
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        distfp8.update_scales(model)  # Only delayed scaling needs it.
        say(f"step {step + 1}: loss {mean_over_ranks(loss):.4f}")
    say(f"after: {evaluate(model.eval(), *samples)}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
