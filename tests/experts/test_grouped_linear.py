"""`GroupedLinear` on one rank, against one dense oracle for each expert."""

import copy
import functools
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint

import distfp8
import distfp8_kernels
import oracle
from distfp8.linear.fusion import fused
from distfp8.linear.steps import ACTIVATIONS
from distfp8.recipe import CustomRecipe, DelayedScaling
from distfp8_kernels import Groups
from experts_oracle import (
    Experts,
    HighPrecision,
    assert_each_expert_close,
    layer_with,
    stacked,
    step,
    tokens,
    weights,
)
from layers import RECIPES, scales, tolerance
from probes import kernel_calls
from recipes import MAIN, VARIANTS
from recorded_graph import RecordedGraph

COUNTS = [0, 1, 17, 300]
ORDERS = COUNTS, [140, 0, 0, 33], [3, 130, 5, 0]
WARM = RECIPES["delayed most recent, warm"]
EVERY = MAIN | VARIANTS | {"warm": WARM, "none": (None, HighPrecision)}
DELAYED, BLOCKWISE = MAIN["delayed"][0], MAIN["blockwise"][0]


@pytest.fixture(autouse=True)
def empty_buffers_hold_nan():
    torch.use_deterministic_algorithms(not torch.cuda.is_available())
    yield
    torch.use_deterministic_algorithms(False)


def data(counts, device="cpu", sizes=(40, 24)):
    return tokens(counts, sizes[0]).to(device), tokens(counts, sizes[1]).to(device)


def same(ours, theirs):
    assert all(torch.equal(a, b) for a, b in zip(ours, theirs, strict=True))


def follow_the_oracle(name, device, orders, single, sizes):
    (recipe, dense), weight, bias = EVERY[name], weights(4, *sizes[::-1]), torch.randn(4, sizes[1])
    layer, expected = layer_with(weight.to(device), bias.to(device), single), Experts(dense, 4)
    for counts in orders:
        x, dy = data(counts, device, sizes)
        found = step(layer, x, torch.tensor(counts, device=device) if single else counts, dy, recipe)
        assert_each_expert_close(found, expected.step(x, counts, weight, bias, dy), counts, tolerance(device))
        oracle.assert_close(stacked(layer, "bias"), torch.stack([part.sum(0) for part in dy.split(counts)]))
        assert not found[2][counts.index(0)].any()


@pytest.mark.parametrize("name", EVERY)
def test_every_recipe_follows_the_oracle(name):
    for single in (False, True):
        follow_the_oracle(name, "cpu", ORDERS, single, (136, 150))


@pytest.mark.parametrize("name", [*MAIN, "warm", "none"])
def test_every_back_end_follows_the_oracle(device, name):
    follow_the_oracle(name, device, ORDERS[: 1 + (name in ("delayed", "warm"))], name != "current", (40, 24))


@pytest.mark.parametrize("name", ["delayed", "blockwise", "rowwise", "none"])
def test_with_no_tokens_the_weights_stay_in_the_graph(device, name):
    layer = layer_with(weights(3, 24, 40).to(device), torch.ones(3, 24, device=device))
    x, dy = data([0, 0, 0], device)
    y, dx, dw = step(layer, x, [0, 0, 0], dy, EVERY[name][0])
    assert y.shape == (0, 24) and dx.shape == (0, 40) and not dw.any() and not stacked(layer, "bias").any()


def test_each_expert_has_transformer_engines_slots_and_keeps_them_while_idle():
    layer = layer_with(weight := weights(2, 24, 40))
    x, dy = data([4, 6])
    step(layer, x, [4, 6], dy, DELAYED)
    forward, backward = (layer.fp8_meta[name].scale.clone() for name in ("scaling_fwd", "scaling_bwd"))
    for index, rows in enumerate((slice(4), slice(4, 10))):
        found = [forward[3 * index], forward[3 * index + 1], backward[2 * index]]
        limits = zip((x[rows], weight[index], dy[rows]), (448, 448, 57344), strict=True)
        assert found == [pytest.approx(limit / float(each.abs().max())) for each, limit in limits]
    step(layer, 9 * x, [0, 10], 9 * dy, DELAYED)
    assert (layer.fp8_meta["scaling_fwd"].scale[::3] == forward[::3]).tolist() == [True, False]
    assert (layer.fp8_meta["scaling_bwd"].scale[::2] == backward[::2]).tolist() == [True, False]
    assert layer.fp8_meta["num_gemms"] == 2


def test_a_function_of_the_history_sees_one_expert_at_a_time():
    widths = []
    recipe = DelayedScaling(
        amax_compute_algo=lambda history: widths.append(history.shape[1]) or history.amax(0)
    )
    layers, (x, dy) = [layer_with(weight) for weight in [weights(2, 24, 40)] * 2], data([4, 6])
    for layer, each in zip(layers, (recipe, DELAYED), strict=True):
        step(layer, x, [4, 6], dy, each)
    assert widths == [3, 3, 2, 2] and torch.equal(*map(scales, layers))


@pytest.mark.parametrize(
    ("counts", "error", "text"),
    [
        ([5, -1, 6], ValueError, "cannot be negative, but group 1"),
        (torch.tensor([5, 1, 6]), ValueError, "sum to 12, but there are 10 rows"),
        ([5, 5], ValueError, "3 experts, but got 2 counts"),
        ([5.0, 5.0, 0.0], TypeError, "integers"),
        (None, TypeError, "m_splits"),
    ],
)
def test_bad_counts_are_named(counts, error, text):
    with pytest.raises(error, match=f"moe.*{text}"):
        distfp8.GroupedLinear(3, 8, 8, name="moe")(torch.ones(10, 8), counts)


def test_options_that_cannot_be_met_are_refused():
    with pytest.raises(ValueError, match="num_gemms"):
        distfp8.GroupedLinear(0, 8, 8)
    with pytest.raises(ValueError, match="return_bias"):
        distfp8.GroupedLinear(2, 8, 8, parallel_mode="row", tp_size=2)
    layer = distfp8.GroupedLinear(2, 8, 8, use_grouped_tensor=True)
    with pytest.raises(ValueError, match="out only as None"):
        layer(torch.ones(2, 8), [1, 1], out=torch.ones(2, 8))
    with pytest.raises(RuntimeError, match="has experts"), torch.no_grad():
        torch.export.export(layer, (torch.ones(2, 8), [1, 1]))
    with pytest.warns(UserWarning, match="experts are gathered in high precision"):
        distfp8.convert(layer, fp8_all_gather=True)


def test_keys_returned_biases_and_leading_dimensions():
    weight, bias, x = weights(2, 3, 8), torch.randn(2, 3), torch.randn(2, 3, 8)
    layer, single = layer_with(weight, bias, return_bias=True), layer_with(weight, bias, single=True)
    assert set(layer.state_dict()) == {"weight0", "weight1", "bias0", "bias1", "_extra_state"}
    single.reset_parameters()
    single.load_state_dict(layer.state_dict())
    assert set(single.state_dict()) == {"weight", "bias", "_extra_state"} and torch.equal(
        single.weight, weight
    )
    y, biases = layer(x, [3, 3])
    oracle.assert_close(y, x @ weight.mT)
    oracle.assert_close(y + torch.stack(biases)[:, None], single(x, [3, 3]))


def test_scales_survive_a_state_dict_and_a_copy():
    layer, (x, dy) = layer_with(weights(4, 24, 40)), data(COUNTS)
    step(layer, x, COUNTS, dy, DELAYED)
    loaded = distfp8.GroupedLinear(4, 40, 24, bias=False, single_grouped_weight=True)
    loaded.load_state_dict(layer.state_dict())
    copies = [loaded, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))]
    expected = step(layer, x, COUNTS[::-1], dy, DELAYED)
    for each in copies:
        same([*step(each, x, COUNTS[::-1], dy, DELAYED), scales(each)], [*expected, scales(layer)])
    with pytest.raises(ValueError, match="4 records for 3 GEMMs"):
        distfp8.GroupedLinear(3, 40, 24).set_extra_state(layer.get_extra_state())


@pytest.mark.parametrize("single", [False, True])
@pytest.mark.parametrize("delays", [False, True])
@pytest.mark.parametrize("name", ["current", "none"])
def test_microbatches_cast_the_weight_once_and_add_into_main_grad(device, single, delays, name):
    weight, (recipe, dense) = weights(4, 24, 40), EVERY[name]
    layer = layer_with(
        weight.to(device), None, single, fuse_wgrad_accumulation=True, delay_wgrad_compute=delays
    )
    for parameter in layer.parameters():
        parameter.main_grad = torch.full_like(parameter, torch.nan)
    total, casts = 0, []
    for index, counts in enumerate(([0, 1, 17, 30], [0, 20, 0, 3])):
        x, dy = data(counts, device)
        with kernel_calls() as calls, distfp8.autocast(recipe is not None, recipe=recipe):
            layer(x.requires_grad_(), counts, is_first_microbatch=index == 0).backward(dy)
        total = total + Experts(dense, 4).step(x, counts, weight, None, dy)[2]
        casts.append(calls["cast_groups"])
    for _ in range(2 * delays):
        layer.backward_dw()
    assert_each_expert_close([stacked(layer, field="main_grad")], [total], None, tolerance(device))
    assert casts == ([3, 2] if recipe else [0, 0]) and all(p.grad is None for p in layer.parameters())


@pytest.mark.parametrize("single", [False, True])
def test_a_delayed_or_split_wgrad_is_the_plain_one(single):
    weight, (x, dy) = weights(4, 24, 40), data(COUNTS)
    expected = step(layer_with(weight), x, COUNTS, dy, BLOCKWISE)
    delayed, split = (
        layer_with(weight, None, single, delay_wgrad_compute=True),
        layer_with(weight, None, single),
    )
    with distfp8.autocast(recipe=BLOCKWISE):
        delayed(x, COUNTS).backward(dy)
        y = split(x.requires_grad_(), COUNTS)
    assert all(p.grad is None for p in delayed.parameters())
    delayed.backward_dw()
    with kernel_calls() as calls:
        (dx,) = torch.autograd.grad(y, x, dy, retain_graph=True)
        y.backward(dy, inputs=list(split.parameters()))
    same([dx, stacked(split), stacked(delayed)], [expected[1], expected[2], expected[2]])
    assert calls == {"cast_groups": 1, "gemm": 2}


def with_main_grads(layer):
    for parameter in layer.parameters():
        if parameter.requires_grad:
            parameter.main_grad = torch.zeros_like(parameter)
    return layer


def test_a_pass_for_the_input_alone_adds_to_no_main_grad():
    layer, (x, dy) = (
        with_main_grads(layer_with(weights(2, 24, 40), fuse_wgrad_accumulation=True)),
        data([4, 6]),
    )
    torch.autograd.grad(layer(x.requires_grad_(), [4, 6]), x, dy)
    assert not stacked(layer, field="main_grad").any()


def test_a_frozen_expert_needs_no_main_grad(device):
    layer = layer_with(weights(3, 24, 40).to(device), fuse_wgrad_accumulation=True)
    layer.weight0.requires_grad_(False)
    layer.weight1.grad_added_to_main_grad = layer.weight2.grad_added_to_main_grad = False
    x, dy = data([2, 4, 6], device)
    with_main_grads(layer)(x, [2, 4, 6]).backward(dy)
    for weight, rows in ((layer.weight1, slice(2, 6)), (layer.weight2, slice(6, 12))):
        oracle.assert_close(weight.main_grad, dy[rows].T @ x[rows], tolerance(device))
        # Megatron's DDP waits for the hook of a gradient.
        assert weight.grad_added_to_main_grad and weight.grad is not None


def test_a_graph_takes_counts_from_the_host_only_if_they_are_equal(monkeypatch):
    layer, x = layer_with(weights(2, 24, 40)), tokens([5, 5], 40)
    with pytest.raises(RuntimeError, match="unequal counts on the host"), RecordedGraph().capture():
        layer(x, [4, 6])
    expected = layer(x, [5, 5])
    monkeypatch.setattr("distfp8.linear.state.is_capturing", lambda: True)
    assert layer._linear_state.groups([5, 5], 10, x.device).counts is None
    assert torch.equal(layer(x, [5, 5]), expected)


class Halving(distfp8.Quantizer):
    def quantize(self, tensor):
        return super().quantize(tensor / 2)


def test_a_users_quantizer_gets_one_expert_at_a_time():
    weight, (x, dy) = weights(4, 24, 40), data(COUNTS)
    found = step(layer_with(weight), x, COUNTS, dy, CustomRecipe(lambda role: Halving()))
    expected = Experts(RECIPES["current e4m3"][1], 4).step(x / 2, COUNTS, weight / 2, None, dy / 2)
    assert_each_expert_close(found, expected, COUNTS)


class Plain(distfp8.Quantizer):
    def quantize(self, tensor):
        return tensor


@pytest.mark.parametrize("quantizer", [Halving, Plain])
def test_a_users_quantizer_leaves_out_the_rows_of_nobody(quantizer):
    layer, (x, dy) = layer_with(weights(2, 24, 40)), data([4, 8])
    recipe = CustomRecipe(lambda role: quantizer())
    y, dx, dw = step(layer, x, Groups.unchecked(torch.tensor([4, 6]), 12), dy, recipe)
    same([y[:10], dx[:10], dw], step(layer, x[:10], [4, 6], dy[:10], recipe))
    assert not y[10:].any() and not dx[10:].any()


@pytest.mark.parametrize(
    "quantizer",
    [
        distfp8.Float8BlockQuantizer(oracle.E4M3, block_scaling_dim=1, columnwise=False),
        distfp8.MXFP8Quantizer(oracle.E5M2, columnwise=False),
        distfp8.Quantizer(block_shape=(1, 4), rowwise=False),
        distfp8.Quantizer(),
    ],
)
def test_tokens_in_fp8_are_decoded_to_their_values(device, quantizer):
    in_fp8 = quantizer(tokens([5], 136).to(device))
    assert torch.equal(distfp8_kernels.dequantize(in_fp8._matrix(), in_fp8.dtype), in_fp8.dequantize())


def test_tokens_in_fp8_are_not_cast_again():
    layer, (x, _) = layer_with(weights(4, 24, 40)), data(COUNTS)
    in_fp8 = distfp8.Float8BlockQuantizer(oracle.E4M3, block_scaling_dim=1, columnwise=False)(x)
    with torch.no_grad(), distfp8.autocast(recipe=BLOCKWISE):
        with kernel_calls() as calls:
            y = layer(in_fp8, COUNTS)
        assert torch.equal(y, layer(x, COUNTS)) and calls["cast_groups"] == 1


class ExpertMLP(torch.nn.Module):
    def __init__(self, is_fused, single=True):
        super().__init__()
        torch.manual_seed(1)
        self.fc1 = layer_with(weights(4, 32, 40), torch.randn(4, 32), single)
        self.fc2, self.is_fused = layer_with(weights(4, 40, 16), None, single), is_fused

    def forward(self, x, counts, probs):
        if self.is_fused:
            first, second = (layer._grouped_step(counts, True, None) for layer in (self.fc1, self.fc2))
            return fused(x, None, first, ACTIVATIONS["swiglu"], second, probs=probs)
        gate, up = self.fc1(x, counts).chunk(2, -1)
        return self.fc2(F.silu(gate) * up * probs[:, None], counts)


def train(model, run, recipe, as_counts=list):
    results = []
    torch.manual_seed(2)
    for counts in ORDERS:
        x, probs = tokens(counts, 40).requires_grad_(), torch.rand(sum(counts), requires_grad=True)
        model.zero_grad()
        with distfp8.autocast(recipe is not None, recipe=recipe):
            y = run(x, as_counts(counts), probs)
        y.backward(tokens(counts, 40))
        results += [y.detach(), x.grad, probs.grad, *(p.grad for p in model.parameters())]
    return results


@pytest.mark.parametrize("name", ["none", "delayed", "blockwise", "rowwise, plain wgrad"])
def test_the_fused_mlp_is_its_layers_one_after_another(name):
    ours, apart = (train(model, model, EVERY[name][0]) for model in (ExpertMLP(True), ExpertMLP(False)))
    for a, b in zip(ours, apart, strict=True):
        # Another order of the products moves a few values across an FP8 rounding boundary.
        oracle.assert_close(a, b, 1e-5 if name == "none" else 2e-3)


@pytest.mark.parametrize("frozen", [False, True])
def test_the_fused_mlp_takes_unread_counts_and_a_router_in_float64(device, frozen):
    """If the rest is `frozen`, only the router needs a gradient."""
    model, counts, results = ExpertMLP(True).to(device).requires_grad_(not frozen), [0, 3, 0, 18], []
    (x, dy), probs = data([24], device, (40, 40)), torch.rand(24, device=device)
    unread = Groups.unchecked(torch.tensor(counts, device=device), 24)
    for rows, given, dtype in ((21, counts, torch.float32), (24, unread, torch.float64)):
        router = probs[:rows].to(dtype).requires_grad_()
        model.zero_grad()
        with distfp8.autocast(recipe=BLOCKWISE):
            y = model(x[:rows], given, router)
        y.backward(dy[:rows])
        gradients = [p.grad for p in model.parameters() if not frozen]
        results.append([y[:21], router.grad[:21].float(), *gradients])
    same(*results)
    assert not y[21:].any() and not router.grad[21:].any()


def test_an_expert_that_gets_tokens_only_in_the_recomputation_has_a_scale():
    layer, (x, dy), orders = layer_with(weights(2, 24, 40)), data([10]), iter([[0, 10], [4, 6]])
    with distfp8.autocast(recipe=DELAYED):
        y = checkpoint(lambda x: layer(x, next(orders)), x.requires_grad_(), use_reentrant=True)
    y.backward(dy)
    assert torch.equal(
        stacked(layer), step(layer_with(stacked(layer, field="data")), x, [4, 6], dy, DELAYED)[2]
    )


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("name", ["delayed", "warm", "blockwise"])
def test_recompute_changes_no_bit(name, reentrant):
    plain, recomputed, recipe = ExpertMLP(True), ExpertMLP(True), EVERY[name][0]
    run = functools.partial(checkpoint, recomputed, use_reentrant=reentrant)
    same(train(recomputed, run, recipe), train(plain, plain, recipe))


@pytest.mark.parametrize(
    ("is_fused", "as_counts"), [(True, torch.tensor), (False, torch.tensor), (False, list)]
)
def test_compiled_experts_give_the_same_bits_and_new_counts_compile_nothing(is_fused, as_counts):
    torch._dynamo.reset()
    eager, model = (ExpertMLP(is_fused, single=is_fused) for _ in range(2))
    counter = CompileCounterWithBackend("inductor" if is_fused else "aot_eager")
    run = torch.compile(model, backend=counter, fullgraph=True, dynamic=True)
    same(train(model, run, DELAYED, as_counts), train(eager, eager, DELAYED))
    assert counter.frame_count == 1


@pytest.mark.parametrize(
    ("recipe", "padded"), [(DELAYED, [0, 16, 32, 304]), (MAIN["mxfp8"][0], [0, 32, 32, 320])]
)
def test_padding_changes_nothing(recipe, padded):
    weight, (x, dy) = weights(4, 24, 40), data(COUNTS)
    layer, given = layer_with(weight), x.clone().requires_grad_()
    with distfp8.autocast(recipe=recipe):
        wide, counts = distfp8.Fp8Padding(4)(given, COUNTS)
        y = distfp8.Fp8Unpadding(4)(layer(wide, counts), COUNTS)
    y.backward(dy)
    assert counts == padded and len(wide) == sum(padded)
    assert_each_expert_close(
        [y, given.grad, stacked(layer)], step(layer_with(weight), x, COUNTS, dy, recipe), COUNTS
    )
    with pytest.raises(ValueError, match="make 318 rows, but the input has 3"):
        distfp8.Fp8Padding(4)(x[:3], COUNTS)
