"""Config files, overrides, layouts and everything else that is refused before a rank starts."""

import os
import re
from pathlib import Path

import pytest
import torch

import distfp8
from distfp8 import cli
from distfp8.config_files import ConfigError
from distfp8.recipe import (
    DelayedScaling,
    Float8BlockScaling,
    Float8CurrentScaling,
    Float8RowwiseScaling,
    Format,
    MXFP8BlockScaling,
)
from distfp8.train.config.arguments import KEYS, parse_config
from distfp8.train.config.fp8 import build_recipe
from distfp8.train.config.schema import Config, OptimConfig
from distfp8.train.launch import launcher
from distfp8.train.model.gpt import GPT, Sharding
from distfp8.train.model.optimizer import learning_rate
from distfp8.train.preflight import preflight
from distfp8.train.run.outputs import start_logs

ROOT = Path(__file__).parents[2]
LLAMA = str(ROOT / "configs/train/llama3_8b.yaml")


@pytest.fixture
def started(monkeypatch, tmp_path):
    """What the command would hand to torchrun."""
    launches = []
    monkeypatch.setattr(launcher, "_torchrun", lambda n, args, _: launches.append((n, parse_config(args))))
    monkeypatch.chdir(tmp_path)
    return launches


@pytest.fixture
def gpus(monkeypatch):
    def pretend(count, fp8=(True, "")):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: count > 0)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: count)
        monkeypatch.setattr(distfp8, "is_fp8_available", lambda return_reason: fp8)

    pretend(0)
    return pretend


def test_tiny_yaml_is_the_defaults():
    assert parse_config([str(ROOT / "configs/train/tiny.yaml")]) == parse_config([]) == Config()


@pytest.mark.parametrize("ranks", [8, 16, 64])
def test_llama_config_is_valid_for_its_layout(ranks, gpus):
    gpus(8)
    preflight(parse_config([LLAMA]), ranks, 8)


def test_llama_config_has_llamas_size_and_room_for_activations():
    config = parse_config([LLAMA])
    with torch.device("meta"):
        model = GPT(config.model, config.train.seq_len, Sharding())
    size = sum(parameter.numel() for parameter in model.parameters())
    assert size == 8_030_261_248
    # Weights, gradients and two moments in fp32, and two FP8 copies of the weights.
    assert size / config.parallel.tp * 18 < 40e9


def test_the_smollm2_config_has_the_scales_of_its_export():
    config = parse_config([str(ROOT / "configs/train/smollm2.yaml")])
    assert build_recipe(config.fp8) == Float8RowwiseScaling(use_power_2_scales=False)


def test_the_manual_lists_every_key():
    rows = re.findall(r"^\| `([a-z0-9_.]+)` \|", (ROOT / "docs/training.md").read_text(), re.MULTILINE)
    assert set(KEYS) <= set(rows)
    assert {row for row in rows if row.split(".")[0] in {key.split(".")[0] for key in KEYS}} - set(
        KEYS
    ) == set()


def test_overrides_replace_the_file_and_each_other(tmp_path):
    file = tmp_path / "a=b.yaml"
    file.write_text("optim: {lr: 3e-4, beta1: '0.8'}\ntrain:\n  steps: 7\nfp8.recipe: Current\neval:\n")
    config = parse_config([str(file), "train.steps=8", "train.steps=1e3", "parallel.sequence_parallel=No"])
    assert (config.optim.lr, config.optim.beta1, config.train.steps) == (3e-4, 0.8, 1000)
    assert type(config.train.steps) is int
    assert (config.fp8.recipe, config.parallel.sequence_parallel) == ("current", False)


def test_a_file_as_people_write_it_gives_the_clean_files_config(tmp_path):
    text = (
        "often: &often {every: '20'}\nrate: &rate 3E-4\neval: *often\ncheckpoint: {<<: *often, keep: 1_0}\n"
        "optim: {lr: *rate}\nfp8: {recipe: ' MXFP8', cache_quantized_input: 'Yes'}\nparallel: {fsdp: TRUE}\n"
    )
    (tmp_path / "c.yaml").write_text(text, encoding="utf-16", newline="\r\n")
    clean = (
        "eval.every=20 checkpoint.every=20 checkpoint.keep=10 optim.lr=0.0003 fp8.recipe=mxfp8 "
        "fp8.cache_quantized_input=true parallel.fsdp=true"
    )
    assert parse_config([str(tmp_path / "c.yaml")]) == parse_config(clean.split())


def test_text_on_the_command_line_stays_as_typed():
    config = parse_config(["out_dir=007", "data.path=a: b #c=d.txt", f"train.seed={2**62 + 1}"])
    assert (config.out_dir, config.data.path, config.train.seed) == ("007", ("a: b #c=d.txt",), 2**62 + 1)
    assert parse_config(["data.path=[a.txt, é b.txt]"]).data.path == ("a.txt", "é b.txt")
    assert parse_config(["debug.config=none"]).debug.config is None
    assert parse_config(["debug.config=Default"]) == Config()


@pytest.mark.parametrize(
    "name", ["1e3", "1,000", "nUll ", "9.41\u202fAM \U0001f600", "caf\udce9", "[a] #b\n"], ids=ascii
)
def test_any_file_name_reaches_the_ranks_and_the_resolved_config(name, started, gpus):
    Path(name).write_text("some text " * 500)
    assert cli.main(["train", f"data.path={name}"]) == 0
    ((_, config),) = started
    assert config.data.path == (name,)
    start_logs(Path(), config, 0, is_new=True)
    assert parse_config(["resolved_config.yaml"]) == config


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "train:\n  seed: 1\n  stepz: 3\n",
            r"c.yaml:3: unknown key 'train.stepz'; did you mean 'train.steps'",
        ),
        ("trian:\n  steps: 3\n", r"c.yaml:1: unknown section 'trian'; did you mean 'train'"),
        ("train:\n  steps: true\n", r"c.yaml:2: train.steps must be a whole number, not True"),
        ("train:\n  steps: {a: 1}\n", r"c.yaml:2: train.steps must be a whole number"),
        ("train: 3\n", r"c.yaml:1: train is a section"),
        ("train: {steps: 3}\ntrain.steps: 4\n", r"c.yaml:2: train.steps is given twice"),
        ("data:\n  path: [a.txt, 3]\n", r"c.yaml:2: data.path must be a path or a list of paths"),
        ("out_dir: 2026\n", r"c.yaml:1: out_dir must be a path in quotes"),
        ("fp8:\n  recipe:\n", r"c.yaml:2: fp8.recipe must be one of none, .*, not empty"),
        ("data:\n  path:\n", r"c.yaml:2: data.path must be .*, not empty"),
        ("train:\n  steps: '010'\n", r"c.yaml:2: train.steps must be a whole number in plain digits"),
        ("# to do\n", r"c.yaml sets nothing"),
        ("out_dir: [a]\n", r"c.yaml:1: out_dir must be a path"),
    ],
)
def test_mistakes_in_a_file_name_their_line(text, message, tmp_path):
    (tmp_path / "c.yaml").write_text(text)
    with pytest.raises(ConfigError, match=message):
        parse_config([str(tmp_path / "c.yaml")])


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("out_dir=s3://bucket/run", "not the URL s3://bucket/run"),
        pytest.param("out_dir=" + "a" * 300, "File name too long", id="long name"),
        ("steps=3", "unknown key 'steps'; did you mean 'train.steps'"),
        ("train.steps=2.5", "train.steps must be a whole number in plain digits, not '2.5'"),
        ("train.steps=1.000", "train.steps must be a whole number in plain digits"),
        ("optim.lr=0,001", "optim.lr must be a finite number in plain digits"),
        ("data.path=", "data.path must be a path or none, not empty"),
        ("out_dir=", "out_dir must be a path or none, not empty"),
        ("parallel.timeout=0", "parallel.timeout must be at least 1"),
        ("train.steps=0", "train.steps must be at least 1"),
        ("optim.lr=nan", "optim.lr must be a finite number"),
        ("optim.lr=0", "optim.lr must be above 0"),
        ("optim.beta2=1", "optim.beta2 must be at least 0 and below 1"),
        ("parallel.sequence_parallel=maybe", "must be true or false"),
        ("fp8.recipe=fp4", "fp8.recipe must be one of none, delayed, current"),
        ("fp8.recipe=current fp8.margin=1", "fp8.margin has no effect with fp8.recipe=current"),
        ("fp8.recipe=none fp8.format=e4m3", "fp8.format has no effect with fp8.recipe=none"),
        ("fp8.high_precision_wgrad=true", "fp8.high_precision_wgrad has no effect with fp8.recipe=delayed"),
        ("fp8.recipe=mxfp8 fp8.power_of_two_scales=false", "MXFP8 has no other scales"),
        ("fp8.recipe=none fp8.stochastic_wgrad=true", "fp8.stochastic_wgrad has no effect"),
        ("fp8.power_of_two_scales=2", "must be true, false or auto"),
        ("fp8.all_gather=true", "fp8.all_gather needs parallel.fsdp=true"),
        ("fp8.recipe=none fp8.all_gather=true parallel.fsdp=true", "fp8.all_gather has no effect"),
        ("train.params_dtype=bf16 train.dtype=fp32", "params_dtype=bf16 needs train.dtype=bf16"),
        ("optim.master_weights=false", "master_weights=false needs train.params_dtype=bf16"),
        ("optim.fp8_weights=rowwise parallel.fsdp=true", "fp8_weights needs .* fp8.all_gather"),
        ("checkpoint.keep=5", "checkpoint.keep has no effect with checkpoint.every=0"),
        ("parallel.pipelined=true", "parallel.pipelined needs parallel.tp above 1"),
        ("parallel.tp=2 parallel.sequence_parallel=no parallel.fp8_reduce_scatter=yes", "scatter needs"),
        ("parallel.tp=2 fp8.recipe=none parallel.fp8_reduce_scatter=yes", "scatter has no effect"),
        ("missing.yaml", "cannot read missing.yaml"),
        ("train.steps=3 late.yaml", "a config file must come first"),
        ("--nproc 3 parallel.tp=2", "parallel.tp=2 must divide the number of ranks, which is 3"),
        ("--nproc 3", "train.global_batch_size=16 must be a multiple of the data-parallel size, 3"),
        ("parallel.tp=8", "model.num_kv_heads=4 must be a multiple of parallel.tp=8"),
        ("parallel.tp=2 model.vocab_size=50257", "model.vocab_size=50257 .* raise it to 50258"),
        ("parallel.tp=2 model.ffn_hidden_size=33", "model.ffn_hidden_size=33 must be a multiple"),
        ("parallel.tp=2 train.seq_len=33", "train.seq_len=33 .* under sequence parallelism"),
        ("model.num_heads=12", "model.hidden_size=128 must be a multiple of model.num_heads=12"),
        ("model.num_kv_heads=3", "model.num_heads=8 must be a multiple of model.num_kv_heads=3"),
        ("model.hidden_size=24", "RoPE needs an even"),
        ("model.kv_channels=7", "RoPE needs an even model.kv_channels"),
        ("model.qkv_bias=true model.qk_norm=true", "no architecture of an export has both"),
        ("data.val_path=a.txt eval.every=0", "data.val_path has no effect with eval.every=0"),
        ("data.val_path=a.txt data.val_fraction=0.1", "data.val_fraction has no effect"),
        ("data.text_field=", "data.text_field must be a field's name or none"),
        ("model.vocab_size=64", "token id .* outside the vocabulary"),
        ("data.path=missing.txt", "data.path: cannot read missing.txt: No such file"),
        ("debug.config=missing.yaml", "missing.yaml"),
        ("debug.config=debug.yaml", "LogNothing"),
        ("device=cuda", "device=cuda, but torch sees no GPU"),
        ("out_dir=used", "out_dir used already holds a run's metrics.jsonl"),
        ("out_dir=debug.yaml/run", "debug.yaml is not a writable folder"),
    ],
)
def test_refusals_are_one_line_and_start_nothing(words, message, started, gpus, capsys):
    Path("used").mkdir()
    Path("used/metrics.jsonl").touch()
    Path("debug.yaml").write_text(
        "a: {enabled: true, layers: {layer_types: [all]}, transformer_engine: {LogNothing: {enabled: true}}}"
    )
    assert cli.main(["train", *words.split()]) == 2
    assert re.fullmatch(f"distfp8 train: .*{message}.*\n", capsys.readouterr().err)
    assert not started and not Path("runs").exists()


@pytest.mark.parametrize(
    ("count", "words", "ranks", "tp"),
    [
        (0, "", 1, 1),
        (0, "--prefer-tp 2", 2, 2),
        (0, "--prefer-tp 2 --nproc 1", 1, 1),
        (0, "--prefer-tp 2 train.steps=1 --nproc 4 train.seed=1", 4, 2),
        (0, "--prefer-tp 2 parallel.tp=4", 4, 4),
        (0, "--prefer-tp 2 parallel.tp=1", 1, 1),
        (1, "--prefer-tp 2", 1, 1),
        (1, "--prefer-tp 2 device=cpu", 2, 2),
        (3, "--prefer-tp 2", 2, 2),
        (6, "--prefer-tp 2", 4, 2),
        (8, "--prefer-tp 2", 8, 2),
        (8, "--prefer-tp 2 LLAMA", 8, 4),
        (8, "", 8, 1),
    ],
)
def test_layout_fits_the_machine_and_the_user_wins(count, words, ranks, tp, started, gpus):
    gpus(count)
    assert cli.main(["train", *(LLAMA if word == "LLAMA" else word for word in words.split())]) == 0
    assert [(nproc, config.parallel.tp) for nproc, config in started] == [(ranks, tp)]


def test_gpus_that_cannot_do_the_job_are_refused(started, gpus, capsys, monkeypatch):
    gpus(1)
    assert cli.main(["train", "--nproc", "2"]) == 2
    assert "2 ranks need a GPU each, but this machine has 1" in capsys.readouterr().err
    gpus(1, fp8=(False, "it is too old"))
    assert cli.main(["train"]) == cli.main(["train", "fp8.recipe=none"]) == 2
    assert capsys.readouterr().err.count("it is too old. Set DISTFP8_BACKEND=reference") == 2
    assert not started
    monkeypatch.setenv("DISTFP8_BACKEND", "reference")
    assert cli.main(["train"]) == 0


def test_the_ranks_get_what_the_launcher_read_from_a_pipe(started, gpus):
    Path("é 'a' #1.txt").write_text("some text " * 200)
    text = (
        "out_dir: 'run: ü'\ndata.path: [\"é 'a' #1.txt\"]\noptim: {lr: 3e-7}\ndebug: {config: None}\n"
        "fp8: {warm_start: no, power_of_two_scales: AUTO}"
    )
    Path("c.yaml").write_text(text)
    reader, writer = os.pipe()
    with open(reader), open(writer, "w") as pipe:
        pipe.write(text)
        pipe.close()
        assert cli.main(["train", f"/dev/fd/{reader}"]) == 0
    assert started == [(1, parse_config(["c.yaml"]))]


def test_restarts_are_refused_where_they_would_begin_anew(started, gpus, monkeypatch, capsys):
    monkeypatch.setenv("PET_MAX_RESTARTS", "2")
    for words in (["out_dir=run"], ["checkpoint.every=5"]):
        assert cli.main(["train", *words]) == 2
        assert "--max-restarts needs out_dir and checkpoint.every" in capsys.readouterr().err
    assert cli.main(["train", "out_dir=run", "checkpoint.every=5"]) == 0


def test_unknown_flags_are_refused(started, capsys):
    with pytest.raises(SystemExit, match="2"):
        cli.main(["train", "--steps", "3"])
    assert "unrecognized arguments: --steps; a setting is written key=value" in capsys.readouterr().err


def test_every_fp8_key_reaches_the_recipe():
    def recipe(words):
        return build_recipe(parse_config([f"fp8.{word}" for word in words.split()]).fp8)

    assert recipe("recipe=none") is None
    assert recipe("recipe=current format=e4m3") == Float8CurrentScaling(fp8_format=Format.E4M3)
    assert recipe("recipe=current power_of_two_scales=yes") == Float8CurrentScaling(use_power_2_scales=True)
    assert recipe("power_of_two_scales=true") == DelayedScaling(warm_start=True, use_power_2_scales=True)
    assert recipe("recipe=rowwise power_of_two_scales=Auto") == Float8RowwiseScaling()
    assert recipe(
        "recipe=rowwise high_precision_wgrad=true power_of_two_scales=false format=hybrid"
    ) == Float8RowwiseScaling(True, use_power_2_scales=False, fp8_format=Format.HYBRID)
    assert recipe("recipe=blockwise") == Float8BlockScaling(fp8_format=Format.E4M3, use_f32_scales=False)
    assert recipe("recipe=blockwise power_of_two_scales=false") == Float8BlockScaling(use_f32_scales=True)
    assert recipe("recipe=mxfp8 power_of_two_scales=true") == MXFP8BlockScaling(fp8_format=Format.E4M3)
    assert recipe("recipe=mxfp8 stochastic_wgrad=true") == MXFP8BlockScaling(stochastic_wgrad=True)
    assert recipe("") == DelayedScaling(warm_start=True)
    assert recipe(
        "format=e4m3 margin=2 amax_history_len=5 amax_compute_algo=most_recent warm_start=false"
    ) == DelayedScaling(margin=2, fp8_format=Format.E4M3, amax_history_len=5, amax_compute_algo="most_recent")


def test_learning_rate_warms_up_and_decays():
    optim = OptimConfig(lr=1.0, warmup_steps=2, final_lr_ratio=0.2)
    assert [learning_rate(optim, step, 5) for step in range(5)] == pytest.approx([0.5, 1, 0.8, 0.4, 0.2])
    assert [learning_rate(optim, step, 2) for step in range(2)] == [0.5, 1]
