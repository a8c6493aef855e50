import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import distfp8
import oracle
import plain_blocks as plain
from distfp8 import LayerNorm, LayerNormLinear, LayerNormMLP, Linear, RMSNorm, debug
from distfp8.linear.fusion import fused
from distfp8.linear.steps import ACTIVATIONS
from distfp8.recipe import DelayedScaling
from layers import scales, uneven
from plain_blocks import expected, results, shaken
from probes import launches
from recipes import MAIN


def close(ours, theirs, tolerance=1e-5):
    for a, b in zip(ours, theirs, strict=True):
        oracle.assert_close(a, b, tolerance)


def same(ours, theirs):
    assert [torch.equal(a, b) for a, b in zip(ours, theirs, strict=True)] == [True] * len(ours)


@pytest.mark.parametrize("centered", [False, True])
@pytest.mark.parametrize("kind", [LayerNorm, RMSNorm])
def test_norms(device, kind, centered):
    module, x = kind(37, zero_centered_gamma=centered, device=device), uneven(3, 5, 37).to(device) + 1
    assert module.weight[0] == (not centered)
    shaken(module)
    close(
        results(module, x, module.parameters()),
        expected(lambda x, p: plain.norm(x, p, "", centered), x, module),
    )


def test_a_norm_over_several_dimensions_loads_torchs_state():
    theirs, ours, x = shaken(nn.LayerNorm((4, 6))), LayerNorm((4, 6)), torch.randn(3, 4, 6)
    ours.load_state_dict(theirs.state_dict())
    close(results(ours, x, ours.parameters()), results(theirs, x, theirs.parameters()))


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_the_mlp_in_high_precision(device, activation):
    module, x = (
        shaken(LayerNormMLP(24, 20, activation=activation, device=device)),
        uneven(7, 2, 24).to(device),
    )
    close(
        results(module, x, module.parameters()),
        expected(lambda x, p: plain.mlp(x, p, "", activation), x, module),
    )


def test_split_parameters_and_extra_results():
    split = {"a": 8, "b": 4}
    module = shaken(
        LayerNormLinear(16, 12, parameters_split=split, return_bias=True, return_layernorm_output=True)
    )
    assert list(module.state_dict()) == [
        *("layer_norm_weight", "layer_norm_bias", "a_weight", "a_bias", "b_weight", "b_bias", "_extra_state")
    ]

    def ours(x):
        y, bias, normed = module(x)
        return torch.cat((y + bias, normed), -1)

    def theirs(x, p):
        normed = plain.norm(x, p, "layer_norm_")
        return torch.cat((plain.linear(normed, p, "a_"), plain.linear(normed, p, "b_"), normed), -1)

    x = uneven(5, 16)
    close(results(ours, x, module.parameters()), expected(theirs, x, module))


class Unfused(nn.Module):
    """A LayerNormMLP's steps one by one, on copies of its parameters."""

    def __init__(self, module, act=None):
        super().__init__()
        options = {"device": module.fc1_weight.device, "params_dtype": module.fc1_weight.dtype}
        self.norm = LayerNorm(module.hidden_size, **options)
        self.fc1 = Linear(*module.fc1_weight.shape[::-1], name="mlp.fc1", **options)
        self.fc2 = Linear(*module.fc2_weight.shape[::-1], name="mlp.fc2", **options)
        self.act = act or (lambda x: fused(x, activation=ACTIVATIONS[module.activation]))
        with torch.no_grad():
            for ours, theirs in zip(self.parameters(), module.parameters(), strict=True):
                ours.copy_(theirs)

    def forward(self, x, flag=None):
        return self.fc2(self.act(self.fc1(self.norm(x), flag)), flag)


def under(recipe, function, *args):
    def run(x):
        with distfp8.autocast(recipe=recipe):
            return function(x, *args)

    return run


@pytest.mark.parametrize(
    ("name", "activation", "dtype"),
    [
        *((name, "swiglu", torch.bfloat16) for name in ("delayed", "mixed", "rowwise", "blockwise")),
        *((name, "gelu", torch.float32) for name in ("current", "rowwise, plain wgrad", "mxfp8")),
    ],
    ids=str,
)
def test_fusing_changes_no_bit(device, name, activation, dtype):
    module = shaken(LayerNormMLP(40, 72, activation=activation, device=device, params_dtype=dtype))
    steps, x = Unfused(module), uneven(35, 40).to(device, dtype)
    for flag in (True, False):
        ours, theirs = (results(under(MAIN[name][0], m, flag), x, m.parameters()) for m in (module, steps))
        # The fused bias gradient is summed in another order.
        close([ours.pop(5)], [theirs.pop(5)], torch.finfo(dtype).eps * 4)
        same(ours, theirs)


def test_fp8_bytes_are_those_of_torchs_norm_and_activation():
    module, x = shaken(LayerNormMLP(40, 72, activation="swiglu")), uneven(35, 40)
    steps = Unfused(module, lambda x: plain.activate(x, "swiglu"))
    steps.norm = nn.LayerNorm(40)
    steps.norm.load_state_dict({"weight": module.layer_norm_weight, "bias": module.layer_norm_bias})
    close(*(results(under(MAIN["mxfp8"][0], m), x, m.parameters()) for m in (module, steps)))


@pytest.mark.parametrize("how", ["reentrant", "plain", "ours", "option"])
@pytest.mark.parametrize("name", ["delayed", "rowwise"])
def test_recompute(name, how):
    module, recipe = shaken(LayerNormMLP(16, 32)), MAIN[name][0]
    other = copy.deepcopy(module)
    other.checkpoint = how == "option"
    run = {
        "option": other,
        "ours": lambda x: distfp8.checkpoint(other, x, is_first_microbatch=None),
    }.get(how, lambda x: checkpoint(other, x, use_reentrant=how == "reentrant"))
    for size in (1, 3):
        x = (size * uneven(9, 16)).requires_grad_()
        for function in (module, run):
            under(recipe, function)(x).square().sum().backward()
        same([p.grad for p in other.parameters()], [p.grad for p in module.parameters()])


def test_checkpoint_shows_torch_a_tensor_that_is_given_by_keyword():
    module, x = LayerNormMLP(16, 32), uneven(9, 16).requires_grad_()
    distfp8.checkpoint(module, inp=x, use_reentrant=True).sum().backward()
    assert torch.equal(x.grad, torch.autograd.grad(module(x).sum(), x)[0])


def test_the_checkpoint_option_recomputes_with_the_parameters_of_its_call():
    other, x = shaken(LayerNormMLP(16, 32)), uneven(9, 16)
    module, given = LayerNormMLP(16, 32, checkpoint=True), dict(other.named_parameters())
    ours = results(lambda x: torch.func.functional_call(module, given, x), x, given.values())
    same(ours, results(other, x, given.values()))


def test_checkpoint_replays_an_rng_tracker():
    class Tracker:
        def __init__(self):
            self.states = {"mine": torch.Generator().manual_seed(1)}

        def get_states(self):
            return dict(self.states)

        def set_states(self, states):
            self.states = states

    tracker, x = Tracker(), torch.ones(9, requires_grad=True)
    y = distfp8.checkpoint(
        lambda x: x * torch.rand(9, generator=tracker.states["mine"]),
        x,
        get_rng_state_tracker=lambda: tracker,
    )
    after = tracker.states["mine"].get_state()
    y.sum().backward()
    assert torch.equal(x.grad, y.detach()) and torch.equal(tracker.states["mine"].get_state(), after)


@pytest.mark.parametrize("trained", ["layer_norm_bias", "fc1_weight", "fc1_bias", "fc2_weight", "fc2_bias"])
def test_any_parameter_may_be_the_only_one_to_train(trained):
    module, x, recipe = shaken(LayerNormMLP(16, 32)), uneven(9, 16), MAIN["current"][0]
    parameter = getattr(module, trained)
    whole = results(under(recipe, module), x, [parameter], torch.ones(9, 16))[-1]
    module.requires_grad_(False)
    parameter.requires_grad_()
    under(recipe, module)(x).sum().backward()
    assert torch.equal(parameter.grad, whole)


def test_fused_weight_gradients():
    module, x = LayerNormMLP(16, 32, fuse_wgrad_accumulation=True), uneven(9, 16)
    steps, weights = Unfused(module), (module.fc1_weight, module.fc2_weight)
    for weight in weights:
        weight.main_grad = torch.full_like(weight, torch.nan)
    for flag in (True, False):
        for each in (module, steps):
            under(DelayedScaling(), each, flag)(x).sum().backward()
    torch.autograd.grad(module(x).sum(), module.layer_norm_weight)
    same([weight.main_grad for weight in weights], [steps.fc1.weight.grad, steps.fc2.weight.grad])


@pytest.mark.parametrize("name", ["delayed", "current", "rowwise", "blockwise", "mxfp8"])
def test_no_tokens(device, name):
    module = LayerNormMLP(16, 32, activation="swiglu", cache_quantized_input=True, device=device)
    y, *gradients = results(
        under(MAIN[name][0], module), torch.zeros(0, 2, 16, device=device), module.parameters()
    )
    assert y.shape == (0, 2, 16) and not any(gradient.any() for gradient in gradients)


def test_under_torch_autocast():
    module, x = shaken(LayerNormMLP(16, 32)), uneven(9, 16)
    ours, theirs = (
        results(torch.autocast("cpu", torch.bfloat16)(under(MAIN["current"][0], m)), x, m.parameters())
        for m in (module, Unfused(module))
    )
    assert [result.dtype for result in ours] == [torch.bfloat16] + [torch.float32] * 7
    close(ours, theirs)


def test_the_activations_input_in_fp8(device):
    module, x = shaken(LayerNormMLP(32, 64, activation="swiglu", device=device)), uneven(40, 32).to(device)
    exact = results(module, x, module.parameters())
    module.cache_quantized_input = True
    rounded = results(module, x, module.parameters())
    same([rounded[0], *rounded[-2:]], [exact[0], *exact[-2:]])
    # E4M3 rounds a value by at most 1 / 16.
    close(rounded, exact, 1 / 16)
    assert not torch.equal(rounded[1], exact[1])


def test_scales_are_one_view_and_survive_a_state_dict():
    module, x = LayerNormMLP(16, 32), uneven(9, 16)
    steps, loaded = Unfused(module), LayerNormMLP(16, 32)
    for each in (module, steps):
        results(under(DelayedScaling(), each), x, each.parameters())
    loaded.load_state_dict(module.state_dict())
    for each in (module, loaded):
        for key in ("scaling_fwd", "scaling_bwd"):
            parts = [layer.fp8_meta[key].amax_history for layer in (steps.fc1, steps.fc2)]
            assert torch.equal(each.fp8_meta[key].amax_history, torch.cat(parts, 1))
    assert torch.equal(scales(loaded), scales(module)) and module.fp8_meta["num_gemms"] == 2
    for each in (module, loaded):
        each.fp8_meta["scaling_fwd"].scale[3] = 1e-30
        assert not under(DelayedScaling(), each)(x).any()
    with pytest.raises(ValueError, match=r"fc2: .* damaged"):
        loaded.set_extra_state(steps.fc1.get_extra_state())


def test_the_debugger_sees_what_it_would_in_separate_layers(tmp_path):
    tensors = ["activation", "weight", "gradient"]
    watch = {"enabled": True, "tensors": [*tensors, "output", "dgrad", "wgrad"], "stats": ["l2_norm"]}
    features = {
        "LogTensorStats": watch,
        "LogFp8TensorStats": {"enabled": True, "tensors": tensors, "stats": ["mse", "mse_columnwise"]},
        "FakeQuant": {
            "enabled": True,
            "gemms": ["dgrad"],
            "tensors": ["gradient"],
            "quant_format": "FP8E4M3",
        },
    }
    config = {"all": {"enabled": True, "layers": {"layer_types": ["mlp"]}, "transformer_engine": features}}
    module, x, found = shaken(LayerNormMLP(16, 32, name="mlp")), uneven(9, 2, 16), []
    for each in (module, Unfused(module)):
        debug.initialize(config, log_dir=tmp_path / str(len(found)))
        found.append(results(under(MAIN["mxfp8"][0], each), x, each.parameters()))
        debug.step()
        debug.end_debug()
    same(*found)
    logs = [list(debug.read_log(tmp_path / name)) for name in "01"]
    assert logs[0] == logs[1] and len(logs[0]) == 22


@pytest.mark.interpreter
def test_a_cached_forward_pass_is_four_launches(triton_backend):
    module = LayerNormMLP(128, 256, activation="swiglu", params_dtype=torch.bfloat16)
    x = torch.randn(64, 128).bfloat16().requires_grad_()
    with distfp8.autocast():
        module(x, True)
        with launches() as trace:
            module(x, False)
    assert len(trace.work) == 4, trace.work


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: LayerNormMLP(8, 8, activation="tanh"), "activation must be"),
        (lambda: LayerNormMLP(8, 8, normalization="BatchNorm"), "normalization must be"),
        (
            lambda: LayerNormMLP(8, 9, activation="swiglu", set_parallel_mode=True, tp_size=2),
            r"\(9\) must be divisible",
        ),
        (lambda: LayerNormLinear(8, 8, parallel_mode="row"), "cannot be 'row'"),
        (lambda: LayerNormLinear(8, 8, -1.0), "eps must be"),
        (lambda: Linear(8, 8, parameters_split=("a", "b", "c")), "does not divide"),
        (lambda: Linear(8, 8, parameters_split=("a", "b"), fuse_wgrad_accumulation=True), "one Parameter"),
        (lambda: RMSNorm(8)(torch.ones(3, 7)), "8 features"),
    ],
)
def test_bad_arguments(make, message):
    with pytest.raises(ValueError, match=message):
        make()
