"""Real megatron-core models on CPU ranks of their own."""

import collections
import contextlib
import functools
import importlib
import json
import os
import pkgutil
import subprocess
import sys
import typing
import warnings
from pathlib import Path
from unittest import mock

import pytest
import torch
import typing_extensions

import oracle
from distfp8 import debug
from marks import needs_megatron
from ranks import RankPool

pytestmark = needs_megatron
NEWEST = Path(__file__).parents[2] / ".venv" / "newest-megatron"
LAYOUTS = {
    "tp2 sp": {"tp": 2, "sp": True},
    "tp2 dp2": {"tp": 2, "shared": True},
    "tp2 pp2": {"tp": 2, "pp": 2, "sp": True},
}
SMALL = {"num_layers": 2, "hidden_size": 64, "ffn_hidden_size": 128}
GPT2 = {
    "normalization": "LayerNorm",
    "gated_linear_unit": False,
    "activation_func": torch.nn.functional.gelu,
    "add_bias_linear": True,
    "qk_layernorm": True,
}
only_installed = pytest.mark.parametrize("folder", ["installed"], indirect=True)


def _as_in_python_3_12():
    """All that the newest megatron-core needs of it."""
    warn, typing.override = warnings.warn, typing_extensions.override

    def without_prefixes(message, category=None, stacklevel=1, source=None, skip_file_prefixes=()):
        warn(message, category, stacklevel + 1, source)

    warnings.warn = without_prefixes


def _call(folder, name, *args, **options):
    if folder is not None and str(folder) not in sys.path:
        sys.path.insert(0, str(folder))
        _as_in_python_3_12()
        # It replaces this function, and the test's own process could then not unpickle a tensor.
        with mock.patch.object(torch.storage, "_load_from_bytes", torch.storage._load_from_bytes):
            importlib.import_module("megatron.core")
    # Megatron compiles its small fusions, which takes seconds in each rank.
    torch.compiler.set_stance("force_eager")
    return pkgutil.resolve_name(name if ":" in name else f"megatron_runs:{name}")(*args, **options)


@contextlib.contextmanager
def _ranks(size, folder):
    """Calls a function of megatron_runs.py, or "module:function", on each rank."""
    pool = RankPool(size)
    yield functools.partial(pool.run, _call, folder)
    # Megatron's checkpoint writers would outlive their ranks.
    psutil = importlib.import_module("psutil")
    for rank in pool.processes:
        for child in psutil.Process(rank.pid).children(recursive=True):
            child.kill()
    pool.close()


@pytest.fixture(scope="module", params=["installed", "newest"])
def folder(request):
    """Where the megatron-core is that comes before the installed one."""
    if request.param == "newest" and not NEWEST.exists():
        pytest.skip("`make test` installs the newest megatron-core")
    return NEWEST if request.param == "newest" else None


@pytest.fixture(scope="module")
def run(folder):
    with _ranks(4, folder) as call:
        yield call


@pytest.fixture(scope="module")
def run_alone(folder):
    with _ranks(1, folder) as call:
        yield call


@pytest.fixture(scope="module")
def alone(run_alone):
    return functools.cache(lambda recipe, **options: run_alone("losses", recipe=recipe, **options)[0])


def test_importing_patches_nothing(run_alone, folder):
    assert all(run_alone("nothing_was_patched"))
    assert folder is None or folder in run_alone("location")[0].parents


def test_distfp8_does_not_need_megatron():
    code = "import sys, distfp8; distfp8.ColumnParallelLinear(2, 2); sys.exit('megatron' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(
    ("layout", "spec", "model"),
    [
        ({}, "ours", {}),
        ({"tp": 2, "shared": True}, "ours", GPT2),
        ({"tp": 2, "shared": True, "overlap": False}, "unfused", {}),
        ({"tp": 2, "pp": 2, "tied": True}, "ours", {}),
    ],
    ids=["one rank", "tp2 dp2 gpt2", "tp2 dp2 unfused", "tp2 pp2 tied"],
)
def test_without_fp8_the_losses_are_the_stock_specs(run, run_alone, layout, spec, model):
    """Each starts from what its own layers draw."""
    run = run if layout else run_alone
    ours, stock = (
        run("losses", 4, by_name=False, spec=each, **layout, **model, **SMALL)[0] for each in (spec, "stock")
    )
    assert ours == pytest.approx(stock, abs=1e-5) and ours[-1] < ours[0] - 0.1


def test_sequence_parallelism_without_fp8(run, run_alone):
    whole = run_alone("losses", spec="stock", **GPT2, **SMALL)[0]
    split = run("losses", **LAYOUTS["tp2 sp"], **GPT2, **SMALL)[0]
    assert split == pytest.approx(whole, abs=1e-5)


@pytest.mark.parametrize(
    ("recipe", "layout"), [("delayed", "tp2 dp2"), ("delayed", "tp2 pp2"), ("mxfp8", "tp2 pp2")]
)
def test_every_layout_follows_one_rank(run, alone, recipe, layout):
    found = run("losses", recipe=recipe, **LAYOUTS[layout])[0]
    # Another order of summation moves a few values across an FP8 rounding boundary.
    assert found == pytest.approx(alone(recipe), abs=5e-4) and alone(recipe) != pytest.approx(
        alone("none"), abs=1e-3
    )


@only_installed
def test_the_example_on_one_real_rank(run_alone):
    script = Path(__file__).parents[2] / "examples" / "megatron_gpt.py"
    launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    environment = os.environ | {
        "GLOO_SOCKET_IFNAME": "lo",
        "CUDA_VISIBLE_DEVICES": "",
        "OMP_NUM_THREADS": "1",
    }
    output = subprocess.check_output(
        [*launch, script, "--steps", "3", "--recipe", "delayed", "--packed", "--mla"], env=environment
    )
    records = [json.loads(line) for line in output.splitlines()]
    assert [record["step"] for record in records] == [0, 1, 2]
    assert [record["loss"] for record in records] == pytest.approx(
        run_alone("losses_of_the_example", recipe="delayed", packed=True, mla=True)[0], abs=5e-4
    )


@pytest.mark.parametrize(
    ("recipe", "name", "settings"),
    [
        ("delayed", None, {"fp8": "e4m3", "fp8_margin": 1, "fp8_amax_history_len": 2}),
        ("tensorwise", "current", {"fp8_wgrad": False}),
        ("blockwise", "blockwise", {"fp8": "e4m3"}),
        ("mxfp8", "mxfp8", {"fp8": "e4m3"}),
    ],
    ids=["delayed", "no fp8 wgrad", "blockwise", "mxfp8"],
)
@only_installed
def test_the_config_makes_the_recipe(run_alone, recipe, name, settings):
    run_alone("follows_the_oracle", recipe, name, **settings)


def test_refusals(run_alone):
    run_alone("refusals")


@only_installed
def test_sequence_parallelism_gathers_bytes(run):
    assert run("gathers_bytes")[0] == [torch.uint8] * 3


FULL = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}
SELECTIVE = {"recompute_granularity": "selective", "recompute_modules": ["mlp", "core_attn"]}


@only_installed
def test_a_model_that_was_dropped_in_mid_pass_leaves_no_trace(run):
    options = {"tp": 2, "sp": True, "recipe": "delayed", "fp8_amax_history_len": 37, **SMALL}
    assert run("losses_after_an_abandoned_pass", **options) == run("losses", **options)


def test_recompute_changes_no_bit(run):
    options = (
        LAYOUTS["tp2 pp2"] | SMALL | {"recipe": "delayed", "hidden_dropout": 0.1, "attention_dropout": 0.1}
    )
    plain, full, selective = (run("losses", **options, **recompute)[0] for recompute in ({}, FULL, SELECTIVE))
    assert plain == full == selective


def test_a_recomputed_multi_token_prediction_layer_trains(run_alone):
    (plain, names), (full, _) = (
        run_alone("multi_token_prediction", **recompute)[0] for recompute in ({}, FULL)
    )
    for ours, theirs in zip(full, plain, strict=True):
        oracle.assert_close(ours, theirs)
    assert names[:2] == ["mtp.layers.0.eh_proj", "mtp.layers.0.self_attention.linear_proj"]


@pytest.mark.parametrize("recompute", [{}, FULL], ids=["plain", "recomputed"])
def test_one_cast_a_step_and_one_update_a_pass(run, recompute):
    assert run("counts", 2, 2, **SMALL, **recompute) == [({1}, 2 * 2)] * 4


def test_first_and_last_layers_stay_in_high_precision(run):
    assert run("layers_in_fp8") == [{"1"}, {"1"}, set(), set()]


@only_installed
def test_one_log_holds_every_stage(run, tmp_path):
    run("logged", tmp_path)
    parts = ("self_attention.linear_qkv", "self_attention.linear_proj", "mlp.linear_fc1", "mlp.linear_fc2")
    logged = [(record["layer"], record["tensor"]) for record in debug.read_log(tmp_path)]
    names = [f"decoder.layers.{number}.{part}" for number in (1, 2, 3) for part in parts]
    assert sorted(logged) == sorted((name, tensor) for name in names for tensor in ("weight", "gradient"))


def test_scales_under_1f1b_are_those_of_one_stage(run):
    stages, whole = (run("scales_after_a_step", 2, pp, False, **SMALL) for pp in (2, 1))
    whole = whole[0]
    assert (stages[0] | stages[2]).keys() == whole.keys()
    for name, found in (stages[0] | stages[2]).items():
        assert torch.equal(found, whole[name]), name


@pytest.mark.parametrize("tp_only", [False, True])
def test_the_amax_group(run, tp_only):
    found = [
        next(iter(rank.values()))
        for rank in run("scales_after_a_step", 2, 1, True, tp_only_amax_red=tp_only, **SMALL)
    ]
    assert torch.equal(found[0], found[1]) and torch.equal(found[0], found[2]) != tp_only


def test_checkpoints_reshard_and_cross_between_the_specs(run, tmp_path):
    ours, stock = tmp_path / "ours", tmp_path / "stock"
    saved = run("save", ours, True, tp=2, sp=True, recipe="delayed", spec="their attention", **SMALL)[0]
    assert run("load", ours, tp=2, sp=True, recipe="delayed", **SMALL)[0][0] == pytest.approx(
        saved[0], abs=1e-5
    )
    loaded = run("load", ours, tp=2, pp=2, recipe="delayed", spec="unfused", **SMALL)
    for name, found in (loaded[0][1] | loaded[2][1]).items():
        assert torch.equal(found, saved[1].pop(name))
    assert not saved[1] and loaded[0][0] == pytest.approx(saved[0], abs=1e-5)
    assert run("load", ours, tp=4, spec="stock", **SMALL)[0][0] == pytest.approx(saved[0], abs=1e-5)
    saved = run("save", stock, False, tp=4, spec="stock", **GPT2, **SMALL)[0]
    loaded = run("load", stock, tp=2, pp=2, sp=True, recipe="delayed", **GPT2, **SMALL)[0]
    assert loaded == (pytest.approx(saved[0], abs=1e-5), {})


def test_a_layer_spec_builds_what_the_config_asks_for_or_refuses(run_alone):
    run_alone("layer_spec_meets_its_config")


@pytest.mark.parametrize(("sp", "recipe"), [(False, "none"), (True, "none"), (True, "current")])
def test_shared_experts_that_overlap(run, sp, recipe):
    for results in run("shared_experts", sp, recipe):
        for ours, without_overlap, stock in zip(*results, strict=True):
            oracle.assert_close(ours, without_overlap)
            oracle.assert_close(ours, stock, 1e-5 if recipe == "none" else 0.2)


def test_a_custom_recipe(run_alone):
    assert run_alone("casts_of_a_custom_recipe")[0] == {"cast_blocks": 2 * 3 * 2, "gemm": 2 * 3}


def test_delay_wgrad_compute(run_alone):
    run_alone("delayed_weight_gradients")


def test_the_fused_mlp_computes_what_megatrons_does(run_alone):
    fused = {"swiglu", "relu", "squared relu", "fast gelu", "quick geglu", "tanh gelu"}
    assert run_alone("the_fused_mlp_is_megatrons")[0] == fused


def test_the_fused_mlp_waits_for_its_weights(run):
    assert run("losses_with_overlapped_gathers", True) == run("losses_with_overlapped_gathers", False)


@pytest.mark.parametrize("model", [{"rope": True}, {"mla": True}], ids=["grouped", "mla"])
def test_packed_documents_are_those_run_apart(run_alone, model):
    run_alone("attention_runs:packed_and_apart", **model)


def test_a_given_mask_is_never_dropped(run_alone):
    run_alone("attention_runs:masks")


def test_what_only_megatrons_attention_has_is_served_by_it(run_alone):
    run_alone("attention_runs:other_softmax")


def test_bytes_kept_for_backward(run_alone):
    ours, doubled, plain = run_alone("attention_runs:bytes_kept")[0]
    print(f"\nAt 4,096 tokens: {ours / plain:.3f} of plain bf16. At 8,192: {doubled / ours:.3f} times that.")
    assert ours <= 0.70 * plain and doubled <= 2 * ours


def _whole(ranks):
    """(losses, each gradient's norm, the layers in FP8) of the whole model."""
    squares = collections.Counter()
    for _, shares, _ in ranks:
        squares.update(shares)
    return ranks[0][0], {name: square**0.5 for name, square in squares.items()}, ranks[0][2]


@pytest.fixture(scope="module")
def one_rank(run_alone):
    return functools.cache(lambda **model: _whole(run_alone("losses_and_gradients", **model, **SMALL)))


DEEPSEEK = {"mla": True, "mtp_num_layers": 1, "mtp_loss_scaling_factor": 1.0}
TP2_CP2 = {"tp": 2, "cp": 2, "sp": True}
# (model, layout), in an order that reuses the layouts.
SPLITS = {
    "cp4 p2p": ({"rope": True}, {"cp": 4, "cp_comm_type": "p2p"}),
    "cp4 packed": ({"packed": True}, {"cp": 4}),
    "tp2 sp cp2 a2a packed": ({"packed": True, "rope": True}, TP2_CP2 | SELECTIVE | {"cp_comm_type": "a2a"}),
    "tp2 sp cp2 no q rank": ({"mla": True, "q_lora_rank": None, "qk_layernorm": False}, TP2_CP2),
    "tp2 sp cp2 mla mtp packed": (DEEPSEEK | {"packed": True}, TP2_CP2),
    "tp2 cp2 mla mtp": (DEEPSEEK, TP2_CP2 | {"sp": False, "cp_comm_type": "a2a"}),
    "gpt_layer_spec": ({"mtp_num_layers": 1, "qk_layernorm": True}, TP2_CP2 | {"spec": "gpt_layer_spec"}),
    "mla_layer_spec": (DEEPSEEK, TP2_CP2 | {"spec": "mla_layer_spec"}),
}


def test_pipeline_stages_with_split_sequences(run, one_rank):
    model = DEEPSEEK | {"packed": True}
    losses = run("losses", pp=2, cp=2, **model, **SMALL)[0]
    assert losses == pytest.approx(one_rank(**model)[0], abs=1e-5)


@only_installed
def test_a_given_mask_is_not_dropped_under_context_parallelism(run):
    run("attention_runs:masks_of_split_sequences")


@pytest.mark.parametrize("split", SPLITS)
def test_without_fp8_split_sequences_follow_one_rank(run, one_rank, split):
    model, layout = SPLITS[split]
    losses, gradients, _ = _whole(run("losses_and_gradients", **model, **layout, **SMALL))
    assert losses == pytest.approx(one_rank(**model)[0], abs=1e-5)
    assert gradients == pytest.approx(one_rank(**model)[1], rel=1e-5)


@pytest.mark.parametrize(("recipe", "sp"), [("delayed", False), ("tensorwise", True), ("mxfp8", True)])
def test_in_fp8_split_sequences_follow_one_rank(run, one_rank, recipe, sp):
    model, layout = DEEPSEEK | {"packed": True, "recipe": recipe}, TP2_CP2 | FULL | {"sp": sp}
    losses, gradients, in_fp8 = _whole(run("losses_and_gradients", **model, **layout, **SMALL))
    # Only delayed scaling shares its scales between the context-parallel ranks.
    assert losses == pytest.approx(one_rank(**model)[0], abs=5e-4 if recipe == "delayed" else 5e-3)
    assert gradients == pytest.approx(one_rank(**model)[1], rel=0.05)
    layers = ("decoder.layers.0", "decoder.layers.1", "mtp.layers.0")
    assert {f"{layer}.self_attention.linear_{x}_down_proj" for layer in layers for x in ("q", "kv")} < in_fp8


@only_installed
def test_statistics_count_each_token_once(run, run_alone, tmp_path):
    run_alone("attention_runs:statistics", tmp_path / "whole")
    logs = {"sp": TP2_CP2, "no sp": TP2_CP2 | {"sp": False}}
    for name, layout in logs.items():
        run("attention_runs:statistics", tmp_path / name, **layout)
    whole, *splits = (
        {
            (each["layer"], each["tensor"], each["stat"]): each["value"]
            for each in debug.read_log(tmp_path / name)
        }
        for name in ("whole", *logs)
    )
    assert len(whole) == 2 * 7 * 3 and splits == [pytest.approx(whole, rel=1e-4)] * 2


def test_hybrid_model(run, run_alone, folder):
    if folder is None:
        run_alone("attention_runs:no_hybrid_model")
        return
    for model in ({"rope": True}, {"mla": True}):
        run_alone("attention_runs:hybrid_is_gpt", **model)
    model = SMALL | {"spec": "hybrid", "rope": True, "packed": True, "recipe": "delayed"}
    whole = _whole(run_alone("losses_and_gradients", **model))
    losses, _, in_fp8 = _whole(run("losses_and_gradients", **model, **TP2_CP2))
    assert losses == pytest.approx(whole[0], abs=5e-4) and len(in_fp8) == 4


@pytest.mark.parametrize("kind", ["dp_reshardable", "fully_reshardable"])
def test_the_optimizers_checkpoint_resumes_exactly(run, tmp_path, kind):
    options = {"tp": 2, "sp": True, "recipe": "delayed", "mla": kind == "fully_reshardable"}
    expected = run("patch_runs:train_and_save", tmp_path / "step2", kind, **options)
    assert run("patch_runs:resume", tmp_path / "step2", kind, **options) == expected
    assert expected[0][1] == {4}


@pytest.mark.parametrize("kind", ["dp_reshardable", "dp_zero_gather_scatter"])
def test_the_optimizers_checkpoint_resumes_in_bf16(run_alone, tmp_path, kind):
    options = {"recipe": "tensorwise", "bf16": True, "params_dtype": torch.bfloat16, "num_layers": 1}
    expected = run_alone("patch_runs:train_and_save", tmp_path / "step2", kind, **options)
    assert run_alone("patch_runs:resume", tmp_path / "step2", kind, **options) == expected


@pytest.mark.parametrize("model", [{"mla": True}, {"spec": "stock"}], ids=["mla", "stock"])
def test_the_optimizers_checkpoint_reshards(run, run_alone, tmp_path, model):
    losses, steps = run("patch_runs:train_and_save", tmp_path / "step2", "fully_reshardable", tp=2, **model)[
        0
    ]
    resumed = run_alone("patch_runs:resume", tmp_path / "step2", "fully_reshardable", **model)[0]
    assert resumed == (pytest.approx(losses, abs=1e-5), steps)


def test_megatron_still_needs_each_patch(run_alone, folder, tmp_path):
    """Remove a patch once the oldest version that we support works without it."""
    idle = run_alone("patch_runs:idle_patches", tmp_path)[0]
    assert idle == (set() if folder is None else {"_set_main_param_and_optimizer_states"})


MIXTRAL = SMALL | {"num_moe_experts": 4}
QWEN3 = MIXTRAL | {
    "qk_layernorm": True,
    "moe_router_pre_softmax": True,
    "moe_token_dispatcher_type": "allgather",
}
DEEPSEEK_V3 = MIXTRAL | {
    "mla": True,
    "mtp_num_layers": 1,
    "moe_layer_freq": [0, 1],
    "moe_shared_expert_intermediate_size": 64,
    "moe_router_score_function": "sigmoid",
    "moe_router_enable_expert_bias": True,
    "moe_router_num_groups": 2,
    "moe_router_group_topk": 1,
    "moe_router_topk_scaling_factor": 2.5,
}
EP2_ETP2 = {"tp": 2, "sp": True, "expert_model_parallel_size": 2}
EP4 = {"tp": 2, "sp": True, "expert_model_parallel_size": 4, "expert_tensor_parallel_size": 1}


@pytest.mark.parametrize(
    "settings",
    [{}, GPT2, {"moe_apply_probs_on_input": True, "moe_router_topk": 1, "moe_router_pre_softmax": True}],
    ids=["swiglu", "biases and an unfused gelu", "probs on the input"],
)
def test_experts_compute_what_megatrons_own_do(run_alone, settings):
    run_alone("expert_runs:against_sequential_experts", **settings)


def test_all_of_deepseeks_layers_run_in_fp8(run_alone):
    names = run_alone("expert_runs:layers_in_fp8", recipe="blockwise", **DEEPSEEK_V3)[0]
    owners = ["decoder.layers.0.mlp"] + [
        f"{layer}.mlp.{kind}"
        for layer in ("decoder.layers.1", "mtp.layers.0")
        for kind in ("experts", "shared_experts")
    ]
    assert [name for name in names if ".mlp." in name] == [
        f"{owner}.linear_fc{n}" for owner in owners for n in (1, 2)
    ]
    assert len(names) == 10 + 3 * 5 + 1


def test_clipping_counts_each_parameter_once(run, run_alone):
    ((_, count),) = run_alone("expert_runs:squared_norm_of_ones", tied=True)
    for layout in (EP2_ETP2, {"tp": 2, "sp": True, "pp": 2, "expert_tensor_parallel_size": 1}):
        assert [norm for norm, _ in run("expert_runs:squared_norm_of_ones", tied=True, **layout)] == [
            count
        ] * 4


def test_what_experts_refuse(run_alone):
    run_alone("expert_runs:refusals")


@pytest.mark.parametrize(
    ("model", "layout", "recipe", "tolerance"),
    [
        (QWEN3, EP2_ETP2, "none", 1e-5),
        (DEEPSEEK_V3, EP2_ETP2 | {"moe_shared_expert_overlap": True}, "none", 1e-5),
        (MIXTRAL, EP2_ETP2, "delayed", 5e-4),
        (MIXTRAL, EP4, "blockwise", 5e-4),
    ],
    ids=["qwen3", "deepseek", "mixtral delayed", "mixtral ep4 blockwise"],
)
def test_experts_in_every_layout_follow_one_rank(run, run_alone, model, layout, recipe, tolerance):
    whole = _whole(run_alone("losses_and_gradients", recipe=recipe, **model))
    losses, gradients, _ = _whole(run("losses_and_gradients", recipe=recipe, **model | layout))
    assert losses == pytest.approx(whole[0], abs=tolerance) and losses[2] < losses[0] - 0.1
    assert gradients == pytest.approx(whole[1], rel=1e-5 if recipe == "none" else 0.01)


def test_a_hybrid_model_with_experts(run_alone, folder):
    if folder is None:
        pytest.skip("megatron-core 0.16 has no HybridModel")
    names = run_alone("expert_runs:layers_in_fp8", spec="hybrid", recipe="delayed", **MIXTRAL)[0]
    assert names[-2:] == [f"decoder.layers.1.mlp.experts.linear_fc{number}" for number in (1, 2)]


def test_recomputed_experts_change_no_bit(run_alone):
    options = MIXTRAL | {"recipe": "delayed", "moe_shared_expert_intermediate_size": 64, "steps": 2}
    selective = SELECTIVE | {"recompute_modules": ["moe"]}
    plain, *recomputed = (run_alone("losses", **options, **recompute) for recompute in ({}, FULL, selective))
    assert recomputed == [plain, plain]


@pytest.mark.parametrize(
    ("recipe", "layout"), [("blockwise", EP4), ("mxfp8", EP2_ETP2)], ids=["ep4", "ep2 etp2"]
)
def test_the_fp8_dispatch(run, recipe, layout):
    plain, in_fp8 = (
        run("expert_runs:dispatched", spec, recipe=recipe, **layout) for spec in ("ours", "fp8 dispatch")
    )
    for (results, wgrads, sent, casts), expected in zip(in_fp8, plain, strict=True):
        assert all(torch.equal(a, b) for a, b in zip(results, expected[0], strict=True))
        for ours, theirs in zip(wgrads, expected[1], strict=True):
            # wgrad's operands are cast from FP8 values, so the smallest are rounded twice.
            oracle.assert_close(ours, theirs, 1e-3)
        assert sent <= 0.78 * expected[2] and casts == expected[3] - 2


def test_the_recomputed_fp8_dispatch_with_ranks_that_get_no_token(run):
    options = EP2_ETP2 | SELECTIVE | {"recompute_modules": ["moe"], "recipe": "blockwise"}
    plain, in_fp8 = (run("expert_runs:one_sided", spec, **options) for spec in ("ours", "fp8 dispatch"))
    for found, expected in zip(in_fp8, plain, strict=True):
        assert all(torch.equal(a, b) for a, b in zip(found[:3], expected[:3], strict=True))
        for ours, theirs in zip(found[3:], expected[3:], strict=True):
            oracle.assert_close(ours, theirs, 1e-3)
    assert [bool(found[-1].any()) for found in in_fp8] == [True, True, False, False]


@pytest.mark.parametrize(
    ("folder", "singleton"), [("installed", True), ("newest", False)], indirect=["folder"]
)
def test_checkpoints_of_experts_reshard_and_cross_to_sequential_experts(run, run_alone, tmp_path, singleton):
    ours, stock = tmp_path / "ours", tmp_path / "stock"
    saved = run("expert_runs:save", ours, singleton, recipe="delayed", **EP2_ETP2)
    loss, scales = saved[0][0], saved[0][1] | saved[2][1]
    assert len(scales) == 8 and len({str(values) for values in scales.values()}) == 8
    assert run_alone("expert_runs:load", ours, singleton, recipe="delayed")[0] == (
        pytest.approx(loss, abs=1e-5),
        scales,
    )
    assert run_alone("expert_runs:load", ours, singleton, spec="stock")[0][0] == pytest.approx(loss, abs=1e-5)
    loss = run_alone("expert_runs:save", stock, singleton, spec="stock")[0][0]
    assert run("expert_runs:load", stock, singleton, recipe="delayed", **EP2_ETP2)[0] == (
        pytest.approx(loss, abs=1e-5),
        {},
    )


def test_the_optimizers_checkpoint_of_experts_reshards(run, tmp_path):
    options = {"kind": "fully_reshardable", "num_moe_experts": 4, "num_layers": 1}
    losses, steps = run("patch_runs:train_and_save", tmp_path / "step2", **options, **EP2_ETP2)[0]
    resumed = run("patch_runs:resume", tmp_path / "step2", **options, **EP4)[0]
    assert resumed == (pytest.approx(losses, abs=1e-5), steps)
