"""`MultiheadAttention`, and what `TransformerLayer` gains from it."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

import attention_oracle
import distfp8
import oracle
from attention_oracle import Batch, cumulative
from distfp8 import MultiheadAttention, RotaryPositionEmbedding, TransformerLayer, debug
from distfp8.recipe import Float8CurrentScaling
from ranks import grid

PACKED = Batch((1, 0, 13, 8), (4, 0, 16, 8), behind=4)
ROWS = Batch((16, 16), (16, 16))


def shaken(module):
    with torch.no_grad():
        for parameter in module.parameters():
            parameter.add_(torch.randn_like(parameter) * 0.2)
    return module


def turned(heads, interleaved):
    """The first 4 of 8 channels, as complex numbers."""
    pairs = heads[..., :4].unflatten(-1, (2, 2))
    angles = torch.arange(len(heads))[:, None, None] * torch.tensor([1, 0.01], dtype=torch.float64)
    numbers = torch.complex(*pairs.unbind(-1 if interleaved else -2)) * torch.exp(1j * angles)
    pairs = torch.stack((numbers.real, numbers.imag), -1)
    return torch.cat(((pairs if interleaved else pairs.mT).flatten(-2), heads[..., 4:]), -1)


def plain(x, p, batch, norm, norm_first, interleaved):
    def normalized(heads, name):
        if norm == "L2Normalization":
            return heads / (heads.square().sum(-1, keepdim=True) + 1e-6).sqrt()
        if norm == "LayerNorm":
            return F.layer_norm(heads, [8], p[f"{name}.weight"], p[f"{name}.bias"], 1e-6)
        return heads if norm is None else F.rms_norm(heads, [8], p[f"{name}.weight"], 1e-6)

    def prepared(heads, name):
        if norm_first:
            return turned(normalized(heads, name), interleaved)
        return normalized(turned(heads, interleaved), name)

    context = x.new_zeros(len(x), 32)
    for tokens in batch.real():
        query, key, value = (
            F.linear(x[tokens], p[f"qkv.{name}_weight"], p[f"qkv.{name}_bias"]).unflatten(1, (heads, 8))
            for name, heads in (("query", 4), ("key", 2), ("value", 2))
        )
        heads = prepared(query, "q_norm"), prepared(key, "k_norm"), value
        context[tokens] = attention_oracle.one_sequence(*heads, "causal", None).flatten(1)
    return F.linear(context, p["proj.weight"], p["proj.bias"])


def run(module, x, qkv_format, batch, **options):
    """On tokens that lie one sequence after another."""
    if qkv_format == "thd":
        return module(
            x, cu_seqlens_q=cumulative(batch.lengths), cu_seqlens_q_padded=cumulative(batch.slots), **options
        )
    dim = qkv_format.index("b")
    return module(x.unflatten(0, (2, -1)).transpose(0, dim), **options).transpose(0, dim).flatten(0, 1)


@pytest.mark.parametrize(
    ("qkv_format", "norm", "norm_first", "interleaved"),
    [
        ("sbhd", None, False, True),
        ("sbhd", "RMSNorm", True, False),
        ("bshd", "LayerNorm", False, False),
        ("bshd", "L2Normalization", True, True),
        ("thd", None, False, False),
        ("thd", "RMSNorm", True, True),
        ("thd", "LayerNorm", False, True),
    ],
)
def test_against_plain_pytorch(device, qkv_format, norm, norm_first, interleaved):
    options = {"qk_norm_type": norm, "qk_norm_before_rope": norm_first, "rotary_pos_interleaved": interleaved}
    module = shaken(MultiheadAttention(32, 4, None, 0.0, num_gqa_groups=2, qkv_format=qkv_format, **options))
    batch, (x, dy) = PACKED if qkv_format == "thd" else ROWS, torch.randn(2, 32, 32)
    p = {name: value.detach().double().requires_grad_() for name, value in module.named_parameters()}
    y = plain(wide := x.double().requires_grad_(), p, batch, norm, norm_first, interleaved)
    expected = y, *torch.autograd.grad(y, [wide, *p.values()], dy.double())
    with torch.device(device):
        angles = RotaryPositionEmbedding(8, 0.5, interleaved=interleaved)(max(batch.lengths))
        y = run(
            module.to(device), x := x.to(device).requires_grad_(), qkv_format, batch, rotary_pos_emb=angles
        )
    found = y, *torch.autograd.grad(y, [x, *module.parameters()], dy.to(device))
    torch.testing.assert_close([each.double().cpu() for each in found], expected, rtol=1e-4, atol=1e-4)


def test_what_it_returns_and_stores():
    options = {"input_layernorm": True, "return_layernorm_output": True, "fuse_qkv_params": True, "name": "a"}
    module, x = shaken(MultiheadAttention(32, 4, return_bias=True, **options)).eval(), torch.randn(4, 2, 32)
    whole = MultiheadAttention(32, 4, **options).eval()
    whole.load_state_dict(module.state_dict())
    (y, bias, normalized), qkv = module(x), module.layernorm_qkv
    oracle.assert_close(y + bias, whole(x)[0])
    oracle.assert_close(normalized, F.layer_norm(x, [32], qkv.layer_norm_weight, qkv.layer_norm_bias))
    assert (module.name, module.proj.name) == ("a", "a.proj")
    assert {key.split(".")[0] for key in module.state_dict()} == {"layernorm_qkv", "core_attention", "proj"}


@pytest.mark.parametrize(("trained", "divisor"), [(None, 2), (8, 2), (2, 4)])
def test_interpolated_positions(trained, divisor):
    angles = RotaryPositionEmbedding(
        2, seq_len_interpolation_factor=2, pretrained_max_position_embeddings=trained
    )(8)
    assert angles[:, 0, 0, 0].tolist() == [position / divisor for position in range(8)]


def test_a_table_that_is_too_short():
    with pytest.raises(ValueError, match="fewer positions than a sequence"):
        run(
            MultiheadAttention(32, 4, qkv_format="thd"),
            torch.ones(32, 32),
            "thd",
            PACKED,
            rotary_pos_emb=torch.ones(12, 1, 1, 8),
        )


def layer(qkv_format, **options):
    torch.manual_seed(1)
    shape = {"num_gqa_groups": 2, "hidden_dropout": 0, "attention_dropout": 0, "qk_norm_type": "RMSNorm"}
    return TransformerLayer(32, 48, 4, attn_input_format=qkv_format, name="layer", **shape, **options)


def _layer_in_parallel():
    tp, cp = grid(2)
    for qkv_format, sp, how in (
        ("sbhd", True, "a2a"),
        ("bshd", False, "all_gather"),
        ("thd", True, "all_gather"),
        ("thd", False, "a2a"),
    ):
        batch, angles = PACKED if qkv_format == "thd" else ROWS, RotaryPositionEmbedding(8)(16)
        whole, part = (
            layer(qkv_format),
            layer(qkv_format, tp_group=tp, set_parallel_mode=True, sequence_parallel=sp),
        )
        part.set_context_parallel_group(cp, dist.get_process_group_ranks(cp), None, how)
        (x, dy), own = torch.randn(2, 32, 32), batch.tokens_of(cp.rank(), 2)
        if sp:
            own = own.view(1 if qkv_format == "thd" else 2, 2, -1)[:, tp.rank()].flatten()
        expected = run(whole, x.requires_grad_(), qkv_format, batch, rotary_pos_emb=angles)
        found = run(part, ours := x.detach()[own].requires_grad_(), qkv_format, batch, rotary_pos_emb=angles)
        expected.backward(dy)
        found.backward(dy[own])
        distfp8.reduce_sequence_parallel_grads(part, tp)
        oracle.assert_close(found, expected[own])
        oracle.assert_close(ours.grad, x.grad[own])
        for shard, parameter in zip(part.parameters(), whole.parameters(), strict=True):
            dist.all_reduce(shard.grad, group=cp)
            wanted = (
                parameter.grad.chunk(2, shard.partition_dim)[tp.rank()]
                if shard.tensor_model_parallel
                else parameter.grad
            )
            torch.testing.assert_close(shard.grad, wanted, rtol=1e-4, atol=1e-5)


def test_a_layer_under_tensor_sequence_and_context_parallelism(ranks):
    ranks(4).run(_layer_in_parallel)


def _statistics(log_dir):
    tp, cp = grid(2)
    part, x = (
        layer("sbhd", tp_group=tp, set_parallel_mode=True, output_layernorm=True),
        torch.randn(16, 2, 32),
    )
    part.set_context_parallel_group(cp, cp_comm_type="a2a")
    stats = {"LogTensorStats": {"enabled": True, "stats": ["l1_norm"], "tensors": ["activation", "weight"]}}
    debug.initialize(
        {"s": {"enabled": True, "layers": {"layer_types": ["qkv"]}, "transformer_engine": stats}},
        log_dir=log_dir,
    )
    try:
        with distfp8.autocast(recipe=Float8CurrentScaling()):
            part(x[Batch((16,), (16,)).tokens_of(cp.rank(), 2)]).sum().backward()
        debug.step()
    finally:
        debug.end_debug()
    qkv = layer("sbhd", output_layernorm=True).self_attention.qkv
    return {"activation": x.abs().sum().item(), "weight": sum(p.abs().sum().item() for p in qkv.parameters())}


def test_statistics_count_each_token_once(ranks, tmp_path):
    expected = ranks(4).run(_statistics, tmp_path)[0]
    assert {record["tensor"]: record["value"] for record in debug.read_log(tmp_path)} == pytest.approx(
        expected, 1e-5
    )


def test_a_packed_layer_compiles_and_runs_in_fp8():
    module, x = layer("thd", qk_norm_before_rope=True), torch.randn(32, 32, requires_grad=True)
    results = []
    for function in (module, torch.compile(module, backend="aot_eager", fullgraph=True)):
        with distfp8.autocast(recipe=Float8CurrentScaling()):
            y = run(function, x, "thd", PACKED, rotary_pos_emb=RotaryPositionEmbedding(8)(16))
        results.append((y, *torch.autograd.grad(y.square().sum(), [x, *module.parameters()])))
    torch.testing.assert_close(*results)
