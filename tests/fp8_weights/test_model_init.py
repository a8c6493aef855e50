"""`quantized_model_init` on one rank."""

import copy
import io
import pickle
from pathlib import Path

import pytest
import torch
from torch import nn

import block_oracle
import distfp8
import oracle
import recipes
from distfp8 import ops
from distfp8.recipe import (
    CustomRecipe,
    DelayedScaling,
    Float8BlockScaling,
    Float8CurrentScaling,
    Float8RowwiseScaling,
    MixedScaling,
    MXFP8BlockScaling,
)
from fp8_weight_helpers import CURRENT, all_bytes, assert_same, device_bytes, fp8_weights, pair, run
from layers import step, uneven
from probes import saved_tensors

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:.*MXFP8 is emulated")
ROWWISE, BLOCKWISE = Float8RowwiseScaling(), Float8BlockScaling()
NOT_DELAYED = {
    name: recipes.EVERY[name]
    for name in ("current", "delayed-300.0-current", *recipes.BLOCKED, *recipes.VARIANTS)
    if name != "delayed, power of two"
}


def _layer(recipe=CURRENT, sizes=(48, 40), **options):
    return pair(lambda: distfp8.Linear(*sizes), recipe, **options)[0]


@pytest.mark.parametrize("name", NOT_DELAYED)
def test_a_loaded_layer_matches_the_oracle(name):
    recipe, expected = NOT_DELAYED[name]
    layer, weight, x, dy = _layer(recipe, (160, 136)), uneven(136, 160) / 8, uneven(20, 160), uneven(20, 136)
    layer.load_state_dict({"weight": weight, "bias": torch.ones(136)})
    for actual, wanted in zip(
        step(layer, x, dy, recipe), expected().step(x, weight, layer.bias, dy), strict=True
    ):
        oracle.assert_close(actual, wanted)
    assert torch.equal(layer.weight.take_master(), weight)


@pytest.mark.parametrize("warm_start", [False, True])
def test_under_delayed_scaling_the_weight_takes_its_scale_from_itself(warm_start):
    recipe = DelayedScaling(warm_start=warm_start)
    layer, expected = _layer(recipe), oracle.Linear(oracle.Delayed, warm_start=warm_start)
    expected.weight = oracle.Current(oracle.E4M3)
    weight = layer.weight.get_high_precision_init_val()
    for size in (1, 3, 0.5):
        x, dy = uneven(20, 48) * size, uneven(20, 40) * size
        for actual, wanted in zip(
            step(layer, x, dy, recipe), expected.step(x, weight, layer.bias, dy), strict=True
        ):
            oracle.assert_close(actual, wanted)


SPLITS = [7, 0, 17]
LAYERS = {
    "LayerNormLinear": (lambda: distfp8.LayerNormLinear(32, 48), 1, ()),
    "LayerNormMLP": (lambda: distfp8.LayerNormMLP(32, 48, activation="swiglu", checkpoint=True), 2, ()),
    "MultiheadAttention": (
        lambda: distfp8.MultiheadAttention(
            32, 2, attention_dropout=0, fuse_qkv_params=True, qkv_weight_interleaved=False
        ),
        2,
        (),
    ),
    "TransformerLayer": (
        lambda: distfp8.TransformerLayer(
            32, 48, 2, hidden_dropout=0, attention_dropout=0, fuse_qkv_params=True
        ),
        4,
        (),
    ),
    "GroupedLinear": (lambda: distfp8.GroupedLinear(3, 32, 40), 3, (SPLITS,)),
    "stacked experts": (lambda: distfp8.GroupedLinear(3, 32, 128, single_grouped_weight=True), 1, (SPLITS,)),
    "ops": (
        lambda: ops.Sequential(ops.LayerNorm(32), ops.Linear(32, 64), ops.GELU(), ops.Linear(64, 32)),
        2,
        (),
    ),
}


@pytest.mark.parametrize(
    "recipe", [CURRENT, ROWWISE, BLOCKWISE, MXFP8BlockScaling()], ids=lambda r: type(r).__name__
)
@pytest.mark.parametrize("name", LAYERS)
def test_every_layer_equals_an_ordinary_one(name, recipe):
    build, count, args = LAYERS[name]
    layer, ordinary = pair(build, recipe)
    assert len(fp8_weights(layer)) == count
    x = uneven(12, 2, 32)
    assert_same(run(layer, x, recipe, *args), run(ordinary, x, recipe, *args))


@pytest.mark.parametrize(("recipe", "rows", "stacked"), [(CURRENT, 24, False), (BLOCKWISE, 128, True)])
def test_the_kernels_take_experts_that_backward_transposes(device, recipe, rows, stacked):
    options = {"single_grouped_weight": stacked, "bias": False, "device": device}
    layer, ordinary = pair(lambda: distfp8.GroupedLinear(2, 16, rows, **options), recipe)
    x = uneven(8, 16).to(device)
    assert_same(run(layer, x, recipe, [3, 5]), run(ordinary, x, recipe, [3, 5]))


@pytest.mark.parametrize(
    ("recipe", "copies"), [(CURRENT, 1), (BLOCKWISE, 1), (ROWWISE, 2), (MXFP8BlockScaling(), 2)]
)
def test_bytes_on_the_device(recipe, copies):
    layer = _layer(recipe, (256, 256))
    assert copies <= device_bytes(layer.weight) / 256**2 <= copies * 1.05
    with torch.no_grad():
        assert device_bytes(_layer(recipe, (256, 256)).weight) / 256**2 <= 1.05
    with saved_tensors() as saved, distfp8.autocast(recipe=recipe):
        layer(torch.randn(32, 256, requires_grad=True))
    assert max(tensor.numel() for tensor in saved) == 32 * 256


def test_it_is_a_parameter_of_the_old_dtype_with_main_grad():
    def build():
        return distfp8.Linear(32, 16, params_dtype=torch.bfloat16, fuse_wgrad_accumulation=True)

    results = []
    for layer in pair(build, CURRENT):
        assert isinstance(layer.weight, nn.Parameter) and layer.weight.dtype == torch.bfloat16
        assert layer.weight.tensor_model_parallel is False
        layer.weight.main_grad = torch.ones(16, 32)
        for is_first in (True, False):
            with distfp8.autocast(recipe=CURRENT):
                layer(torch.ones(8, 32).cumsum(1).bfloat16(), is_first_microbatch=is_first).sum().backward()
        assert layer.weight.grad is None
        results.append([layer.weight.main_grad])
    assert_same(*results)


def test_blocks_nest_and_have_the_older_name():
    with distfp8.fp8.fp8_model_init():
        with distfp8.quantized_model_init(enabled=False):
            assert not fp8_weights(distfp8.Linear(8, 8))
        layer = distfp8.ColumnParallelLinear(8, 8)
    assert fp8_weights(layer) and not fp8_weights(distfp8.Linear(8, 8))
    with distfp8.autocast():
        layer(torch.randn(4, 8))


def test_who_keeps_the_high_precision_values():
    layer, ordinary = pair(lambda: distfp8.Linear(48, 40), CURRENT)
    weight = layer.weight
    assert torch.equal(weight.get_high_precision_init_val(), ordinary.weight)
    assert torch.equal(weight.take_master(), ordinary.weight)
    assert weight.get_high_precision_init_val() is None
    rounded = block_oracle.round_trip(ordinary.weight, (None, None), oracle.E4M3)
    oracle.assert_close(weight.take_master(), rounded, 1e-7)

    writes, values = weight.writes, uneven(40, 48)
    weight.data.copy_(values)
    assert weight.writes > writes and torch.equal(weight.get_high_precision_init_val(), values)
    weight.clear_high_precision_init_val()
    assert weight.get_high_precision_init_val() is None

    layer.requires_grad_(False).load_state_dict(ordinary.state_dict())
    assert weight.get_high_precision_init_val() is None
    assert _layer(preserve_high_precision_init_val=False).weight.get_high_precision_init_val() is None
    with torch.no_grad():
        for_inference, preserved = _layer(), _layer(preserve_high_precision_init_val=True)
    assert for_inference.weight.get_high_precision_init_val() is None
    assert torch.equal(preserved.weight.get_high_precision_init_val(), ordinary.weight)
    with pytest.warns(UserWarning, match="starts from its rounded values"):
        for_inference.weight.take_master()


def test_initializers_work_and_rounded_arithmetic_is_refused():
    layer, ordinary = pair(lambda: distfp8.Linear(48, 40), CURRENT)
    for each in (layer, ordinary):
        torch.manual_seed(2)
        nn.init.trunc_normal_(each.weight, std=0.1)
        each.weight.data.mul_(0.37)
    x = uneven(8, 48)
    assert_same(run(layer, x, CURRENT), run(ordinary, x, CURRENT))
    assert torch.equal(layer.weight.take_master(), ordinary.weight)

    before = all_bytes(layer)
    with pytest.raises(RuntimeError, match="rounded away"):
        layer.weight.data.add_(1e-4)
    with pytest.raises(RuntimeError, match="rounded away"):
        layer.weight.data = torch.zeros(40, 48)
    with pytest.raises(RuntimeError, match="a part of a weight"):
        layer.weight.data[:8].view(-1)[3:].zero_()
    assert_same(all_bytes(layer), before)
    nn.init.zeros_(layer.weight)
    assert not layer.weight.dequantize().any()


@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.SGD])
def test_another_optimizer_is_refused_before_it_changes_anything(kind):
    layer = _layer()
    optimizer = kind([layer.bias, layer.weight], lr=0.1)
    run(layer, uneven(8, 48), CURRENT)
    with pytest.raises(RuntimeError, match=f"{kind.__name__} cannot train .* distfp8.optim.AdamW"):
        optimizer.step()
    assert not layer.bias.any() and not optimizer.state
    layer.weight.requires_grad_(False).grad = None
    optimizer.step()
    assert layer.bias.any()


def test_a_write_between_the_passes_is_an_error():
    layer = _layer()
    with distfp8.autocast(recipe=CURRENT):
        y = layer(torch.randn(8, 48, requires_grad=True))
    layer.weight.data.copy_(uneven(40, 48))
    with pytest.raises(RuntimeError, match="changed in place between"):
        y.sum().backward()


@pytest.mark.parametrize("other", [DelayedScaling(), ROWWISE, Float8CurrentScaling(use_power_2_scales=True)])
def test_another_recipe_is_an_error(other):
    layer = _layer()
    with pytest.raises(RuntimeError, match="cast for Float8CurrentScaling"), distfp8.autocast(recipe=other):
        layer(torch.randn(8, 48))
    with pytest.raises(RuntimeError, match="cast for Float8CurrentScaling"):
        distfp8.convert(layer, other)


def test_outside_autocast_it_is_decoded():
    layer, x, dy = _layer(ROWWISE), uneven(8, 48), uneven(8, 40)
    values = layer.weight.get_high_precision_init_val()
    weight = block_oracle.round_trip(values, (1, None), oracle.E4M3, power_of_two=True)
    with pytest.warns(UserWarning, match="decoded in every pass"):
        found = step(layer, x, dy, None)
    for actual, wanted in zip(found, (x.double() @ weight.T, dy.double() @ weight, dy.T @ x), strict=True):
        oracle.assert_close(actual, wanted)


class _Own(distfp8.Quantizer):
    def quantize(self, tensor, **options):
        return tensor


@pytest.mark.parametrize(
    ("recipe", "options", "message"),
    [
        (CURRENT, {"parameters_split": ("a", "b")}, "fuse_qkv_params=True"),
        (CURRENT, {"fp8_all_gather": True}, "fp8_all_gather needs a high-precision weight"),
        (CURRENT, {"params_dtype": torch.float64}, "float64"),
        (CustomRecipe(lambda role: _Own()), {}, "code of its own"),
    ],
)
def test_what_cannot_be_built(recipe, options, message):
    with pytest.raises(ValueError, match=message), distfp8.quantized_model_init(recipe=recipe):
        distfp8.Linear(16, 16, **options)


def test_bad_arguments():
    for arguments in ({"enabled": CURRENT}, {"recipe": "current"}, {"preserve_high_precision_init_val": 1}):
        with pytest.raises(TypeError, match=next(iter(arguments))):
            distfp8.quantized_model_init(**arguments)


def _through_torch_save(layer):
    file = io.BytesIO()
    torch.save(layer.state_dict(), file)
    other = _layer(ROWWISE)
    nn.init.ones_(other.weight)
    other.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    return other


def _assigned_on_meta(layer):
    with torch.device("meta"):
        other = _layer(ROWWISE)
    other.load_state_dict(layer.state_dict(), assign=True)
    return other


@pytest.mark.parametrize("has_trained", [False, True])
@pytest.mark.parametrize(
    "duplicate",
    [copy.deepcopy, lambda layer: pickle.loads(pickle.dumps(layer)), _through_torch_save, _assigned_on_meta],
)
def test_a_copy_has_the_same_bytes_and_is_its_own(duplicate, has_trained):
    layer, x = _layer(ROWWISE), uneven(8, 48)
    if has_trained:
        layer.weight.take_master()
    other, before = duplicate(layer), all_bytes(layer)
    assert (
        isinstance(other.weight, nn.Parameter)
        and other.weight.tp_layout is other._linear_state.identity.layout
    )
    assert_same(all_bytes(other), before)
    assert_same(run(other, x, ROWWISE), run(layer, x, ROWWISE))
    assert torch.equal(other.weight.take_master(), layer.weight.take_master())
    nn.init.zeros_(other.weight)
    assert_same(all_bytes(layer), before)


def test_a_state_dict_of_format_1_loads():
    layer = _layer(ROWWISE, (16, 8))
    layer.load_state_dict(torch.load(Path(__file__).parent / "state_dict_format_1.pt", weights_only=True))
    values = torch.linspace(-1, 3, 128).view(8, 16)
    expected = block_oracle.round_trip(values, (1, None), oracle.E4M3, power_of_two=True)
    assert torch.equal(layer.weight.dequantize().double(), expected)
    assert torch.equal(layer.weight.take_master(), values)


def test_moves():
    layer, ordinary = pair(lambda: distfp8.Linear(48, 40), CURRENT)
    weight, x = layer.weight, uneven(8, 48).bfloat16()
    weight.mark, weight.grad = 1, torch.ones(40, 48)
    layer.to("cpu").bfloat16()
    assert layer.weight is weight and weight.mark == 1 and weight.dtype == weight.grad.dtype == torch.bfloat16
    assert_same(run(layer, x, CURRENT), run(ordinary.bfloat16(), x, CURRENT))
    with pytest.raises(TypeError, match=r"cannot become torch\.float64"):
        layer.double()

    layer.to("meta").to_empty(device="cpu")
    for each in (layer, ordinary):
        torch.manual_seed(3)
        each.reset_parameters()
    assert fp8_weights(layer) and torch.equal(layer.weight.get_high_precision_init_val(), ordinary.weight)
    assert_same(run(layer, x, CURRENT), run(ordinary, x, CURRENT))


def test_inference_mode():
    layer, ordinary = pair(lambda: distfp8.Linear(48, 40), CURRENT)
    x = uneven(8, 48)
    with torch.inference_mode(), distfp8.autocast(recipe=CURRENT):
        built_here = _layer()
        built_here.load_state_dict(layer.state_dict())
        assert_same(
            [layer(x), built_here(x), layer.weight[3] + 0], [ordinary(x), ordinary(x), ordinary.weight[3]]
        )


def test_safetensors_and_torch_export_name_the_cause(tmp_path):
    from safetensors.torch import save_file

    layer = distfp8.convert(_layer(), CURRENT)
    with pytest.raises(RuntimeError, match="exists only in FP8"):
        save_file(layer.state_dict(), tmp_path / "file")
    with pytest.raises(RuntimeError, match="exists only in FP8"), torch.no_grad():
        torch.export.export(layer, (uneven(8, 48),))


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_recompute(use_reentrant):
    recipe = MixedScaling("delayed", "current", "delayed")
    layer, ordinary = pair(lambda: distfp8.LayerNormMLP(32, 48), recipe)
    plain = layer.forward
    layer.forward = lambda x: distfp8.checkpoint(plain, x, use_reentrant=use_reentrant)
    for x in uneven(2, 8, 32):
        assert_same(run(layer, x, recipe), run(ordinary, x, recipe))


def test_compiled():
    recipe = MXFP8BlockScaling()
    layer, ordinary = pair(lambda: distfp8.LayerNormMLP(32, 64), recipe)
    compiled, x = torch.compile(layer, fullgraph=True, backend="aot_eager"), uneven(8, 32)
    assert_same(run(compiled, x, recipe), run(ordinary, x, recipe))
    for each in (layer, ordinary):
        nn.init.eye_(each.fc1_weight)
    assert_same(run(compiled, x, recipe), run(ordinary, x, recipe))


def test_the_debugger_works_on_the_decoded_weight_and_says_so(tmp_path):
    config = tmp_path / "debug.yaml"
    config.write_text(
        "section:\n  enabled: true\n  layers:\n    layer_name_regex_pattern: fc\n  transformer_engine:\n"
        "    DisableFP8GEMM:\n      enabled: true\n      gemms: [dgrad]\n"
        "    LogTensorStats:\n      enabled: true\n      tensors: [weight]\n      stats: [max]\n"
    )
    layer, ordinary = pair(lambda: distfp8.Linear(48, 40, name="fc"), CURRENT)
    x, dy = uneven(8, 48), uneven(8, 40)
    expected = step(ordinary, x, dy, CURRENT)
    weight = block_oracle.round_trip(ordinary.weight, (None, None), oracle.E4M3)
    distfp8.debug.initialize(config, log_dir=tmp_path)
    try:
        with pytest.warns(UserWarning, match="debugger gets the decoded values"):
            y, dx, dw = step(layer, x, dy, CURRENT)
        distfp8.debug.step()
    finally:
        distfp8.debug.end_debug()
    assert_same([y, dw], expected[::2])
    oracle.assert_close(dx, dy.double() @ weight)
    (record,) = distfp8.debug.read_log(tmp_path)
    assert record["value"] == pytest.approx(weight.max().item())
