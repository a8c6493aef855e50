"""The trainer against a plain float64 Llama, and its layouts against each other."""

import contextlib
import functools
import io
import json
import math
import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from distfp8.train.config.arguments import parse_config
from distfp8.train.data.corpus import Corpus
from distfp8.train.errors import RunFailed
from distfp8.train.model.world import build_world
from distfp8.train.run.loop import train
from distfp8.train.run.trainer import Trainer

HIDDEN, HEADS, KV_HEADS, HEAD, INNER, LAYERS = 128, 8, 4, 16, 384, 2
RECIPES = ["delayed", "current", "rowwise", "blockwise", "mxfp8"]


def plain_llama_loss(weights, tokens):
    def norm(x, name):
        return x / (x.square().mean(-1, keepdim=True) + 1e-5).sqrt() * weights[name]

    def heads(x, matrix):
        return (x @ matrix.reshape(-1, HIDDEN).T).view(batch, length, -1, HEAD).transpose(1, 2)

    def rotate(x):
        turned = torch.complex(*x.chunk(2, -1)) * torch.exp(1j * angles)
        return torch.cat((turned.real, turned.imag), -1)

    batch, length = len(tokens), tokens.shape[1] - 1
    frequencies = [10000 ** (-2 * i / HEAD) for i in range(HEAD // 2)]
    angles = torch.tensor([[t * f for f in frequencies] for t in range(length)], dtype=torch.float64)
    future = torch.ones(length, length, dtype=torch.bool).triu(1)
    x = weights["embedding.weight"][tokens[:, :-1]]
    for layer in range(LAYERS):
        attention, mlp = f"layers.{layer}.self_attention", f"layers.{layer}.layernorm_mlp"
        fused = weights[f"{attention}.layernorm_qkv.weight"].view(KV_HEADS, -1, HEAD, HIDDEN)
        normed = norm(x, f"{attention}.layernorm_qkv.layer_norm_weight")
        q, k, v = heads(normed, fused[:, :-2]), heads(normed, fused[:, -2]), heads(normed, fused[:, -1])
        k, v = (t.repeat_interleave(HEADS // KV_HEADS, 1) for t in (k, v))
        scores = (rotate(q) @ rotate(k).mT / math.sqrt(HEAD)).masked_fill(future, -math.inf)
        x = x + (scores.softmax(-1) @ v).transpose(1, 2).flatten(2) @ weights[f"{attention}.proj.weight"].T
        gate, up = (norm(x, f"{mlp}.layer_norm_weight") @ weights[f"{mlp}.fc1_weight"].T).chunk(2, -1)
        x = x + (gate * gate.sigmoid() * up) @ weights[f"{mlp}.fc2_weight"].T
    logits = norm(x, "norm.weight") @ weights["lm_head.weight"].T
    return F.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())


def distance(actual, expected):
    return float((actual.double() - expected).norm() / expected.norm())


def new_trainer(words):
    config = parse_config(["device=cpu", *words])
    return Trainer(config, build_world(config), Corpus(config))


def whole(trainer, pick):
    """Each parameter's `pick`, joined over the ranks."""
    tensors, group = {}, trainer.world.tp_group
    for name, parameter in trainer.model.named_parameters():
        picked = pick(parameter).detach()
        shards = [shard := picked.full_tensor() if trainer.config.parallel.fsdp else picked.clone()]
        if group is not None and parameter.tensor_model_parallel:
            shards = [torch.empty_like(shard) for _ in range(group.size())]
            dist.all_gather(shards, shard, group=group)
        halves = [shard.chunk(getattr(parameter, "partition_stride", 1)) for shard in shards]
        shards = [half for same in zip(*halves, strict=True) for half in same]
        tensors[name] = torch.cat(shards, max(0, getattr(parameter, "partition_dim", 0))).double()
    return tensors


def check_against_plain_training(words, max_norm):
    # Microbatches of 3 leave a short last one. Adam's usual eps would magnify rounding in tiny gradients.
    shape = [
        "train.seq_len=16",
        "train.global_batch_size=8",
        "train.micro_batch_size=3",
        "model.init_std=0.1",
    ]
    optim = ["optim.eps=1e-3", "optim.weight_decay=0.5", f"optim.max_grad_norm={max_norm}"]
    trainer = new_trainer([*words, *shape, *optim, "fp8.recipe=none", "eval.batches=2"])
    weights = {name: w.requires_grad_() for name, w in whole(trainer, lambda p: p).items()}
    groups = [{"params": [w], "weight_decay": 0.0 if w.dim() == 1 else 0.5} for name, w in weights.items()]
    optimizer = torch.optim.AdamW(groups, lr=0.01, betas=(0.9, 0.95), eps=1e-3)
    for step in range(3):
        optimizer.zero_grad()
        loss = plain_llama_loss(weights, torch.from_numpy(trainer.corpus.train_batch(step)))
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(weights.values(), max_norm or math.inf).item()
        optimizer.step()
        assert 0.5 < norm < 100, "max_norm=0.5 must clip, and 100 must not"
        assert trainer.step(step, 0.01).tolist() == pytest.approx([loss.item(), norm], rel=1e-5)
        # The trainer leaves the clipping to its optimizer, which the weights below show.
        factor = min((max_norm or math.inf) / (norm + 1e-6), 1)
        for name, grad in whole(trainer, lambda p: p.grad).items():
            assert distance(grad * factor, weights[name].grad) < 1e-5, (step, name)
    with torch.no_grad():
        for name, weight in whole(trainer, lambda p: p).items():
            assert distance(weight, weights[name]) < 1e-5, name
        held_out = torch.cat([torch.from_numpy(trainer.corpus.val_batch(index)) for index in range(2)])
        expected = plain_llama_loss(weights, held_out).item()
    assert trainer.validation_loss().item() == pytest.approx(expected, rel=1e-5)


def steps_and_passes(words):
    """Two steps' losses and gradient norms, and how often the first block ran."""
    small = "model.hidden_size=32 model.ffn_hidden_size=32 train.seq_len=8 train.micro_batch_size=4"
    trainer, passes = new_trainer(f"{small} train.global_batch_size=12 {words}".split()), []
    trainer.model.layers[0].register_forward_pre_hook(lambda *_: passes.append(1))
    return [trainer.step(step, 0.01).tolist() for step in range(2)], len(passes)


@pytest.mark.parametrize("words", ["", "parallel.tp=2", "parallel.fsdp=true fp8.all_gather=true"])
def test_recompute_changes_no_bit(words, ranks):
    words += " model.tie_embeddings=true model.qkv_bias=true"
    results, passes = ranks(2).run(steps_and_passes, words)[0]
    assert ranks(2).run(steps_and_passes, f"{words} train.recompute=true")[0] == (results, 2 * passes)


@pytest.mark.parametrize(
    ("size", "words", "max_norm"),
    [
        (1, "", 0.5),
        (1, "", 100),
        (1, "", 0),
        (2, "parallel.tp=2 parallel.sequence_parallel=false", 0.5),
        (4, "parallel.tp=2", 0.5),
        (4, "parallel.tp=2 parallel.pipelined=true", 0.5),
        (1, "parallel.fsdp=true", 0.5),
        (2, "parallel.fsdp=true", 0),
        (4, "parallel.tp=2 parallel.fsdp=true", 0.5),
    ],
)
def test_loss_gradients_clipping_and_updates_match_plain_pytorch(size, words, max_norm, ranks):
    ranks(size).run(check_against_plain_training, words.split(), max_norm)


def run(out_dir, words):
    """The metrics of a whole run, and the message of its failure."""
    config, failure = parse_config(["device=cpu", f"out_dir={out_dir}", *words]), None
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            train(config, Corpus(config))
    except RunFailed as error:
        failure = str(error)
    dist.barrier()
    lines = (out_dir / "metrics.jsonl").read_text().splitlines()
    return [json.loads(line, parse_constant=pytest.fail) for line in lines], failure


@pytest.fixture(scope="module")
def metrics(ranks, tmp_path_factory):
    @functools.cache
    def of(size, words):
        out_dir = tmp_path_factory.mktemp("run")
        records, failure = ranks(size).run(run, out_dir, ["eval.batches=1", *words.split()])[0]
        assert failure is None
        return records

    return of


def column(records, key):
    return [record[key] for record in records if key in record]


def test_every_layout_gives_the_losses_of_one_rank(metrics):
    common = "fp8.recipe=none train.steps=5 train.seq_len=16 eval.every=2 debug.config=none"
    expected = metrics(1, f"{common} train.micro_batch_size=16")
    assert [record["step"] for record in expected if "val_loss" in record] == [1, 3, 4]
    for size, tp in [(2, 1), (4, 2), (4, 4)]:
        records = metrics(size, f"{common} parallel.tp={tp}")
        for key in ("step", "loss", "grad_norm", "val_loss", "lr", "tokens"):
            assert column(records, key) == pytest.approx(column(expected, key), rel=1e-5), (size, tp, key)


@pytest.mark.parametrize(
    "words",
    [
        *(f"fp8.recipe={recipe}" for recipe in RECIPES),
        "train.dtype=bf16",
        "train.dtype=bf16 fp8.recipe=none",
        "train.dtype=bf16 parallel.fsdp=true fp8.all_gather=true",
    ],
)
def test_low_precision_is_in_use_and_tracks_fp32(words, metrics):
    common = "parallel.tp=2 model.num_layers=1 train.steps=6 train.seq_len=32 train.micro_batch_size=4"
    exact, rounded = metrics(2, f"{common} fp8.recipe=none"), metrics(4, f"{common} {words}")
    assert column(rounded, "grad_norm") != pytest.approx(column(exact, "grad_norm"), rel=1e-4)
    # The first step's norm shows whether small gradients underflow before any amax is known.
    assert rounded[0]["grad_norm"] == pytest.approx(exact[0]["grad_norm"], rel=0.02)
    for key in ("loss", "val_loss"):
        assert column(rounded, key) == pytest.approx(column(exact, key), rel=0.01)


def steps_under_fsdp(words):
    """Losses and norms, with a validation between steps, and the bytes that the gathers of weights took."""

    class Counter(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            if operator.__name__.startswith("all_gather_copy_in"):
                gathered.extend(part.nbytes for part in args[0])
            return operator(*args, **(kwargs or {}))

    shape = "model.num_layers=1 train.seq_len=8 train.global_batch_size=8 train.micro_batch_size=2"
    trainer, gathered = new_trainer([*shape.split(), "eval.batches=1", *words.split()]), []
    results = [*trainer.step(0, 1e-3).tolist(), trainer.validation_loss().item()]
    results += trainer.step(1, 1e-3).tolist()
    with Counter():
        results += trainer.step(2, 1e-3).tolist()
    return results, sum(gathered)


@pytest.mark.parametrize("recipe", RECIPES)
def test_the_fp8_gather_changes_no_bit_and_moves_fewer_bytes(recipe, ranks):
    words = f"parallel.tp=2 parallel.fsdp=true fp8.recipe={recipe}"
    expected, plain_bytes = ranks(4).run(steps_under_fsdp, words)[0]
    results, fp8_bytes = ranks(4).run(steps_under_fsdp, f"{words} fp8.all_gather=true")[0]
    assert results == expected
    # The embedding and the head, a sixth of the bytes, stay in fp32.
    assert 0 < fp8_bytes < 0.45 * plain_bytes


def test_fsdp_leaves_the_losses_of_delayed_scaling_alone(ranks):
    sharded, replicated = (
        ranks(4).run(steps_under_fsdp, f"parallel.tp=2 parallel.fsdp={fsdp}")[0][0] for fsdp in (True, False)
    )
    assert sharded == pytest.approx(replicated, rel=1e-5)


def test_validation_and_statistics_leave_training_alone(metrics):
    common = "parallel.tp=2 train.steps=4 train.seq_len=16"
    quiet, watched = (
        metrics(2, f"{common} eval.every=0 debug.config=none"),
        metrics(2, f"{common} eval.every=1"),
    )
    assert column(quiet, "loss") == column(watched, "loss")
    assert (len(column(quiet, "val_loss")), len(column(watched, "val_loss"))) == (0, 4)


def check_triton_against_reference(recipe, steps):
    from distfp8_kernels import cross_entropy, gpu, reference, rotary
    from distfp8_kernels.gpu.gemms import routes

    def scale_after_summing(a, b, a_scale, b_scale, *, out=None, **options):
        # The reference's order of rounding, which torch's CPU version does not follow.
        gemms.append(a.shape)
        product = (a.float() @ b.float()) * a_scale * b_scale
        return product if out is None else out.copy_(product)

    shape = ["model.num_layers=1", "train.seq_len=8", "train.global_batch_size=4", "train.micro_batch_size=2"]
    shape += ["model.hidden_size=64", "model.ffn_hidden_size=64"]
    results, gemms = [], []
    for backend in ("reference", "triton"):
        with (
            mock.patch.dict(os.environ, DISTFP8_BACKEND=backend),
            mock.patch.object(torch, "_scaled_mm", scale_after_summing),
            # Our accumulating GEMM rounds in another order, so take the route of cuBLAS and an add.
            mock.patch.object(routes, "tunings", lambda _device: {"gemm accumulates up to": 0}),
            # Norms, activations, RoPE and the loss agree only to rounding, so both runs take the kernels.
            mock.patch.object(rotary, "float64_backend", lambda _x: gpu),
            mock.patch.object(cross_entropy, "backend_for", lambda _x: gpu),
            mock.patch.multiple(reference, materialize=gpu.materialize, norm_backward=gpu.norm_backward),
        ):
            trainer = new_trainer(["parallel.tp=2", f"fp8.recipe={recipe}", *shape])
            results.append(([trainer.step(step, 0.01) for step in range(steps)], whole(trainer, lambda p: p)))
    torch.testing.assert_close(*results, rtol=0, atol=0)
    # Steps x microbatches x linear layers x GEMMs: the LM head is not among them.
    assert len(gemms) == steps * 2 * 4 * 3


@pytest.mark.skipif(os.environ.get("TRITON_INTERPRET") != "1", reason="needs Triton's interpreter")
@pytest.mark.parametrize(("recipe", "steps"), [("delayed", 2), ("current", 1)])
def test_triton_kernels_give_the_references_weights_bit_for_bit(recipe, steps, ranks):
    ranks(2).run(check_triton_against_reference, recipe, steps)


def operators_of_a_step(words):
    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            seen.append((operator.__name__, args))
            return operator(*args, **(kwargs or {}))

    trainer, seen = new_trainer(words), []
    trainer.step(0, 1e-3)
    # The reference reads its step on the host. tests/optim shows that the kernels' step reads nothing.
    with Recorder(), mock.patch("distfp8_kernels.reference.adamw.step"):
        trainer.step(1, 1e-3)
    # The gradient reductions, with the number of GEMMs that had run before each.
    gemms, reductions, flat = 0, [], trainer.gradients.flat
    for name, args in seen:
        gemms += name.startswith(("mm.", "addmm", "_scaled_mm"))
        if name.startswith("allreduce_") and args[0][0].untyped_storage() is flat.untyped_storage():
            reductions.append((gemms, args[0][0].storage_offset(), args[0][0].numel()))
    return {name for name, _ in seen}, reductions, flat.numel()


@pytest.mark.parametrize("key", ["pipelined", "fp8_reduce_scatter"])
def test_the_communication_keys_reach_the_layers(key, ranks):
    words = ["parallel.tp=2", "train.seq_len=8", "model.num_layers=1"]
    for chosen in (False, True):
        names, _, _ = ranks(2).run(operators_of_a_step, [*words, f"parallel.{key}={chosen}"])[0]
        assert any(name.startswith("alltoall") for name in names) == chosen


def test_a_step_reads_no_value_on_the_host_and_reduces_each_gradient_once_during_backward(ranks):
    words = ["parallel.tp=2", "train.seq_len=8", "train.micro_batch_size=2"]
    for names, reductions, size in ranks(4).run(operators_of_a_step, words):
        assert not names & {"_local_scalar_dense.default", "nonzero.default", "is_nonzero.default"}
        head, second_block, first_block, rest = (gemms for gemms, _, _ in reductions)
        assert head < second_block < first_block == rest
        edges = sorted((start, start + length) for _, start, length in reductions)
        assert [start for start, _ in edges] + [size] == [0] + [end for _, end in edges]
