import re
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import distfp8
from debugging import debugging, logged, section
from distfp8 import debug
from distfp8.config_files import ConfigError
from distfp8.debug.layer_rules import edited
from distfp8.debug.rules import Watch
from distfp8.debug.sections import load_config
from distfp8.recipe import DelayedScaling
from layers import step

EXAMPLES = sorted((Path(__file__).parents[2] / "configs" / "debug").glob("*.yaml"))
NAMES = ["blocks.0.fc1", "gpt2.1.fc2", "blocks.10.fc1", "blocks.5.experts.2.fc12", "lm_head"]


@pytest.mark.parametrize(
    ("layers", "selected"),
    [
        ({"exact_layer_names": ["gpt2.1.fc2", "lm"]}, [1]),
        ({"exact_layer_names": "lm_head"}, [4]),
        ({"layer_name_regex_pattern": "fc1"}, [0, 2, 3]),
        ({"layer_name_regex_pattern": r"blocks\.[0-3]\..*\d$"}, [0]),
        ({"layer_types": ["fc2", "head"]}, [1, 4]),
        ({"layer_types": "fc2"}, [1]),
        ({"layer_type": ["fc2"]}, [1]),
        ({"layer_types": []}, []),
        ({"layer_types": ["all"]}, [0, 1, 2, 3, 4]),
        ({"layer_numbers": [0, "4-6"]}, [0, 3]),
        ({"layer_numbers": 1}, [1]),
        ({"layer_numbers": [2]}, []),
        ({"layer_numbers": "all"}, [0, 1, 2, 3, 4]),
        ({"layer_numbers": ["1-10"], "layer_types": ["fc1"]}, [2, 3]),
    ],
)
def test_selectors(layers, selected):
    (loaded,) = load_config({"s": section(layers)})
    assert [index for index, name in enumerate(NAMES) if loaded.selects(name)] == selected


@pytest.mark.parametrize(
    ("settings", "slots"),
    [
        ({"gemms": ["dgrad"], "tensors": ["weight", "activation"]}, {"dgrad weight"}),
        ({"gemms": "wgrad", "tensors": "activation"}, {"wgrad activation"}),
        ({"gemms": [], "tensors": ["weight"]}, set()),
        ({"gemms": ["fprop"], "tensors_struct": []}, set()),
        (
            {"gemms": ["fprop", "dgrad"], "tensors_struct": [{"tensor": "weight"}]},
            {"fprop weight", "dgrad weight"},
        ),
        (
            {
                "tensors": ["gradient"],
                "gemms_struct": [{"gemm": "dgrad"}, {"gemm": "fprop", "tensors": ["weight"]}],
            },
            {"dgrad gradient", "fprop weight"},
        ),
        (
            {"gemms_struct": [{"gemm": "wgrad", "tensors_struct": [{"tensor": "gradient", "margin": 0}]}]},
            {"wgrad gradient"},
        ),
    ],
)
def test_gemms_and_tensors(settings, slots):
    (loaded,) = load_config({"s": section(PerTensorScaling=settings)})
    assert {f"{rule.gemm} {rule.tensor}" for rule in loaded.rules} == slots


def test_inner_settings_override_outer_ones():
    struct = [
        {
            "gemm": "fprop",
            "quant_format": "FP8E5M2",
            "tensors_struct": [{"tensor": "weight", "quant_format": "e4m3"}, {"tensor": "output"}],
        }
    ]
    (loaded,) = load_config({"s": section(FakeQuant={"quant_format": "FP8E4M3", "gemms_struct": struct})})
    assert not any(isinstance(rule, Watch) for rule in loaded.rules)
    plan = edited(distfp8.quantization.plan.HIGH_PRECISION, loaded.rules, None).fprop
    assert (plan.left, plan.right.dtype, plan.result.dtype) == (None, torch.float8_e4m3fn, torch.float8_e5m2)


def steps_logged(tmp_path, *sections, **features):
    layer, steps = distfp8.Linear(4, 4, name="fc"), {}
    with debugging(tmp_path, *sections, **features):
        for _ in range(16):
            step(layer, torch.ones(1, 4), torch.ones(1, 4), DelayedScaling())
            debug.step()
    for number, _, tensor, stat in logged(tmp_path):
        steps.setdefault(f"{tensor} {stat}", []).append(number)
    return steps


@pytest.mark.parametrize(
    ("schedule", "steps"),
    [
        ({"start_step": 3, "end_step": 8, "freq": 4}, [4, 8]),
        ({"start_step": 13, "end_step": -1}, [13, 14, 15]),
        ({"start_end_list": [[1, 2], [9, 12]], "freq": "2"}, [2, 10, 12]),
        ({"start_end_list": [], "end_step": 0}, [0]),
    ],
)
def test_schedules(tmp_path, schedule, steps):
    found = steps_logged(tmp_path, LogTensorStats={"tensors": "weight", "stats": "max", **schedule})
    assert found == {"weight max": steps}


def test_each_feature_keeps_its_own_schedule(tmp_path):
    struct = [{"tensor": "weight"}, {"tensor": "output", "freq": 7, "stats": ["min"]}]
    assert steps_logged(
        tmp_path,
        section(LogTensorStats={"tensors": ["weight"], "stats": ["max", "std"], "freq": 10}),
        LogTensorStats={"tensors_struct": struct, "stats": ["max"], "freq": 3},
        LogFp8TensorStats={"tensors": ["weight"], "stats": ["underflows"], "freq": 5},
    ) == {
        "weight max": [0, 3, 6, 9, 10, 12, 15],
        "weight std": [0, 10],
        "weight underflows%": [0, 5, 10, 15],
        "output min": [0, 7, 14],
    }


GOOD = """\
stats:
  enabled: true
  layers:
    layer_types: [fc]
  transformer_engine:
    LogTensorStats:
      enabled: true
      tensors: [activation]
      stats: [max]
      freq: 10
"""


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("LogTensorStats", "LogTensorStat", ":6: .*did you mean 'LogTensorStats'"),
        ("[activation]", "[gradients]", ":8: .*unknown tensor 'gradients'; did you mean 'gradient'"),
        ("[max]", "[l2norm]", ":9: .*did you mean 'l2_norm'"),
        ("[max]", "[mse]", ":9: .*LogFp8TensorStats"),
        ("[max]", "[{max_blockwise_dynamic_range: {dims: 3}}]", ":9: .*dims must be 1 or 2"),
        ("[activation]", "", ":8: .*write \\[\\]"),
        ("freq: 10", "frequency: 10", ":10: .*did you mean 'freq'"),
        ("freq: 10", "freq: 0", ":10: .*at least 1"),
        ("freq: 10", "start_end_list: [3, 5]", ":10: .*pairs"),
        ("freq: 10", "start_end_list: [[5, 3]]", ":10: .*before they start"),
        ("freq: 10", "stats: [min]", ":10: .*twice"),
        ("      freq", "\tfreq", ":10: .*tab"),
        ("layer_types", "layer_typs", ":4: .*did you mean 'layer_types'"),
        ("layer_types: [fc]", "layer_name_regex_pattern: '('", ":4: .*not a regular expression"),
        ("layer_types: [fc]", "layer_numbers: [a]", ":4: .*ranges"),
        ("transformer_engine", "transformer-engine", ":5: .*did you mean 'transformer_engine'"),
        ("  enabled: true\n  layers", "  layers", ":2: stats: 'enabled' is missing"),
        ("      enabled: true\n", "", ":7: .*'enabled' is missing"),
        ("      enabled: true", "      enabled: maybe", ":7: .*true or false"),
        ("      stats: [max]\n", "", ":7: .*'stats' is missing"),
        ("  layers:\n    layer_types: [fc]\n", "", ":2: .*'layers' is missing"),
    ],
)
def test_errors_name_the_file_and_line(tmp_path, old, new, message):
    path = tmp_path / "debug.yaml"
    path.write_text(GOOD.replace(old, new))
    with pytest.raises(ConfigError, match=re.escape(str(path)) + message):
        debug.initialize(path, log_dir=tmp_path / "log")
    assert not (tmp_path / "log").exists()


@pytest.mark.parametrize(
    ("features", "message"),
    [
        ({"FakeQuant": {"gemms": "fprop", "tensors": "weight"}}, "'quant_format' is missing"),
        ({"FakeQuant": {"gemms": "fprop", "tensors": "weight", "quant_format": "FP8E4M4"}}, "mean 'FP8E4M3'"),
        (
            {"FakeQuant": {"gemms": "fprop", "tensors": "weight", "quant_format": "MXFP8E4M3", "margin": 1}},
            "MXFP8E4M3 has no margin",
        ),
        ({"PerTensorScaling": {"gemms": "fprop"}}, "'tensors' or 'tensors_struct' is missing"),
        ({"PerTensorScaling": {"gemms": "fprop", "tensors": "output"}}, "unknown tensor 'output'"),
        ({"DisableFP8GEMM": {"gemms": "fprop", "freq": 2}}, "unknown key 'freq'"),
        ({"DisableFP8GEMM": {"gemms": "grad"}}, "unknown gemm"),
        ({"DisableFP8GEMM": {"gemms_struct": [{"gemm": "fprop", "enabled": True}]}}, "unknown key 'enabled'"),
        ({"DisableFP8GEMM": {"gemms_struct": [None]}}, "key: value"),
        ({"LogFp8TensorStats": {"tensors": "weight", "stats": "mxfp8_msee"}}, "mean 'mxfp8_mse'"),
        (
            {
                "PerTensorScaling": {"gemms": "fprop", "tensors": "weight"},
                "FakeQuant": {"gemms": "fprop", "tensors": "weight", "quant_format": "E4M3"},
            },
            "weight of fprop .* already changed",
        ),
    ],
)
def test_feature_settings_are_checked_at_load(features, message):
    with pytest.raises(ConfigError, match=message):
        load_config({"s": section(**features)})


def test_a_missing_file_is_an_error(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"nowhere\.yaml"):
        debug.initialize(tmp_path / "nowhere.yaml")


def test_what_is_disabled_is_not_checked():
    off = {"a": {"enabled": False, "nonsense": 1}, "b": section(FakeQuant={"enabled": False, "nonsense": 1})}
    assert [loaded.rules for loaded in load_config(off)] == [()]


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (section({"exact_layer_names": ["a"], "layer_types": ["b"]}), "layer_types has no effect"),
        (section({"layer_types": ["a"], "layer_number": [1]}), "did you mean 'layer_numbers'"),
        (section(DisableFP8GEMM={"gemms": [], "gemms_struct": []}), "gemms has no effect"),
        (section(DisableFP8GEMM={"gemms_struct": [{"gemm": "fprop"}] * 2}), "listed twice"),
        (
            section(LogTensorStats={"gemms": "fprop", "tensors": "weight", "stats": "max"}),
            "gemms has no effect",
        ),
        (section(DumpTensors={"tensors": "weight"}), "nothing of weight is dumped"),
        ({**section(), "transformer_engine": {"DisableFP8Layer": None}}, "is off"),
    ],
)
def test_settings_without_effect_are_accepted_with_a_warning(config, message):
    with pytest.warns(UserWarning, match=message):
        load_config({"s": config})


def test_two_sections_may_not_change_one_operand(tmp_path):
    change = {"PerTensorScaling": {"gemms": "fprop", "tensors": "weight"}}
    with debugging(
        tmp_path, section({"layer_types": "a"}, **change), section({"layer_types": "b"}, **change)
    ):
        with distfp8.autocast():
            distfp8.Linear(4, 4, name="a")(torch.ones(1, 4))
        with pytest.raises(ConfigError, match=r"s1\..*in layer ab is already changed by s0\."):
            distfp8.Linear(4, 4, name="ab")(torch.ones(1, 4))


def _unmatched(log_dir):
    rank = dist.get_rank() if dist.is_initialized() else 1
    never_run = distfp8.Linear(4, 4, name=f"on rank {rank}")
    sections = [section({"layer_types": [part]}, DisableFP8Layer={}) for part in ("on rank 1", "self_attn")]
    with debugging(log_dir, *sections), pytest.MonkeyPatch.context() as patch:
        warned = []
        patch.setattr("warnings.warn", lambda message, **_: warned.append(message.split(" (")[0]))
        debug.step()
        debug.step()
    return never_run and warned


def test_a_section_that_matches_no_layer_on_any_rank_is_a_warning(ranks, tmp_path):
    assert _unmatched(tmp_path) == ["s1: this section matched no layer"]
    assert ranks(2).run(_unmatched, tmp_path) == [["s1: this section matched no layer"], []]


def test_unnamed_layers_take_their_paths():
    blocks = torch.nn.ModuleList(torch.nn.ModuleDict({"fc": distfp8.Linear(4, 4)}) for _ in range(2))
    model = torch.nn.ModuleDict({"blocks": blocks, "head": distfp8.Linear(4, 4, name="lm_head")})
    blocks[1].layer_number = 7
    assert re.fullmatch(r"Layer_\d+", blocks[0].fc.name)
    debug.infer_and_assign_layer_names(model)
    assert [blocks[0].fc.name, blocks[1].fc.name, model.head.name] == [
        "model.blocks.0.fc",
        "model.blocks.7.fc",
        "lm_head",
    ]


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.stem)
@pytest.mark.filterwarnings("error")
def test_the_examples_load_and_run(tmp_path, path):
    names = ["self_attention.proj", "layernorm_mlp.fc1", "layernorm_mlp.fc2"]
    model = torch.nn.Sequential(*(distfp8.Linear(4, 4, name=f"layers.0.{name}") for name in names))
    x = torch.randn(3, 4, requires_grad=True)

    def run():
        with distfp8.autocast():
            y = model(x * 600)
        return torch.cat([y, *torch.autograd.grad(y.square().sum(), (x, model[2].weight))])

    state, plain = {key: value.clone() for key, value in model.state_dict().items()}, run()
    model.load_state_dict(state)
    debug.initialize(path, log_dir=tmp_path)
    try:
        changed = not torch.equal(run(), plain)
        debug.step()
    finally:
        debug.end_debug()
    assert changed != bool(logged(tmp_path) or list(tmp_path.rglob("*.pt")))


def test_there_is_an_example_of_each_feature():
    text = "".join(path.read_text() for path in EXAMPLES)
    changing = ["DisableFP8GEMM", "DisableFP8Layer", "PerTensorScaling", "FakeQuant"]
    for feature in [*changing, "LogTensorStats", "LogFp8TensorStats", "DumpTensors"]:
        assert f"{feature}:" in text
