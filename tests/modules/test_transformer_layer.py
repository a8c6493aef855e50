import copy
import functools
import os

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.checkpoint import checkpoint

import distfp8
import oracle
import plain_blocks as plain
from distfp8 import RotaryPositionEmbedding, TransformerLayer, debug
from distfp8.nn.pre_norm import with_residual
from layers import uneven
from plain_blocks import expected, results, shaken
from probes import Trace
from ranks import grid
from recipes import MAIN

LLAMA = {"num_gqa_groups": 2, "normalization": "RMSNorm", "activation": "swiglu", "bias": False}
LAYOUTS = {
    "default": {},
    "llama": LLAMA,
    "fused": LLAMA | {"fuse_qkv_params": True, "bias": True},
    "fused in sections": {"num_gqa_groups": 2, "fuse_qkv_params": True, "qkv_weight_interleaved": False},
    "post-norm": {"output_layernorm": True, "zero_centered_gamma": True, "kv_channels": 16},
    "residual after the norm": {"apply_residual_connection_post_layernorm": True},
    "side by side": {"parallel_attention_mlp": True},
}
FUTURE = torch.ones(9, 9, dtype=torch.bool).triu(1)


def build(hidden=32, ffn=48, **options):
    return TransformerLayer(hidden, ffn, 4, **{"hidden_dropout": 0.0, "attention_dropout": 0.0} | options)


def close(ours, theirs, tolerance=1e-5):
    for a, b in zip(ours, theirs, strict=True):
        # The key's bias has no gradient but rounding.
        if b.norm() > 1e-4:
            oracle.assert_close(a, b, tolerance)
        else:
            assert a.norm() < 1e-4


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def place(request):
    return request.param


@pytest.mark.parametrize("order", ["sbhd", "bshd"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_matches_plain_pytorch(place, layout, order):
    layer, x = (
        shaken(build(attn_input_format=order, device=place, **LAYOUTS[layout])),
        uneven(9, 2, 32).to(place),
    )
    angles = RotaryPositionEmbedding(8, 1.0 if order == "sbhd" else 0.5)(12)

    def ours(x):
        swap = (0, int(order == "bshd"))
        return layer(x.transpose(*swap), rotary_pos_emb=angles.to(place)).transpose(*swap)

    theirs = expected(lambda x, p: plain.layer(x, p, 4, LAYOUTS[layout], FUTURE, angles), x, layer)
    close(results(ours, x, layer.parameters()), theirs)


@pytest.mark.parametrize(
    ("hidden", "dtype"), [(32, torch.float32), (32, torch.bfloat16), (4100, torch.float32)]
)
def test_the_norm_adds_the_gradient_of_the_residual(device, hidden, dtype):
    module = distfp8.LayerNormLinear(hidden, 16, params_dtype=dtype, device=device)
    x, found = uneven(5, 2, hidden).to(device, dtype), []

    def block(x):
        y, residual = with_residual(module, x, None)
        found.append(residual is x)
        return torch.cat((y, residual), -1)

    joined = results(block, x, module.parameters())
    module.register_forward_pre_hook(lambda *_: None)
    # A GPU may fuse the last product with the sum in fp32.
    close(joined, results(block, x, module.parameters()), 1e-7)
    assert found == [False, True]


@pytest.mark.parametrize(
    ("name", "trains"),
    [("delayed", "all"), ("blockwise", "attention"), ("current", "mlp"), ("rowwise", "nothing")],
)
def test_the_mlps_norm_adds_the_residual_and_changes_no_bit(device, name, trains):
    layer = build(params_dtype=torch.bfloat16, device=device, **LLAMA)
    layer.self_attention.requires_grad_(trains != "mlp")
    x = uneven(3, 2, 32).to(device, torch.bfloat16).requires_grad_(trains == "all")
    # A hook must see the sum as the module's input, so it is added beforehand.
    apart, inputs = copy.deepcopy(layer), []
    apart.layernorm_mlp.register_forward_hook(lambda _, args, y: inputs.append(args[0]))

    def run(model):
        with (
            torch.set_grad_enabled(trains != "nothing"),
            Trace() as trace,
            distfp8.autocast(recipe=MAIN[name][0]),
        ):
            y = model(x)
        leaves = [leaf for leaf in (x, *model.parameters()) if leaf.requires_grad]
        return [y, *(torch.autograd.grad(y, leaves, x.detach()) if y.requires_grad else ())], trace.work

    (ours, fused_work), (theirs, plain_work) = run(layer), run(apart)
    assert all(torch.equal(a, b) for a, b in zip(ours, theirs, strict=True))
    assert not torch.equal(inputs[0], x)
    if device == "cuda" or os.environ.get("DISTFP8_BACKEND") == "triton":
        assert plain_work.count("add") - fused_work.count("add") == (trains != "mlp")


def test_a_hook_on_the_mlps_input_leaves_the_residual_alone():
    layer, x = shaken(build(**LLAMA)), uneven(9, 2, 32)
    layer.layernorm_mlp.register_forward_pre_hook(lambda _, args: (0 * args[0], *args[1:]))
    silent = copy.deepcopy(layer)
    silent.layernorm_mlp.forward = lambda x, _: 0 * x
    close(results(layer, x, []), results(silent, x, []))


PADDING = (torch.arange(9) >= torch.tensor([[9], [5]])).view(2, 1, 1, 9)
SCATTERED = (torch.arange(2 * 4 * 81).view(2, 4, 9, 9) % 5 == 1) & ~torch.eye(9, dtype=torch.bool)


@pytest.mark.parametrize(
    ("mask_type", "mask", "window", "hidden"),
    [
        ("no_mask", None, None, FUTURE & False),
        ("padding", PADDING, None, PADDING),
        ("padding_causal", PADDING, None, PADDING | FUTURE),
        ("arbitrary", SCATTERED, None, SCATTERED),
        ("causal", None, (2, 0), FUTURE | FUTURE.triu(3).T),
        ("no_mask", None, (1, 3), FUTURE.triu(4) | FUTURE.triu(2).T),
    ],
)
def test_masks(place, mask_type, mask, window, hidden):
    layer, x = shaken(build(device=place, **LLAMA)), uneven(9, 2, 32).to(place)
    mask = None if mask is None else mask.to(place)
    ours = results(
        lambda x: layer(x, mask, mask_type, window, checkpoint_core_attention=True), x, layer.parameters()
    )
    close(ours, expected(lambda x, p: plain.layer(x, p, 4, LLAMA, hidden), x, layer))


def test_rotary_angles():
    angles = RotaryPositionEmbedding(4, rotary_base=100).bfloat16()(2, offset=100_000)
    exact = torch.tensor([[100_000, 10_000] * 2, [100_001, 10_000.1] * 2], dtype=torch.float64)
    oracle.assert_close(angles.cos(), exact.cos().view(2, 1, 1, 4), 1e-6)


@pytest.mark.parametrize("backend", [None, "eager"])
def test_rounded_angles_are_reported(backend):
    layer = build() if backend is None else torch.compile(build(), backend=backend, fullgraph=True)
    with pytest.warns(UserWarning, match="cast_forward_inputs"):
        layer(torch.ones(3, 1, 32), rotary_pos_emb=torch.ones(3, 1, 1, 8).bfloat16())


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_meta_device_gives_the_same_start(layout):
    expected, layer = build(**LAYOUTS[layout]), build(device="meta", **LAYOUTS[layout]).to_empty(device="cpu")
    torch.manual_seed(0)
    layer.reset_parameters()
    assert all(map(torch.equal, layer.parameters(), expected.parameters()))


def test_keys_and_names():
    layer = build(name="block", bias=False)
    split = [f"layernorm_qkv.{name}_weight" for name in ("layer_norm", "query", "key", "value")]
    attention = [*split, "layernorm_qkv.layer_norm_bias", "proj.weight"]
    attention += [f"{part}._extra_state" for part in ("layernorm_qkv", "core_attention", "proj")]
    mlp = ["layer_norm_weight", "layer_norm_bias", "fc1_weight", "fc2_weight", "_extra_state"]
    assert set(layer.state_dict()) == {f"self_attention.{key}" for key in attention} | {
        f"layernorm_mlp.{key}" for key in mlp
    }

    def names(layer):
        return [state.identity.name for _, state in distfp8.linear.state.named_linear_states(layer)]

    parts = [
        "self_attention.layernorm_linear_qkv",
        "self_attention.proj",
        "layernorm_mlp.fc1",
        "layernorm_mlp.fc2",
    ]
    unnamed = build()
    assert names(layer) == names(copy.deepcopy(layer)) == [f"block.{part}" for part in parts]
    assert names(unnamed) == [f"{unnamed.name}.{part}" for part in parts] and unnamed.name.startswith(
        "Layer_"
    )
    debug.infer_and_assign_layer_names(unnamed)
    assert names(unnamed)[::3] == ["model.self_attention.layernorm_qkv", "model.layernorm_mlp.fc2"]


@pytest.mark.parametrize("name", ["delayed", "blockwise"])
def test_split_parameters_are_one_gemm(name):
    split, joined = shaken(build(**LLAMA)), build(fuse_qkv_params=True, qkv_weight_interleaved=False, **LLAMA)
    state, prefix = split.state_dict(), "self_attention.layernorm_qkv."
    state[prefix + "weight"] = torch.cat(
        [state.pop(f"{prefix}{part}_weight") for part in ("query", "key", "value")]
    )
    joined.load_state_dict(state)
    for flag in (True, False):
        x, found = uneven(9, 2, 32), []
        for layer in (split, joined):
            run = distfp8.autocast(recipe=MAIN[name][0])(functools.partial(layer, is_first_microbatch=flag))
            found.append(torch.cat([result.flatten() for result in results(run, x, layer.parameters())]))
        assert torch.equal(*found)


def _slice(whole, parameter, group):
    if not parameter.tensor_model_parallel:
        return whole
    dim, local = parameter.partition_dim, parameter.shape[parameter.partition_dim]
    sizes = getattr(
        parameter, "partition_sizes", [local // parameter.partition_stride] * parameter.partition_stride
    )
    sections = whole.split([2 * size for size in sizes], dim)
    return torch.cat([section.chunk(2, dim)[group.rank()] for section in sections], dim)


def _pair(group, sp, **options):
    """The layer on one rank and on two, from one seed."""
    layers = []
    for parallel in ({}, {"set_parallel_mode": True, "tp_group": group, "sequence_parallel": sp}):
        torch.manual_seed(3)
        layers.append(build(**options, **parallel))
    return layers


def _two_ranks(layout, name, sp):
    group, recipe = grid(2)[0], MAIN[name][0] if name else None
    whole, sharded = _pair(group, sp, hidden=256, ffn=256, **LAYOUTS[layout])
    for ours, theirs in zip(sharded.parameters(), whole.parameters(), strict=True):
        assert torch.equal(ours, _slice(theirs, ours, group))
    angles = RotaryPositionEmbedding(16)(32)

    def part(tensor):
        return tensor.chunk(2)[group.rank()] if sp else tensor

    x, dy = uneven(32, 2, 256).requires_grad_(), uneven(32, 2, 256)
    local, outputs = part(x).detach().requires_grad_(), []
    for layer, given, gradient in ((whole, x, dy), (sharded, local, part(dy))):
        with distfp8.autocast(enabled=bool(name), recipe=recipe):
            outputs.append(layer(given, rotary_pos_emb=angles))
        outputs[-1].backward(gradient)
    distfp8.reduce_sequence_parallel_grads(sharded)
    pairs = list(zip(sharded.parameters(), whole.parameters(), strict=True))
    ours = [outputs[1], local.grad, *(a.grad for a, _ in pairs)]
    theirs = [part(outputs[0]), part(x.grad), *(_slice(b.grad, a, group) for a, b in pairs)]
    return ours, theirs


def _in_high_precision(layout, sp):
    close(*_two_ranks(layout, None, sp))


@pytest.mark.parametrize(
    ("layout", "sp"), [*((layout, True) for layout in LAYOUTS), ("default", False), ("post-norm", False)]
)
def test_two_ranks_in_high_precision(ranks, layout, sp):
    ranks(2).run(_in_high_precision, layout, sp)


def _in_fp8(name):
    ours, theirs = _two_ranks("llama", name, True)
    exact = _two_ranks("llama", None, True)[1]
    return max(float((a - b).norm() / (b - c).norm()) for a, b, c in zip(ours, theirs, exact, strict=True))


@pytest.mark.parametrize("name", [name for name in MAIN if name != "blockwise"])
def test_two_ranks_in_fp8(ranks, name):
    # Another order of summation moves a few values across a rounding boundary. Another scale would move all.
    assert max(ranks(2).run(_in_fp8, name)) < 0.2


def _mlp_in_blocks(tokens):
    group, found = grid(2)[0], []
    for parallel in ({}, {"set_parallel_mode": True, "tp_group": group, "sequence_parallel": True}):
        torch.manual_seed(3)
        module = distfp8.LayerNormMLP(128, 256, activation="swiglu", **parallel)
        x, dy = (t.chunk(2)[group.rank()] if parallel else t for t in uneven(2, tokens, 128))
        found.append(
            results(distfp8.autocast(recipe=MAIN["blockwise"][0])(module), x, [module.fc1_weight], dy)
        )
    whole = [*(t.chunk(2)[group.rank()] for t in found[0][:2]), _slice(found[0][2], module.fc1_weight, group)]
    close(found[1], whole)


@pytest.mark.parametrize("tokens", [256, 150], ids=["whole blocks", "cut blocks"])
def test_two_ranks_under_block_scaling(ranks, tokens):
    ranks(2).run(_mlp_in_blocks, tokens)


def _gathered_norm_output():
    group, x = grid(2)[0], uneven(4, 8)
    options = {"return_layernorm_output": True, "return_layernorm_output_gathered": True}
    module = distfp8.LayerNormLinear(
        8, 8, parallel_mode="column", tp_group=group, sequence_parallel=True, **options
    )
    ours = results(lambda x: module(x)[1], x.chunk(2)[group.rank()], [])
    theirs = results(lambda x: nn.functional.layer_norm(x, [8]), x, [])
    close(ours, [theirs[0], 2 * theirs[1].chunk(2)[group.rank()]])


def test_a_gathered_norm_output(ranks):
    ranks(2).run(_gathered_norm_output)


def _resharding(layout, folder):
    group = grid(2)[0]
    sharded, whole = _pair(group, True, **LAYOUTS[layout])[1], shaken(build(**LAYOUTS[layout]))
    distfp8.save_checkpoint(folder, whole)
    distfp8.load_checkpoint(folder, sharded)
    x = uneven(8, 2, 32)
    oracle.assert_close(sharded(x.chunk(2)[group.rank()]), whole(x).chunk(2)[group.rank()])


@pytest.mark.parametrize("layout", ["llama", "fused", "fused in sections"])
def test_checkpoints_reshard(ranks, layout, tmp_path):
    ranks(2).run(_resharding, layout, tmp_path / "saved")


def _from_other_rank(tensor):
    both = [torch.empty_like(tensor) for _ in range(2)]
    dist.all_gather(both, tensor.detach().contiguous())
    return both[1 - dist.get_rank()]


def _dropout(sp, backend):
    torch._dynamo.reset()
    layer = _pair(grid(2)[0], sp, hidden_dropout=0.5, attention_dropout=0.5)[1]
    core = layer.self_attention.core_attention

    def masks(x, heads):
        return layer._added(0 * x, x), core(heads, heads, heads, attn_mask_type="no_mask")

    run = masks if backend is None else torch.compile(masks, backend=backend, fullgraph=True)
    x, heads = torch.ones(16, 2, 32, requires_grad=True), torch.ones(16, 1, 2, 8, requires_grad=True)
    hidden, context = run(x, heads)
    (hidden.sum() + context.sum()).backward()
    assert torch.equal(hidden, _from_other_rank(hidden)) != sp and not torch.equal(
        context, _from_other_rank(context)
    )
    assert (
        0.9 < hidden.mean() < 1.1
        and torch.equal(x.grad, hidden)
        and not torch.equal(hidden, run(x, heads)[0])
    )
    # Equal scores have no gradient, so this holds only if backward saw forward's mask.
    oracle.assert_close(heads.grad.sum(), context.sum())
    assert torch.equal(torch.get_rng_state(), _from_other_rank(torch.get_rng_state()))
    found = []
    for function in (layer, functools.partial(checkpoint, layer, use_reentrant=False)):
        torch.manual_seed(5)
        found.append(results(function, uneven(8, 2, 32), layer.parameters()))
    assert all(map(torch.equal, *found))


@pytest.mark.parametrize(("sp", "backend"), [(False, None), (True, None), (True, "aot_eager")])
def test_dropout_differs_exactly_where_ranks_hold_different_parts(ranks, sp, backend):
    ranks(2).run(_dropout, sp, backend)


def _fsdp(name):
    found, mesh = [], init_device_mesh("cpu", (2,))
    for fp8 in (False, True):
        torch.manual_seed(0)
        layer = shaken(build(64, 64, fuse_qkv_params=True, fp8_all_gather=fp8, **LLAMA))
        fully_shard(layer, mesh=mesh, reshard_after_forward=True)
        optimizer = torch.optim.SGD(layer.parameters(), lr=1e-3)
        for flag in (True, False, True):
            with Trace() as trace:
                with distfp8.autocast(recipe=MAIN[name][0]):
                    y = layer(uneven(8, 2, 64) + dist.get_rank(), is_first_microbatch=flag)
                y.square().mean().backward()
            flag or optimizer.step()
        found.append((y, layer.layernorm_mlp.fc1_weight.grad.to_local()))
    assert all(map(torch.equal, *found)) and {call.dtype for call in trace.gathers()} == {torch.uint8}
    module = fully_shard(distfp8.LayerNormMLP(8, 8, return_bias=True), mesh=mesh, reshard_after_forward=True)
    assert module(torch.ones(2, 8))[1].untyped_storage().nbytes() == 32
    with pytest.warns(UserWarning, match="fuse_qkv_params=True"):
        build(fp8_all_gather=True)


@pytest.mark.parametrize("name", ["delayed", "mxfp8"])
def test_fsdp_gathers_in_fp8(ranks, name):
    ranks(2).run(_fsdp, name)


def _compiled(backend, layout, sp):
    torch._dynamo.reset()
    eager, layer = (_pair(grid(2)[0] if sp else None, sp, **LAYOUTS[layout])[1] for _ in range(2))
    counter, angles = CompileCounterWithBackend(backend), RotaryPositionEmbedding(8)(16)
    run = torch.compile(layer, backend=counter, fullgraph=True)
    for name in ("delayed", "delayed", "mxfp8", None):
        x, block = uneven(8, 2, 32), distfp8.autocast(bool(name), recipe=MAIN[name][0] if name else None)
        ours, theirs = (
            results(block(functools.partial(each, rotary_pos_emb=angles)), x, each.parameters())
            for each in (run, eager)
        )
        close(ours, theirs)
    assert counter.frame_count == 1


@pytest.mark.parametrize(
    ("backend", "layout"), [("eager", "post-norm"), ("aot_eager", "default"), ("inductor", "fused")]
)
def test_compiled(backend, layout):
    _compiled(backend, layout, False)


def test_compiled_on_two_ranks(ranks):
    ranks(2).run(_compiled, "aot_eager", "llama", True)


@pytest.mark.parametrize(
    ("run", "message"),
    [
        (lambda: build(layer_type="decoder"), "cross-attention"),
        (lambda: build(num_gqa_groups=3), "multiple of num_gqa_groups"),
        (lambda: build(num_gqa_groups=1, set_parallel_mode=True, tp_size=2), "1 key heads"),
        (lambda: build(sequence_parallel=True, tp_size=2), "needs set_parallel_mode"),
        (
            lambda: build()(torch.ones(9, 2, 32), rotary_pos_emb=torch.ones(9, 1, 1, 8, device="meta")),
            "is on meta",
        ),
        (lambda: build()(torch.ones(9, 2, 32), rotary_pos_emb=(torch.ones(9, 1, 1, 8),) * 3), "or a pair"),
        (lambda: build(fuse_wgrad_accumulation=True), "fuse_qkv_params=True"),
        (lambda: build(self_attn_mask_type="padding")(torch.ones(9, 2, 32)), "needs an attention_mask"),
        (lambda: build()(torch.ones(9, 2, 32), PADDING[:, 0, 0], "padding"), "4 dimensions"),
        (lambda: build()(torch.ones(9, 2, 32), rotary_pos_emb=torch.ones(8, 1, 1, 8)), "at least 9"),
    ],
)
def test_bad_arguments(run, message):
    with pytest.raises(ValueError, match=message):
        run()
