"""`Sequential`: the container, its fusions, and compiled ops."""

import copy
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import distfp8
import oracle
from distfp8 import ops
from distfp8.linear import chain
from distfp8.recipe import DelayedScaling, Float8CurrentScaling
from layers import uneven
from op_checks import Scale, differentiate, mlp, randomized, same, under
from recipes import MAIN

WHOLE_MLP = "LayerNorm + BasicLinear + Bias + SwiGLU + BasicLinear + Bias"
PARTS = {
    "N": lambda: ops.LayerNorm(32),
    "R": lambda: ops.RMSNorm(32),
    "W": lambda: ops.BasicLinear(32, 32),
    "L": lambda: ops.Linear(32, 32),
    "B": lambda: ops.Bias(32),
    "G": ops.GELU,
    "C": lambda: ops.SiLU(cache_quantized_input=True),
    "A": ops.AddExtraInput,
    "I": lambda: ops.AddExtraInput(in_place=True),
    "X": lambda: ops.MakeExtraOutput(in_place=True),
    "Q": lambda: ops.Quantize(True, True),
    "T": nn.Tanh,
}
# The number of basic ops in each fusion.
RUNS = {
    "NW": [2],
    "WB": [2],
    "GW": [2],
    "WA": [2],
    "RLCLA": [7],
    "LGLGL": [5, 3],
    "NGW": [3],
    "WBGA": [3],
    "NG": [],
    "WW": [],
    "NTWI": [],
    "XQNLXGLAA": [3, 4],
}


def built(letters):
    return randomized(ops.Sequential(*(PARTS[letter]() for letter in letters)))


def unfused(model):
    twin = copy.deepcopy(model)
    for module in twin.modules():
        module.register_forward_hook(lambda *_: None)
    assert not twin.fusions()
    return twin


def names(model):
    return [str(fusion) for fusion in model.fusions()]


def steps(run, model, around, extras=0):
    torch.manual_seed(2)
    results = []
    for size in (1, 2):
        inputs = [uneven(4, 8, 32) * size for _ in range(1 + extras)]
        results += differentiate(run, inputs, model.parameters(), around)
    return results


def test_it_edits_like_a_list():
    a, b, c, d = modules = [ops.Identity() for _ in range(4)]
    model = ops.Sequential(a, b)
    assert list(model + ops.Sequential(c)) == [a, b, c] and len(model) == 2
    model += [d]
    model.insert(-1, c)
    assert list(model) == modules and model[-1] is d and list(model[1::2].append(a)) == [b, d, a]
    assert model.pop(0) is a and list(model.extend(model)) == [b, c, d] * 2
    del model[1:5]
    model[0] = a
    assert list(model._modules.items()) == [("0", a), ("1", d)]
    named = ops.Sequential({"first": a, "3": b}).append(c)
    assert named.first is a and list(named.insert(0, d)._modules) == ["0", "first", "2", "3"]
    with pytest.raises(IndexError):
        named[4]
    with pytest.raises(TypeError, match="holds modules"):
        ops.Sequential([a, b])
    assert ops.Sequential()(modules) is modules


def test_extra_inputs_and_outputs_go_in_the_order_of_the_ops():
    inner = ops.Sequential(ops.AddExtraInput(), ops.MakeExtraOutput())
    model = ops.Sequential(ops.MakeExtraOutput(), inner, nn.Tanh(), ops.AddExtraInput())
    x, a, b = torch.randn(3, 4)
    same(model(x, a, b), [(x + a).tanh() + b, x, x + a])
    with pytest.raises(ValueError, match="takes 2 extra inputs, but got 1"):
        model(x, a)


@pytest.mark.parametrize("in_place", [False, True])
def test_a_residual_block(in_place):
    fork = ops.Sequential(ops.LayerNorm(32), ops.MakeExtraOutput(in_place=in_place), ops.Linear(32, 32))
    join = ops.Sequential(ops.GELU(), ops.Linear(32, 32), ops.AddExtraInput(in_place=in_place))
    model, around = nn.ModuleList([fork, join]), under(Float8CurrentScaling())

    def plain(x):
        x = fork[0](x)
        return (join[1](join[0](fork[2](x))) + x).relu()

    same(steps(lambda x: join(*fork(x)).relu_(), model, around), steps(plain, model, around))


@pytest.mark.parametrize(
    ("letters", "name"), [(letters, "delayed") for letters in RUNS] + [("NLGLA", name) for name in MAIN]
)
def test_fused_and_unfused_agree(letters, name):
    model, around = built(letters), under(MAIN[name][0])
    twin, extras = unfused(model), model.num_extra_inputs
    assert [len(fusion.basic_ops) for fusion in model.fusions()] == RUNS.get(letters, [7])
    same(steps(model, model, around, extras), steps(twin, twin, around, extras))
    same(list(model.state_dict().values()), list(twin.state_dict().values()))


def test_an_mlp_is_one_call_and_equals_the_module(device):
    model, x = mlp(device=device), uneven(16, 32).to(device)
    module = distfp8.LayerNormMLP(32, 48, activation="swiglu", device=device)
    with torch.no_grad():
        for theirs, ours in zip(module.parameters(), model.parameters(), strict=True):
            theirs.copy_(ours)
    assert names(model) == [WHOLE_MLP]
    with mock.patch.object(chain, "forward", wraps=chain.forward) as forward:
        found = differentiate(model, [x], model.parameters(), under(DelayedScaling()))
    assert forward.call_count == 1
    same(found, differentiate(module, [x], module.parameters(), under(DelayedScaling())))


def test_high_precision_matches_torch():
    model = built("NLGLA")
    plain = nn.Sequential(nn.LayerNorm(32), nn.Linear(32, 32), nn.GELU("tanh"), nn.Linear(32, 32))
    with torch.no_grad():
        for theirs, ours in zip(plain.parameters(), model.parameters(), strict=True):
            theirs.copy_(ours)
    expected = steps(lambda x, residual: plain(x) + residual, plain, under(None), 1)
    for ours, theirs in zip(steps(model, model, under(None), 1), expected, strict=True):
        oracle.assert_close(ours, theirs)


def test_a_wider_residual_keeps_its_type():
    model = built("WA")
    twin, around = unfused(model), lambda: torch.autocast("cpu", torch.bfloat16)
    found = steps(model, model, around, 1)
    assert found[0].dtype == torch.float32
    same(found, steps(twin, twin, around, 1))


@pytest.mark.parametrize("kind", ["forward", "forward_pre", "full_backward", "full_backward_pre"])
def test_an_op_with_a_hook_is_called(kind):
    model, hook = mlp(), mock.Mock(return_value=None)
    handle = getattr(model[2], f"register_{kind}_hook")(hook)
    differentiate(model, [uneven(4, 32)])
    assert hook.call_count == 1 and names(model) == ["LayerNorm + BasicLinear + Bias", "BasicLinear + Bias"]
    handle.remove()
    assert names(model) == [WHOLE_MLP]
    with nn.modules.module.register_module_forward_hook(hook):
        assert not model.fusions()


def test_an_op_with_a_forward_of_its_own_is_called():
    class Negated(ops.Linear):
        def forward(self, x):
            return -super().forward(x)

    class Renamed(ops.GELU):
        pass

    model, x = ops.Sequential(Renamed(), Negated(4, 4, bias=False)), torch.randn(3, 4)
    oracle.assert_close(model(x), -model[0](x) @ model[1].weight.T)
    model[1] = ops.BasicLinear(4, 4)
    assert names(model) == ["Renamed + BasicLinear"]
    model[0].forward = torch.zeros_like
    assert not model(x).any()


class BothScales(ops.FusedOperation):
    def forward(self, x):
        return x * (self.basic_ops[0].scale * self.basic_ops[1].factor)


def fuse_scales(steps):
    is_pair = len(steps) > 1 and isinstance(steps[0], ops.ConstantScale) and isinstance(steps[1], Scale)
    return [BothScales(steps[:2]), *steps[2:]] if is_pair else steps


def test_registered_fusions():
    model, x = ops.Sequential(ops.ConstantScale(2), Scale(), ops.Linear(4, 4)), torch.randn(3, 4)
    expected = differentiate(model, [x], model.parameters())
    with ops.register_forward_fusion(fuse_scales):
        assert names(model) == ["ConstantScale + Scale", "BasicLinear + Bias"]
        for ours, theirs in zip(differentiate(model, [x], model.parameters()), expected, strict=True):
            oracle.assert_close(ours, theirs)
    for prepend, count in ((False, 3), (True, 4)):
        fusion = mock.Mock(side_effect=list)
        with ops.register_forward_fusion(fusion, prepend):
            model(x)
        assert len(fusion.call_args.args[0]) == count
    with ops.register_forward_fusion(lambda steps: steps[1:]), pytest.raises(ValueError, match="all its ops"):
        model(x)
    assert names(model) == ["BasicLinear + Bias"]


def test_convert_names_the_layers_and_needs_no_autocast():
    model = mlp()
    expected = steps(model, model, under(Float8CurrentScaling()))
    distfp8.convert(model)
    assert model[1].name == "1.basic_ops.0" and names(model) == [WHOLE_MLP]
    same(steps(model, model, torch.enable_grad), expected)


def every_kind():
    return randomized(
        ops.Sequential(
            *(ops.Identity(), ops.Reshape([-1, 32]), ops.ConstantScale(2), ops.L2Normalization(), Scale()),
            *(ops.Dropout(0.25), ops.Reshape([4, 8, 32]), ops.Bias(32), ops.RMSNorm(32), nn.Tanh()),
            *built("XQNLGLAI"),
            ops.SwiGLU(glu_interleave_size=4),
        )
    )


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_every_kind_of_op_compiles_whole(backend):
    torch._dynamo.reset()
    model = every_kind()
    twin, run = copy.deepcopy(model), torch.compile(model, backend=backend, fullgraph=True)
    for recipe in (DelayedScaling(), None):
        same(steps(run, model, under(recipe), 2), steps(twin, twin, under(recipe), 2))
    same(list(model.state_dict().values()), list(twin.state_dict().values()))


def test_inductor_with_autocast_and_a_checkpoint_in_the_graph():
    torch._dynamo.reset()
    model, recipe = built("QNLGL"), DelayedScaling()
    twin = copy.deepcopy(model)

    @torch.compile(fullgraph=True)
    def run(x):
        with distfp8.autocast(recipe=recipe):
            return checkpoint(model, x, use_reentrant=False)

    same(steps(run, model, torch.enable_grad), steps(twin, twin, under(recipe)))
    same(list(model.state_dict().values()), list(twin.state_dict().values()))


def test_a_compiled_add_in_place_writes_its_extra_input():
    torch._dynamo.reset()
    x, extra = torch.ones(3, requires_grad=True), torch.ones(3, requires_grad=True)
    y = torch.compile(ops.AddExtraInput(in_place=True), backend="aot_eager", fullgraph=True)(x, extra)
    y.sum().backward()
    same([y, extra, x.grad, extra.grad], [2 * x, 2 * x, x, x])


def test_a_compiled_model_uses_registered_fusions():
    torch._dynamo.reset()
    model, x = ops.Sequential(ops.ConstantScale(0.1), Scale()), torch.randn(64)
    run, plain = torch.compile(model, backend="eager", fullgraph=True), model(x)
    assert torch.equal(run(x), plain)
    with ops.register_forward_fusion(fuse_scales):
        assert torch.equal(run(x), model(x)) and not torch.equal(run(x), plain)


def test_the_manual_describes_every_op():
    manual = (Path(__file__).parents[2] / "docs" / "ops.md").read_text()
    assert [name for name in ops.__all__ if f"`{name}" not in manual] == []
