"""Each op by itself, against plain PyTorch and the oracle."""

import copy
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import block_oracle
import distfp8
import oracle
from distfp8 import debug, ops
from distfp8.ops.basic import l2normalization
from distfp8.recipe import DelayedScaling, Float8CurrentScaling, MXFP8BlockScaling
from layers import scales, tolerance, uneven
from op_checks import Scale, differentiate, randomized, same, under
from oracle import E4M3, E5M2
from recipes import MAIN

EXACT = {
    "identity": (ops.Identity, lambda x: x),
    "reshape": (lambda: ops.Reshape([-1, 3]), lambda x: x.reshape(-1, 3)),
    "scale": (lambda: ops.ConstantScale(-0.3), lambda x: x * -0.3),
    "quantize": (lambda: ops.Quantize(True, True), lambda x: x),
    "no dropout": (lambda: ops.Dropout(0.5).eval(), lambda x: x),
    "extra output": (ops.MakeExtraOutput, lambda x: (x, x)),
    "extra output in place": (lambda: ops.MakeExtraOutput(in_place=True), lambda x: (x, x)),
}
FUNCTIONS = {
    ("GELU", "GEGLU"): lambda x: F.gelu(x, approximate="tanh"),
    ("QGELU", "QGEGLU"): lambda x: x * torch.sigmoid(1.702 * x),
    ("ReLU", "ReGLU"): F.relu,
    ("SReLU", "SReGLU"): lambda x: F.relu(x) ** 2,
    ("SiLU", "SwiGLU"): F.silu,
    (None, "GLU"): torch.sigmoid,
}


def close(ours, theirs, limit=1e-5):
    for a, b in zip(ours, theirs, strict=True):
        oracle.assert_close(a, b, limit)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("shape", [(4, 2, 6), (6,), (0, 6)], ids=str)
@pytest.mark.parametrize("name", EXACT)
def test_pass_through_ops_are_exact(name, shape, dtype):
    (make, plain), x = EXACT[name], torch.randn(shape, dtype=dtype)
    same(differentiate(make(), [x]), differentiate(plain, [x]))


@pytest.mark.parametrize("name", [name for pair in FUNCTIONS for name in pair if name])
def test_activations(name):
    ((pair, function),) = [item for item in FUNCTIONS.items() if name in item[0]]
    x = torch.randn(3, 5, 12)
    plain = function if name == pair[0] else lambda x: function(x[..., :6]) * x[..., 6:]
    close(differentiate(getattr(ops, name)(), [x]), differentiate(plain, [x.double()]))


def test_swiglu_options():
    x = torch.randn(5, 64)
    is_gate = torch.arange(64) // 4 % 2 == 0
    expected = differentiate(lambda x: F.silu(x[:, is_gate]) * x[:, ~is_gate], [x])
    close(differentiate(ops.SwiGLU(glu_interleave_size=4), [x]), expected)
    y, dx = differentiate(ops.SwiGLU(cache_quantized_input=True), [x])
    rounded = block_oracle.round_trip(x, (1, 32), E4M3, e8m0=True).float()
    assert torch.equal(y, ops.SwiGLU()(x))
    oracle.assert_close(dx, differentiate(ops.SwiGLU(), [rounded])[1])


@pytest.mark.parametrize("shape", [(8,), (3, 8)], ids=str)
@pytest.mark.parametrize("zero_centered", [False, True])
@pytest.mark.parametrize("kind", ["LayerNorm", "RMSNorm"])
def test_norms(kind, zero_centered, shape):
    op, x = randomized(getattr(ops, kind)(shape, eps=0.1, zero_centered_gamma=zero_centered)), uneven(5, 3, 8)

    def plain(x):
        gain = op.weight + zero_centered
        return (
            F.rms_norm(x, shape, gain, 0.1) if op.bias is None else F.layer_norm(x, shape, gain, op.bias, 0.1)
        )

    close(differentiate(op, [x], op.parameters()), differentiate(plain, [x], op.parameters()))


def test_bias_keeps_the_type_of_its_input_and_sums_in_its_own():
    op, x = ops.Bias(6), torch.randn(500, 6)
    assert not op.bias.any()
    randomized(op)
    same(differentiate(op, [x], [op.bias]), differentiate(lambda x: x + op.bias, [x], [op.bias]))
    y, dx, db = differentiate(op, [x.bfloat16()], [op.bias])
    assert y.dtype == torch.bfloat16
    oracle.assert_close(db, dx.double().sum(0))


def test_l2_normalization():
    x = uneven(4, 3, 8)
    x[0, 0] = 0
    expected = differentiate(lambda x: x * (x.square().sum(-1, keepdim=True) + 1e-2).rsqrt(), [x.double()])
    close(differentiate(ops.L2Normalization(eps=1e-2), [x]), expected)
    large = torch.full((1, 4), 1000.0, dtype=torch.float16)
    assert torch.equal(ops.L2Normalization()(large), torch.full_like(large, 0.5))
    with pytest.warns(UserWarning, match="no effect"):
        ops.L2Normalization(seq_length=8, micro_batch_size=2)


def test_l2_normalization_marks_what_it_saves_through_its_own_module():
    op, x = ops.L2Normalization(), torch.randn(2, 3, 8, requires_grad=True)
    with mock.patch.object(l2normalization, "mark_activation_offload") as mark:
        op(x)
        with mock.patch.object(l2normalization, "is_cpu_offload_enabled", return_value=True):
            op(x.detach())
            with torch.no_grad():
                op(x)
            assert not mark.called
            op(x)
    ((marked, r),) = [call.args for call in mark.call_args_list]
    assert marked is x and r.shape == (2, 3, 1)


@pytest.mark.parametrize("p", [0.0, 0.25, 1.0])
def test_dropout(p):
    x = torch.randn(100, 100, requires_grad=True)
    y = ops.Dropout(p)(x)
    y.backward(x.detach())
    kept = y != 0
    assert abs(kept.float().mean() - (1 - p)) < 0.02
    oracle.assert_close(y[kept] * (1 - p), x[kept])
    oracle.assert_close(x.grad, y)


@pytest.mark.parametrize("in_place", [False, True])
def test_add_extra_input(in_place):
    x, extra, dy = (
        torch.randn(3, 4, requires_grad=True),
        torch.randn(3, 4, requires_grad=True),
        torch.randn(3, 4),
    )
    before = extra.detach().clone()
    y = ops.AddExtraInput(in_place=in_place)(x, extra)
    y.backward(dy)
    same([y, x.grad, extra.grad, extra], [x + before, dy, dy, y if in_place else before])
    assert (y.data_ptr() == extra.data_ptr()) == in_place


def test_an_add_in_place_does_not_spoil_a_saved_tensor_unnoticed():
    x = torch.randn(3, 4, requires_grad=True)
    y = ops.AddExtraInput(in_place=True)(x.sin(), x)
    with pytest.raises(RuntimeError, match="inplace"):
        y.sum().backward()


@pytest.mark.parametrize("in_place", [False, True])
def test_make_extra_output(in_place):
    op, x = ops.MakeExtraOutput(in_place=in_place), torch.randn(3, 4, requires_grad=True)
    dy, d_extra = torch.randn(3, 4), torch.randn(3, 4)
    total = dy + d_extra
    same(torch.autograd.grad(op(x), x, [dy, d_extra]), [total])
    assert torch.equal(d_extra, total) == in_place
    for used in (0, 1):
        same(torch.autograd.grad(op(x)[used], x, dy), [dy])
    same(torch.autograd.grad(op(x), x, [dy, dy]), [2 * dy])
    same(torch.autograd.grad(sum(y.sum() for y in op(x)), x), [torch.full_like(x, 2)])


@pytest.mark.parametrize("name", MAIN)
def test_linear_follows_the_oracle(name):
    recipe, make_oracle = MAIN[name]
    op, expected = randomized(ops.Linear(32, 48)), make_oracle()
    for _ in range(2):
        x, dy = uneven(4, 8, 32).requires_grad_(), uneven(4, 8, 48)
        op.zero_grad()
        with distfp8.autocast(recipe=recipe):
            y = op(x)
        y.backward(dy)
        close([y, x.grad, op.weight.grad], expected.step(x, op.weight, op.bias, dy))
        oracle.assert_close(op.bias.grad, dy.sum((0, 1)))


def test_linear_starts_like_torch_and_has_the_known_keys():
    op = ops.Linear(8, 4, name="fc")
    torch.manual_seed(0)
    assert torch.equal(op.weight, torch.nn.Linear(8, 4).weight) and not op.bias.any() and op.name == "fc"
    keys = ["0.weight", "0._extra_state", "1.bias", "1._extra_state"]
    assert list(op.state_dict()) == [f"basic_ops.{key}" for key in keys]
    op.load_state_dict({"basic_ops.0.weight": torch.ones(4, 8), "basic_ops.1.bias": torch.ones(4)})
    assert op(torch.ones(8)).tolist() == [9] * 4
    tied = ops.Linear(8, 4, bias=False)
    tied.weight = op.weight
    assert tied.bias is None and tied(torch.ones(8)).tolist() == [8] * 4
    with pytest.raises(ValueError, match="bias"):
        tied.bias = op.bias


def test_linear_accumulates_into_main_grad(device):
    op, x = ops.BasicLinear(16, 16, accumulate_into_main_grad=True, device=device), uneven(16, 16).to(device)
    op.weight.main_grad = torch.ones_like(op.weight)
    with distfp8.autocast(recipe=Float8CurrentScaling()):
        op(x).backward(x)
    expected = oracle.Linear(oracle.Current).step(x, op.weight, None, x)[2]
    assert op.weight.grad is None
    oracle.assert_close(op.weight.main_grad, expected + 1, tolerance(device))


@pytest.mark.parametrize("directions", [(True, False), (False, True), (True, True)], ids=str)
@pytest.mark.parametrize("name", ["delayed", "current", "mxfp8"])
def test_quantize_follows_the_oracle(name, directions, device):
    recipe = {"delayed": DelayedScaling, "current": Float8CurrentScaling, "mxfp8": MXFP8BlockScaling}[name]()
    scalers = [(oracle.Delayed if name == "delayed" else oracle.Current)(dtype) for dtype in (E4M3, E5M2)]
    op = ops.Quantize(*directions)
    for size in (1, 3):
        x, dy = (uneven(2, 3, 64) * size).to(device).requires_grad_(), uneven(2, 3, 64).to(device)
        with distfp8.autocast(recipe=recipe):
            y = op(x)
        y.backward(dy)
        assert isinstance(y, distfp8.Float8Tensor) == directions[0]
        for found, given, scaler, casts in zip((y, x.grad), (x, dy), scalers, directions, strict=True):
            if casts and name == "mxfp8":
                given = block_oracle.round_trip(given.flatten(0, 1), (1, 32), E4M3, e8m0=True).view(x.shape)
            elif casts:
                given = scaler(given)
                scaler.update()
            oracle.assert_close(found, given, 1e-6)


@pytest.mark.parametrize("reentrant", [False, True])
def test_evaluation_and_recomputation_leave_no_trace_in_quantize(reentrant):
    ours, theirs, around = ops.Quantize(True, True), ops.Quantize(True, True), under(DelayedScaling())
    for size in (1, 5, 2):
        x = uneven(4, 8) * size
        with torch.no_grad(), around():
            ours(x * 100)
        found = differentiate(
            lambda x: checkpoint(lambda x: ours(x).sin(), x, use_reentrant=reentrant), [x], (), around
        )
        expected = differentiate(lambda x: theirs(x).sin(), [x], (), around)
        same([*found, scales(ours)], [*expected, scales(theirs)])


def test_the_scales_of_quantize_are_saved_and_copied(tmp_path):
    op, x, around = ops.Quantize(True, True), uneven(4, 8), under(DelayedScaling())
    differentiate(op, [x], (), around)
    copies = [copy.deepcopy(op), ops.Quantize(True, True), ops.Quantize(True, True)]
    copies[1].load_state_dict(op.state_dict())
    distfp8.save_checkpoint(tmp_path / "saved", op)
    distfp8.load_checkpoint(tmp_path / "saved", copies[2])
    expected = differentiate(op, [x], (), around)
    for other in copies:
        same(differentiate(other, [x], (), around), expected)


def test_the_debugger_sees_linear_ops_by_name_and_not_quantize(tmp_path):
    (tmp_path / "config.yaml").write_text(
        "all:\n  enabled: true\n  layers: {layer_name_regex_pattern: .*}\n  transformer_engine:\n"
        "    LogTensorStats: {enabled: true, tensors: [activation], stats: [max]}\n"
    )
    model = ops.Sequential(ops.Quantize(), ops.RMSNorm(8), ops.Linear(8, 8, name="fc"))
    debug.initialize(config_file=tmp_path / "config.yaml", log_dir=tmp_path)
    try:
        differentiate(model, [uneven(4, 8)], (), under(DelayedScaling()))
        debug.step()
    finally:
        debug.end_debug()
    assert [record["layer"] for record in debug.read_log(tmp_path)] == ["fc"]


def test_a_custom_op():
    op, x = Scale(), torch.randn(3, 4)
    same(differentiate(op, [x], [op.factor]), differentiate(lambda x: x * op.factor, [x], [op.factor]))
    op.op_backward = lambda ctx, dy: (dy, [])
    with pytest.raises(ValueError, match="0 parameter gradients for 1"):
        op(x).sum().backward()
    with pytest.raises(TypeError, match="override its forward"):
        type("Mine", (ops.Bias,), {"op_forward": Scale.op_forward})
    with pytest.raises(TypeError, match="never called"):
        type("Mine", (ops.BasicOperation,), {"fuser_forward": Scale.op_forward})


@pytest.mark.parametrize("make", [Scale, ops.L2Normalization, ops.GELU], ids=lambda kind: kind.__name__)
def test_second_derivatives_are_refused(make):
    x = torch.randn(3, 4, requires_grad=True)
    with pytest.raises(RuntimeError, match="second derivatives"):
        torch.autograd.grad(make()(x).sum(), x, create_graph=True)


X = torch.ones(2, 3)
REFUSED = {
    "takes 0 extra inputs": lambda: ops.Identity()(X, X),
    "takes 1 extra inputs": lambda: ops.AddExtraInput()(X),
    "cannot add shape": lambda: ops.AddExtraInput()(X, X[0]),
    "Bias of 1 features": lambda: ops.Sequential(ops.BasicLinear(3, 4), ops.Bias(1))(X),
    "halves the last dimension": lambda: ops.SwiGLU()(X),
    "pairs of blocks": lambda: ops.SwiGLU(glu_interleave_size=2)(X),
    "floating-point": lambda: ops.GELU()(X.long()),
    "probability": lambda: ops.Dropout(1.5),
    "one may be -1": lambda: ops.Reshape([-1, -1]),
    "must be a number": lambda: ops.ConstantScale(X),
    "sm_margin": lambda: ops.RMSNorm(3, sm_margin=2),
    "init_process_group": ops.AllGather,
    "reduce_in_backward": lambda: ops.AllReduce(reduce_in_backward=True),
    "tensor_parallel_mode must": lambda: ops.Linear(3, 3, tensor_parallel_mode="rows"),
    "sequence_parallel needs": lambda: ops.Linear(3, 3, sequence_parallel=True),
}


@pytest.mark.parametrize("message", REFUSED)
def test_bad_input_is_refused(message):
    with pytest.raises((ValueError, TypeError), match=message):
        REFUSED[message]()
