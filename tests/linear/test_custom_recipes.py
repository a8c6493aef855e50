"""Recipes and quantizers that users write."""

import copy
import functools
import pickle
import runpy
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

import distfp8
import oracle
from distfp8 import Quantizer, debug, ops
from distfp8.recipe import (
    CustomRecipe,
    DelayedScaling,
    DelayedScalingRequest,
    Float8BlockScaling,
    Float8CurrentScaling,
    MXFP8BlockScaling,
    QuantizerRole,
    Recipe,
)
from layers import MODES, Sharding, step, tolerance, uneven
from oracle import E4M3, E5M2
from probes import Trace
from ranks import grid
from recipes import BlockLinear


class Halving(Quantizer):
    """Not a cast that any recipe has, and exact."""

    def quantize(self, tensor):
        return super().quantize(tensor / 2)


class ToIntegers(Quantizer):
    def quantize(self, tensor):
        return tensor.round()


class Delegating(Quantizer):
    def quantize(self, tensor):
        return Quantizer(block_shape=(1, 16))(tensor)


class Edited:
    def __init__(self, layer, edit):
        self.step = lambda x, weight, bias, dy: layer.step(edit(x), edit(weight), bias, edit(dy))


def blocks(block, **options):
    return BlockLinear([(block, block)] * 3, **options)


def current(role):
    return distfp8.Float8CurrentScalingQuantizer(E5M2 if role.tensor_type == "grad_output" else E4M3)


def only_the_weight(role):
    return Quantizer() if role.tensor_type == "weight" else None


# name: (the factory, the oracle's layer)
FACTORIES = {
    "current": (current, lambda: oracle.Linear(oracle.Current)),
    "delayed": (lambda _: DelayedScalingRequest(margin=1), lambda: oracle.Linear(oracle.Delayed, margin=1)),
    "1x16": (lambda _: Quantizer(block_shape=(1, 16)), lambda: blocks((1, 16))),
    "16x16": (
        lambda _: Quantizer(block_shape=(16, 16), force_pow_2_scales=True),
        lambda: blocks((16, 16), power_of_two=True),
    ),
    "halved": (lambda _: Halving(), lambda: Edited(blocks((None, None)), lambda t: t / 2)),
    "halved rows": (
        lambda _: Halving(block_shape=(1, None)),
        lambda: Edited(blocks((1, None)), lambda t: t / 2),
    ),
    "integers": (lambda _: ToIntegers(), lambda: Edited(blocks(None), torch.round)),
    "delegating": (lambda _: Delegating(), lambda: blocks((1, 16))),
    "only the weight": (only_the_weight, lambda: BlockLinear([(None, (None, None))] * 2 + [(None, None)])),
}


@pytest.mark.parametrize("name", FACTORIES)
def test_against_the_oracle(device, name):
    factory, make_oracle = FACTORIES[name]
    layer, expected = Sharding(None, False, None).layer(uneven(48, 32).to(device)), make_oracle()
    for _ in range(2):
        x, dy = uneven(20, 32).to(device), uneven(20, 48).to(device)
        for ours, theirs in zip(
            step(layer, x, dy, CustomRecipe(factory)), expected.step(x, layer.weight, None, dy), strict=True
        ):
            oracle.assert_close(ours, theirs, tolerance(device))


def _on_ranks(name):
    factory, make_oracle = FACTORIES[name]
    for mode, sp in MODES:
        sharding, weight, expected = Sharding(mode, sp, grid(2)[0]), uneven(64, 32), make_oracle()
        layer = sharding.layer(weight)
        for _ in range(2):
            x, dy = uneven(64, 32), uneven(64, 64)
            with Trace() as trace:
                sharding.check(layer, x, dy, CustomRecipe(factory), expected.step(x, weight, None, dy))
        if (mode, sp) == ("column", True):
            in_fp8 = trace.gathers()[0].dtype == torch.uint8
    return in_fp8


@pytest.mark.parametrize("name", FACTORIES)
def test_sharding_does_not_change_the_numbers(ranks, name):
    assert ranks(2).run(_on_ranks, name) == [name not in ("integers", "delegating", "only the weight")] * 2


def _scales_of_each_rank():
    """Bytes under different scales must never be gathered as one matrix."""
    scale, amax = torch.tensor([4.0 + 3 * dist.get_rank()]), torch.zeros(1)
    recipe = CustomRecipe(
        lambda role: distfp8.Float8Quantizer(scale, amax, E4M3) if role.tensor_type == "input" else None
    )
    sharding, x = Sharding("column", True, grid(2)[0]), uneven(8, 16)
    with distfp8.autocast(recipe=recipe):
        y = sharding.layer(torch.eye(16))(sharding.input(x))
    rounded = torch.cat(
        [oracle.round_trip(part, value, E4M3) for part, value in zip(x.chunk(2), (4, 7), strict=True)]
    )
    oracle.assert_close(y, sharding.output(rounded))
    assert amax == sharding.input(x).abs().max()

    recipe = CustomRecipe(lambda _: Quantizer((E4M3, E5M2)[dist.get_rank()]))
    with pytest.raises(RuntimeError, match=r"differ in recipe.*e5m2"), distfp8.autocast(recipe=recipe):
        sharding.layer(torch.eye(16))(sharding.input(x))


def test_ranks_whose_quantizers_differ(ranks):
    ranks(2).run(_scales_of_each_rank)


def _under_fsdp():
    for name in ("current", "1x16", "delayed"):
        plain, recipe = nn.Sequential(nn.Linear(32, 64)), CustomRecipe(FACTORIES[name][0])
        models = [
            distfp8.convert(copy.deepcopy(plain), recipe, fp8_all_gather=gathers) for gathers in (False, True)
        ]
        for model in models:
            fully_shard(model, reshard_after_forward=True)
        for x in torch.randn(2, 16, 32):
            results = [model(x) for model in models]
            assert torch.equal(*results)
            for model, y in zip(models, results, strict=True):
                y.sum().backward()
                distfp8.update_scales(model, dist.group.WORLD)


def test_fsdp2_gathers_with_a_users_quantizer(ranks):
    ranks(2).run(_under_fsdp)


def test_the_factory_is_asked_once_for_each_tensor_of_each_layer():
    roles, layer = [], distfp8.LayerNormMLP(16, 32, name="mlp")
    for _ in range(2):
        with distfp8.autocast(recipe=CustomRecipe(roles.append)):
            layer(torch.randn(4, 16)).sum().backward()
    tensors = ("input", "weight", "grad_output")
    assert roles == [
        QuantizerRole("linear", tensor, name) for name in ("mlp.fc1", "mlp.fc2") for tensor in tensors
    ]


@pytest.mark.parametrize("name", ["current", "halved rows", "integers"])
@pytest.mark.parametrize("how", ["recompute", "compile"])
def test_with_other_features(name, how):
    model = ops.Sequential(ops.RMSNorm(32), ops.Quantize(True, True), ops.Linear(32, 32))
    x, results, recipe = torch.randn(16, 32, requires_grad=True), [], CustomRecipe(FACTORIES[name][0])

    def run(x):
        with distfp8.autocast(recipe=recipe):
            return model(x)

    compiled = torch.compile(run, backend="aot_eager", fullgraph=True)
    for function in (run, compiled if how == "compile" else functools.partial(distfp8.checkpoint, run)):
        y = function(x)
        results.append((y, *torch.autograd.grad(y, [x, *model.parameters()], 3 * x)))
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_a_converted_model_pickles_with_its_recipe():
    model, x = distfp8.convert(nn.Linear(16, 16), CustomRecipe(current)), torch.randn(4, 16)
    assert torch.equal(model(x), pickle.loads(pickle.dumps(model))(x))


@debug.register_feature
class NotesQuantizers:
    kinds: list

    def modify_tensor(self, config, layer_name, tensor, default_quantizer):
        self.kinds.append(default_quantizer)
        if type(default_quantizer) is Halving:
            return default_quantizer(tensor)
        return default_quantizer.update_quantized(tensor, default_quantizer.make_empty(tensor.shape))


def _debugged(log_dir, layer, x, dy, recipe, **features):
    enabled = {name: {"enabled": True, **settings} for name, settings in features.items()}
    section = {"enabled": True, "layers": {"layer_types": ["all"]}, "transformer_engine": enabled}
    debug.initialize({"s": section}, log_dir=log_dir)
    try:
        results = step(layer, x, dy, recipe)
        debug.step()
    finally:
        debug.end_debug()
    return results


@pytest.mark.parametrize(
    ("recipe", "kind"),
    [
        (DelayedScaling(), distfp8.Float8Quantizer),
        (Float8CurrentScaling(), distfp8.Float8CurrentScalingQuantizer),
        (Float8BlockScaling(), distfp8.Float8BlockQuantizer),
        (MXFP8BlockScaling(), distfp8.MXFP8Quantizer),
        (CustomRecipe(lambda _: Halving()), Halving),
    ],
)
def test_a_feature_gets_the_recipes_kind_of_quantizer(tmp_path, recipe, kind):
    layer, (x, dy), NotesQuantizers.kinds = distfp8.Linear(32, 32), uneven(2, 32, 32), []
    step(layer, x, dy, recipe)
    twin = copy.deepcopy(layer)
    found = _debugged(
        tmp_path, layer, x, dy, recipe, NotesQuantizers={"tensors": ["activation", "weight", "gradient"]}
    )
    assert {type(quantizer) for quantizer in NotesQuantizers.kinds} == {kind}
    if kind is distfp8.Float8Quantizer:
        assert NotesQuantizers.kinds[0].scale == layer.fp8_meta["scaling_fwd"].scale[0] != 1
    torch.testing.assert_close(found, step(twin, x, dy, recipe), rtol=0, atol=0)


@pytest.mark.parametrize("name", ["1x16", "halved"])
def test_statistics_describe_the_users_bytes(tmp_path, name):
    factory, make_oracle = FACTORIES[name]
    layer, (x, dy) = Sharding(None, False, None).layer(torch.eye(32)), uneven(2, 32, 32)
    stats = {"stats": ["mse", "fp8_block_scaling_mse"], "tensors": ["activation"]}
    _debugged(tmp_path, layer, x, dy, CustomRecipe(factory), LogFp8TensorStats=stats)
    values = {record["stat"]: record["value"] for record in debug.read_log(tmp_path)}
    for stat, layer in (
        ("mse", make_oracle()),
        ("fp8_block_scaling_mse", blocks((1, 128), power_of_two=True)),
    ):
        rounded = layer.step(x, torch.eye(32), None, dy)[0] * (2 if (name, stat) == ("halved", "mse") else 1)
        assert values[stat] == pytest.approx((rounded - x).square().mean().item(), rel=1e-4)


class Unfinished(Recipe):
    pass


@dataclass
class Mutable(Recipe):
    quantizer = staticmethod(current)


class Transposing(Quantizer):
    def quantize(self, tensor):
        return tensor.t()


@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        (Unfinished(), r"Unfinished .* must define quantizer\(role\)"),
        (Mutable(), "must be hashable"),
        (CustomRecipe(lambda _: "e4m3"), "the input needs a Quantizer.*not 'e4m3'"),
        (
            CustomRecipe(lambda _: Transposing()),
            r"Transposing.quantize must return a tensor of shape \(4, 16\)",
        ),
        (CustomRecipe(lambda role: DelayedScaling(len(role.tensor_type))), "need equal settings"),
    ],
)
def test_mistakes_are_named(recipe, message):
    with pytest.raises((TypeError, ValueError), match=message), distfp8.autocast(recipe=recipe):
        distfp8.Linear(16, 16)(torch.randn(4, 16))


def test_a_method_that_would_never_run_is_refused():
    with pytest.raises(TypeError, match="override quantize"):
        type("Theirs", (Quantizer,), {"quantize_impl": None})
    with pytest.raises(TypeError, match="must subclass Recipe itself"):
        type("Mixed", (DelayedScaling,), {"quantizer": current})
    with pytest.raises(ValueError, match="divide 128"):
        Quantizer(block_shape=(1, 48))


def test_the_example_trains(capsys):
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "clipped_recipe.py"), run_name="__main__")
    first, _, last = (float(line.split()[-1]) for line in capsys.readouterr().out.splitlines())
    assert last < first / 10
