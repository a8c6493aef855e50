"""`convert` on the mixtures of experts of transformers, with the real package."""

import copy
import functools
import pickle
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch._subclasses import FakeTensorMode
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor

import distfp8
import oracle
from distfp8 import debug
from distfp8.linear.state import named_linear_states
from distfp8.nn.module import Fp8Module
from experts_oracle import Experts, assert_each_expert_close
from layers import scales, uneven
from probes import kernel_calls
from recipes import MAIN

transformers = pytest.importorskip("transformers")
moe = pytest.importorskip("transformers.integrations.moe")
pytestmark = pytest.mark.filterwarnings("error:convert")

DELAYED = MAIN["delayed"][0]
SMALL = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2, "num_key_value_heads": 2}
SMALL |= {"num_hidden_layers": 2, "vocab_size": 50, "num_experts_per_tok": 2}
TINY = {
    "mixtral": {"num_local_experts": 4},
    "qwen3_moe": {"num_experts": 4, "moe_intermediate_size": 24},
    "deepseek_v3": {"n_routed_experts": 4, "moe_intermediate_size": 24, "first_k_dense_replace": 1}
    | {"n_group": 1, "topk_group": 1, "q_lora_rank": 16, "kv_lora_rank": 16}
    | {"qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 8},
    "gpt_oss": {"num_local_experts": 4, "head_dim": 16},
}
IDS = torch.arange(24).view(2, 12) * 7 % 50


def build(kind="mixtral", **changes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SMALL | TINY[kind] | changes)
    return transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager")


def experts_of(model):
    return [module for path, module in model.named_modules() if path.endswith(".experts")]


def are_converted(model):
    return [isinstance(module, Fp8Module) for module in experts_of(model)]


def no_experts(module, path):
    return not path.endswith(".experts")


def train_step(model, ids=IDS):
    model.zero_grad()
    loss = model(ids, labels=ids).loss
    loss.backward()
    distfp8.update_scales(model)
    return [loss.detach(), *(p.grad for p in model.parameters())]


def same(ours, theirs):
    assert all(torch.equal(a, b) for a, b in zip(ours, theirs, strict=True))


def own_experts(activation="silu", **flags):
    """With the interface's other flags. transformers' `batched_mm` says what they mean."""

    @moe.use_experts_implementation(**flags)
    class Own(nn.Module):
        def __init__(self, config):
            super().__init__()
            self.num_experts, self.act_fn = 4, transformers.activations.ACT2FN[activation]
            up = {"gate_up_proj": (48, 32)} if flags.get("has_gate", True) else {"up_proj": (24, 32)}
            for name, shape in (up | {"down_proj": (32, 24)}).items():
                stored = shape[::-1] if flags.get("is_transposed") else shape
                self.register_parameter(name, nn.Parameter(torch.empty(4, *stored)))
                if flags.get("has_bias"):
                    self.register_parameter(name + "_bias", nn.Parameter(torch.empty(4, shape[0])))

        def _apply_post_expert_norm(self, y, expert_ids):
            return F.rms_norm(y, (32,), eps=0.1) * (1 + expert_ids[:, None])

    module = Own(transformers.MixtralConfig(experts_implementation="batched_mm"))
    module._is_expert_parallel = True
    return module


OWN = {
    "no gate": functools.partial(own_experts, "relu2", has_gate=False),
    "no gate, sigmoid": functools.partial(own_experts, "sigmoid", has_gate=False),
    "transposed": functools.partial(own_experts, "gelu_pytorch_tanh", is_transposed=True),
    "exact gelu": functools.partial(own_experts, "gelu"),
    "bias": functools.partial(own_experts, has_bias=True),
    "norm": functools.partial(own_experts, has_post_expert_norm=True),
}


def one_layer(kind):
    module = OWN[kind]() if kind in OWN else experts_of(build(kind))[0]
    torch.manual_seed(1)
    for parameter in module.parameters():
        parameter.data = uneven(*parameter.shape) / 8
    return module


def routed(tokens=40, choices=(0, 2, 3)):
    """Expert 1 stays idle."""
    index = torch.tensor(choices)[torch.rand(tokens, len(choices)).argsort(1)[:, :2]]
    return uneven(tokens, 32), index, torch.rand(tokens, 2), uneven(tokens, 32)


def step(module, x, index, probs, dy):
    x, probs = x.clone().requires_grad_(), probs.clone().requires_grad_()
    y = module(x, index, probs)
    results = [y.detach(), *torch.autograd.grad(y, (x, probs, *module.parameters()), dy)]
    distfp8.update_scales(module)
    return results


@pytest.mark.parametrize("kind", [*TINY, *OWN])
def test_without_fp8_they_are_transformers_own(kind):
    plain, ours = one_layer(kind), distfp8.convert(one_layer(kind))
    # gpt-oss's eager experts cannot skip.
    data = routed(choices=(0, 2, 3) if kind == "gpt_oss" else (0, 2, 3, 4))
    with distfp8.autocast(enabled=False):
        found = step(ours, *data)
    for a, b in zip(found, step(plain, *data), strict=True):
        oracle.assert_close(a, b)


class OracleGemm(torch.autograd.Function):
    """A delayed oracle moves its scales in each step, so forward asks a copy."""

    @staticmethod
    def forward(ctx, experts, counts, x, weight):
        ctx.rest = experts, counts, x, weight
        dy = x.new_zeros(len(x), weight.shape[1])
        return copy.deepcopy(experts).step(x, counts, weight, None, dy)[0].float()

    @staticmethod
    def backward(ctx, dy):
        experts, counts, x, weight = ctx.rest
        return None, None, *(each.float() for each in experts.step(x, counts, weight, None, dy)[1:])


class OracleExperts(nn.Module):
    def __init__(self, plain, dense):
        super().__init__()
        self.plain, self.oracles = plain, {name: Experts(dense, 4) for name in ("gate_up_proj", "down_proj")}

    def project(self, name, x, expert):
        weight = getattr(self.plain, name)
        counts = expert.bincount(minlength=4).tolist()
        y = OracleGemm.apply(self.oracles[name], counts, x, weight.mT if self.plain.is_transposed else weight)
        return y + getattr(self.plain, name + "_bias")[expert] if self.plain.has_bias else y

    def forward(self, x, index, probs):
        expert, token, choice = (index == torch.arange(4)[:, None, None]).nonzero().T
        hidden = self.plain._apply_gate(self.project("gate_up_proj", x[token], expert))
        prob = probs[token, choice, None]
        if self.plain.has_bias:
            y = self.project("down_proj", hidden, expert) * prob
        else:
            y = self.project("down_proj", hidden * prob, expert)
        return torch.zeros_like(x).index_add(0, token, y)


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        *((kind, name) for kind in ("mixtral", "gpt_oss") for name in ("delayed", "current", "blockwise")),
        ("qwen3_moe", "rowwise"),
        ("deepseek_v3", "mxfp8"),
    ],
)
def test_follows_the_oracle_which_never_sees_a_skipped_choice(kind, name):
    recipe, dense = MAIN[name]
    ours, expected = distfp8.convert(one_layer(kind), recipe), OracleExperts(one_layer(kind), dense)
    for choices in ((0, 2, 3, 4, 9), (0, 1, 4), (0, 2, 3)):
        data = routed(choices=choices)
        found, wanted = step(ours, *data), step(expected, *data)
        assert_each_expert_close(found[:3], wanted[:3], [40])
        assert_each_expert_close(found[3:], wanted[3:], 1)


@pytest.mark.parametrize("kind", ["mixtral", "gpt_oss"])
def test_no_tokens(kind):
    y, _, _, *gradients = step(distfp8.convert(one_layer(kind)), *routed(0))
    assert y.shape == (0, 32) and not any(each.any() for each in gradients)


def test_the_activation_is_a_producer_unless_a_hook_waits_for_it():
    ours, data, seen = distfp8.convert(one_layer("mixtral")), routed(), []
    ours.act_fn.forward = None
    with kernel_calls() as calls:
        step(ours, *data)
    del ours.act_fn.forward
    ours.act_fn.register_forward_hook(lambda *_: seen.append(1))
    step(ours, *data)
    assert calls["gemm"] == 6 and seen == [1]


@pytest.mark.parametrize("kind", ["mixtral", "gpt_oss"])
def test_they_run_on_tensors_without_values_so_the_host_reads_none(kind):
    ours, data = distfp8.convert(one_layer(kind)), routed()
    with FakeTensorMode(allow_non_fake_inputs=True) as mode:
        assert ours(*map(mode.from_tensor, data[:3])).shape == (40, 32)
    y, dx, *_ = step(ours.to("meta"), *(each.to("meta") for each in data))
    assert y.shape == dx.shape == (40, 32)


@pytest.mark.parametrize("kind", TINY)
def test_a_whole_model(kind):
    plain, model = build(kind), build(kind)
    modules, parameters = list(model.modules()), list(model.parameters())
    distfp8.convert(model)
    assert all(a is b for a, b in zip(parameters, model.parameters(), strict=True))
    assert modules == list(model.modules()) and list(model.state_dict()) == list(plain.state_dict())
    assert all(are_converted(model)) and "Experts(" in repr(model)
    assert not any(isinstance(m, Fp8Module) for m in modules if "Router" in type(m).__name__)
    expected = train_step(plain)
    with distfp8.autocast(enabled=False):
        for ours, theirs in zip(train_step(model), expected, strict=True):
            oracle.assert_close(ours, theirs)
        same(*([each.generate(IDS, max_new_tokens=2, do_sample=False)] for each in (model, plain)))
    in_fp8 = train_step(model)
    assert 0 < abs(in_fp8[0] - expected[0]) < 0.01
    model.activation_checkpointing_enable()
    model.set_experts_implementation("batched_mm")
    same(train_step(model), in_fp8)
    assert model.eval().generate(IDS, min_new_tokens=2, max_new_tokens=2).shape == (2, 14)


@pytest.mark.parametrize("kind", ["mixtral", "gpt_oss"])
def test_bf16_and_torch_autocast(kind):
    ours, (x, index, probs, dy) = distfp8.convert(one_layer(kind)), routed()
    expected = step(ours, x, index, probs, dy)
    with torch.autocast("cpu", torch.bfloat16):
        mixed = step(ours, x, index, probs, dy)
    narrow = step(ours.bfloat16(), x.bfloat16(), index, probs, dy.bfloat16())
    assert (mixed[0].dtype, narrow[0].dtype) == (torch.float32, torch.bfloat16)
    for a, b in zip(mixed + narrow, expected * 2, strict=True):
        # Values that bf16 has moved land on other FP8 values.
        oracle.assert_close(a, b, 0.1)


@pytest.mark.parametrize("kind", ["mixtral", "gpt_oss"])
@pytest.mark.parametrize(
    ("filter_fn", "expected"),
    [
        (lambda m, _: m.in_features % 16 == 0 and m.out_features % 16 == 0, [True, True]),
        (lambda m, _: m.in_features != 48, [False, False]),
        (lambda m, _: m.out_features != 96, [False, False]),
        (lambda m, _: m.weight.shape == (m.out_features, m.in_features), [True, True]),
        (lambda m, _: m.weight.requires_grad and (m.bias is None or m.bias.dim() == 1), [True, True]),
        (lambda m, _: isinstance(m, nn.Linear), [False, False]),
        (lambda m, _: "Experts" not in type(m).__name__, [False, False]),
        (lambda _, path: "layers.0" not in path, [False, True]),
    ],
)
def test_filters(kind, filter_fn, expected):
    model = build(kind)
    for _ in range(2):
        assert are_converted(distfp8.convert(model, filter_fn=filter_fn)) == expected
    assert not any(hasattr(module, "weight") for module in experts_of(model))


def test_experts_that_are_filtered_out_run_as_before():
    plain, data = experts_of(build())[0], routed()
    model = distfp8.convert(build(), filter_fn=lambda _, path: "layers.0" not in path)
    same(step(experts_of(model)[0], *data), step(plain, *data))


def test_a_filter_that_knows_only_the_linear_layers():
    model = build()
    wanted = {path: True for path, module in model.named_modules() if isinstance(module, nn.Linear)}
    with pytest.warns(UserWarning, match="1.mlp.experts, because filter_fn raised KeyError"):
        distfp8.convert(model, filter_fn=lambda _, path: wanted[path])
    assert not any(are_converted(model)) and isinstance(model.lm_head, Fp8Module)


def with_a_forward(experts):
    experts.__class__ = type("Mine", (type(experts),), {"forward": lambda self, x, *_: x})


def without_the_interface(experts):
    experts.__class__ = type("OldExperts", (nn.Module,), {"__module__": "transformers.models.old"})
    del experts.is_transposed


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (with_a_forward, "they have a forward of their own"),
        (lambda experts: setattr(experts, "forward", experts.forward), "they have a forward of their own"),
        (without_the_interface, "transformers .* does not run them through its interface"),
        (lambda experts: experts.double(), "their weight is torch.float64"),
    ],
)
def test_experts_that_cannot_be_converted_are_named(change, reason):
    model = build()
    change(experts_of(model)[0])
    with pytest.warns(UserWarning, match=f"out model.layers.0.mlp.experts, because {reason}") as caught:
        distfp8.convert(model, filter_fn=lambda module, _: module.in_features > 0)
    assert are_converted(model) == [False, True] and len(caught) == 1
    distfp8.convert(model, filter_fn=no_experts)


def test_experts_that_are_split_afterwards_run_as_before():
    plain, ours, data = one_layer("mixtral"), distfp8.convert(one_layer("mixtral")), routed(choices=(0, 1, 2))
    for module in (plain, ours):
        module.num_experts = 2
        for parameter in module.parameters():
            parameter.data = parameter.data[:2]
    with pytest.warns(UserWarning, match="split over ranks after convert"):
        same(step(ours, *data), step(plain, *data))


def test_a_router_that_is_a_linear_layer_is_converted_like_any_other():
    block = nn.ModuleDict({"router": nn.Linear(32, 4), "experts": one_layer("mixtral")})
    assert isinstance(distfp8.convert(block).router, Fp8Module)


def test_delayed_scales_survive_saving_copying_and_converting_again(tmp_path):
    model, loaded, resumed = (distfp8.convert(build(), DELAYED) for _ in range(3))
    model.load_state_dict(build().state_dict())
    train_step(model)
    assert "model.layers.0.mlp.experts._extra_state" in model.state_dict()
    loaded.load_state_dict(model.state_dict())
    distfp8.save_checkpoint(tmp_path, model)
    distfp8.load_checkpoint(tmp_path, resumed)
    twice = distfp8.convert(copy.deepcopy(model), DELAYED)
    others, expected = (loaded, resumed, twice, pickle.loads(pickle.dumps(model))), train_step(model)
    for other in others:
        same(train_step(other), expected)
        same(map(scales, experts_of(other)), map(scales, experts_of(model)))
        assert type(experts_of(other)[0]) is type(experts_of(model)[0])


def test_a_checkpoint_from_a_run_without_fp8_experts_loads(tmp_path):
    before, model = distfp8.convert(build(), DELAYED, no_experts), distfp8.convert(build(), DELAYED)
    train_step(before)
    distfp8.save_checkpoint(tmp_path, before)
    distfp8.load_checkpoint(tmp_path, model)
    assert torch.equal(scales(model.lm_head), scales(before.lm_head))
    model.load_state_dict(before.state_dict())


@pytest.mark.parametrize(("kind", "name"), [("mixtral", "delayed"), ("gpt_oss", "current")])
def test_save_pretrained_leaves_no_trace_of_distfp8(tmp_path, kind, name):
    plain, model = build(kind), distfp8.convert(build(kind), MAIN[name][0])
    plain.save_pretrained(tmp_path / "plain")
    train_step(model)
    model.save_pretrained(tmp_path / "ours")
    assert len({(tmp_path / each / "config.json").read_text() for each in ("plain", "ours")}) == 1
    loaded = type(plain).from_pretrained(tmp_path / "ours", experts_implementation="eager")
    assert torch.equal(loaded(IDS).logits, plain(IDS).logits)


def test_the_debugger_knows_each_projection_by_its_path(tmp_path):
    model, log = distfp8.convert(build()), {"enabled": True, "tensors": ["weight"], "stats": ["max"]}
    layers = {"layer_name_regex_pattern": r".*1\.mlp\.experts.*"}
    section = {"enabled": True, "layers": layers, "transformer_engine": {"LogTensorStats": log}}
    debug.initialize({"experts": section}, log_dir=tmp_path)
    try:
        train_step(model)
        debug.step()
    finally:
        debug.end_debug()
    logged = {record["layer"] for record in debug.read_log(tmp_path)}
    for name in ("gate_up_proj", "down_proj"):
        assert any(layer.startswith(f"model.layers.1.mlp.experts.{name}") for layer in logged)


@pytest.mark.parametrize("kind", ["mixtral", "gpt_oss"])
def test_compiled_experts_give_the_same_bits_and_new_routes_compile_nothing(kind):
    torch._dynamo.reset()
    eager, ours = (distfp8.convert(one_layer(kind), DELAYED) for _ in range(2))
    ours.compile(backend=(counter := CompileCounterWithBackend("aot_eager")), fullgraph=True)
    for data in (routed(), routed(choices=(0, 1, 4))):
        same(step(ours, *data), step(eager, *data))
    assert counter.frame_count == 1


def test_an_exported_program_runs_them_as_before():
    plain, ours, data = one_layer("mixtral"), distfp8.convert(one_layer("mixtral"), DELAYED), routed()[:3]
    plain.config._experts_implementation = ours.config._experts_implementation = "batched_mm"
    with torch.no_grad(), pytest.warns(UserWarning, match="exported program .* high precision"):
        program = torch.export.export(ours, data)
    assert torch.equal(program.module()(*data), plain(*data))


def _under_fsdp():
    mesh = init_device_mesh("cpu", (2,))
    # Not a real model's, which each rank would take seconds to import.
    for kind in ("transposed", "bias"):
        alone, sharded = (distfp8.convert(one_layer(kind), DELAYED) for _ in range(2))
        fully_shard(sharded, mesh=mesh, reshard_after_forward=True)
        for x, index, probs, dy in (routed(), routed()):
            for module in (alone, sharded):
                module.zero_grad()
                module(x, index, probs).backward(dy)
                distfp8.update_scales(module)
            same((p.grad.full_tensor() for p in sharded.parameters()), (p.grad for p in alone.parameters()))
    with warnings.catch_warnings(record=True, action="always") as caught:
        late = one_layer("bias")
        late.down_proj = nn.Parameter(distribute_tensor(late.down_proj.detach(), mesh, [Shard(2)]))
        distfp8.convert(late, filter_fn=lambda module, _: module.weight.shape[1] in (32, 24))
        distfp8.convert(one_layer("bias"), fp8_all_gather=True)
    first, second = (str(warning.message) for warning in caught)
    assert "are DTensors" in first and "experts are gathered in high precision" in second


def test_fsdp_changes_no_bit(ranks):
    ranks(2).run(_under_fsdp)


def sizes(hidden, width, layers, heads, kv_heads, top_k, **more):
    names = "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"
    names += "num_key_value_heads", "num_experts_per_tok"
    return dict(zip(names, (hidden, width, layers, heads, kv_heads, top_k), strict=True)) | more


MLA = {"q_lora_rank": 1536, "kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 128}
MLA |= {"v_head_dim": 128, "first_k_dense_replace": 3, "n_shared_experts": 1}
# Mixtral 8x7B, Qwen3-30B-A3B, DeepSeek-V3 and gpt-oss-120b, with the figures that docs/convert.md gives.
REAL = {
    "mixtral": (sizes(4096, 14336, 32, 32, 8, 2, num_local_experts=8), 10.64, 99.99),
    "qwen3_moe": (
        sizes(2048, 6144, 48, 32, 4, 8, num_experts=128, moe_intermediate_size=768, head_dim=128),
        33.18,
        99.54,
    ),
    "deepseek_v3": (
        sizes(7168, 18432, 61, 128, 128, 8, n_routed_experts=256, moe_intermediate_size=2048, **MLA),
        42.46,
        99.70,
    ),
    "gpt_oss": (sizes(2880, 2880, 36, 64, 8, 4, num_local_experts=128, head_dim=64), 20.99, 99.71),
}


def percent_in_fp8(model):
    """A token costs one multiplication for each entry of the matrices that it is routed through."""
    layers, top_k = model.model.layers, model.config.num_experts_per_tok
    matrices = [p for name, p in layers.named_parameters() if p.dim() > 1 and not name.endswith("bias")]
    work = {p: p.numel() if p.dim() == 2 else p.numel() // len(p) * top_k for p in matrices}
    return 100 * sum(work[state.parameter()] for _, state in named_linear_states(layers)) / sum(work.values())


@pytest.mark.parametrize("kind", REAL)
def test_at_least_95_percent_of_the_real_models_gemm_work_is_in_fp8(kind):
    config, without_experts, whole = REAL[kind]
    with torch.device("meta"):
        model = build(kind, **config)
    for filter_fn, expected in ((no_experts, without_experts), (None, whole)):
        percent = percent_in_fp8(distfp8.convert(model, filter_fn=filter_fn))
        assert round(percent, 2) == expected
        assert 100 * distfp8.coverage(model.model.layers).share == pytest.approx(percent, rel=1e-12)
    assert whole >= 95
