"""Models in from transformers or an earlier run, and out again through `distfp8 export`."""

import copy
import json
import re
import shlex
import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch

from distfp8 import cli
from distfp8.train.data.corpus import Corpus
from distfp8.train.launch import launcher
from distfp8.train.pretrained.stored_weights import StoredWeights
from distfp8.train.resolve import resolve_config
from pretrained_models import MODELS, TEXT, loss_of, save_model, tokenizer, transformers
from training_runs import config_of, files, log, run

safetensors = pytest.importorskip("safetensors.torch")
ONE_STEP = "train.steps=1 eval.every=0 train.global_batch_size=4 train.seq_len=16 fp8.recipe=none"


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Each model's folder, and the model in transformers."""
    torch.manual_seed(0)
    folders = {name: tmp_path_factory.mktemp(name) for name in MODELS}
    return {name: (folder, save_model(folder, name)) for name, folder in folders.items()}


def starting_from(folder, more=""):
    return f"model.init_from={folder} data.path={folder}/text.txt {ONE_STEP} {more}"


def export(run_folder, out, format):
    assert cli.main(["export", str(run_folder), str(out), "--format", format]) == 0
    return out


def edit_config(folder, **changes):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | changes))


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        *((name, f"parallel.tp={tp}") for name in MODELS for tp in (1, 2)),
        ("qwen2", "parallel.fsdp=true"),
        ("qwen3", "parallel.tp=2 parallel.sequence_parallel=false"),
    ],
)
def test_loss_gradient_and_export_are_those_of_transformers(saved, ranks, tmp_path, name, layout):
    folder, model = saved[name]
    # A step too small to change any weight.
    words = starting_from(folder, f"{layout} optim.lr=1e-30 train.micro_batch_size=1")
    assert f"weights {folder}" in ranks(2).run(run, tmp_path / "run", words)[0]
    batch, (record,) = Corpus(config_of("none", words)).train_batch(0), log(tmp_path / "run")
    assert record["loss"] == pytest.approx(loss_of(model, batch), abs=1e-5)
    ids = torch.from_numpy(batch)
    gradients = torch.autograd.grad(model(ids, labels=ids).loss, list(model.parameters()))
    assert record["grad_norm"] == pytest.approx(torch.nn.utils.get_total_norm(gradients).item(), rel=1e-4)

    out = export(tmp_path / "run", tmp_path / "out", "bf16")
    exported = transformers.AutoModelForCausalLM.from_pretrained(out, dtype=torch.float32)
    rounded = copy.deepcopy(model)
    for parameter in rounded.parameters():
        parameter.data = parameter.data.bfloat16().float()
    torch.testing.assert_close(exported.state_dict(), rounded.state_dict(), rtol=0, atol=0)
    assert type(exported) is type(model) and loss_of(exported, batch) == loss_of(rounded, batch)
    assert exported.config.max_position_embeddings == 64 and (out / "generation_config.json").exists()
    ours, theirs = (transformers.AutoTokenizer.from_pretrained(path)(TEXT[:99]) for path in (out, folder))
    assert ours == theirs


def elements_read(out_dir, words):
    real, sizes = StoredWeights.read, []

    def read(*arguments):
        values = real(*arguments)
        sizes.append(values.numel() if values.dim() == 2 else 0)
        return values

    with mock.patch.object(StoredWeights, "read", read):
        run(out_dir, words)
    return sum(sizes)


@pytest.mark.parametrize(
    "layout", ["parallel.tp=2", "parallel.fsdp=true fp8.recipe=current fp8.all_gather=true"]
)
def test_each_rank_reads_only_its_part(saved, ranks, tmp_path, layout):
    folder, model = saved["smollm2"]
    words = starting_from(folder, f"{layout} checkpoint.every=0")
    half = sum(parameter.numel() for parameter in model.parameters() if parameter.dim() == 2) // 2
    assert ranks(2).run(elements_read, tmp_path, words) == [half, half]
    expected = loss_of(model, Corpus(config_of("none", words)).train_batch(0))
    assert log(tmp_path)[0]["loss"] == pytest.approx(expected, rel=0.02)


@pytest.mark.parametrize(
    ("format", "block"), [("fine-grained", (128, 128)), ("compressed-tensors", (1, 999))]
)
def test_an_export_in_fp8_trains_on(ranks, tmp_path, format, block, capsys):
    # The second rank's shard starts inside a block, and the last block is short.
    model = save_model(tmp_path, "qwen2", intermediate_size=160, num_hidden_layers=1)
    ranks(2).run(run, tmp_path / "a", starting_from(tmp_path, "fp8.recipe=delayed"))
    out = export(tmp_path / "a/checkpoints/step_000001", tmp_path / "out", format)
    assert re.search(r"model.layers.0.mlp.up_proj.weight +2\.\d\d%", capsys.readouterr().out)
    stored = safetensors.load_file(out / "model.safetensors")
    scales = {key.partition("_scale")[0]: stored.pop(key) for key in list(stored) if "_scale" in key}
    assert len(scales) == 7 and {stored[key].dtype for key in stored.keys() - scales} == {torch.bfloat16}
    for key, scale in scales.items():
        rows, columns = stored[key].shape
        stored[key] = stored[key].float() * torch.kron(scale, torch.ones(block))[:rows, :columns]
    model.load_state_dict(stored | {"lm_head.weight": stored["model.embed_tokens.weight"]})
    words = starting_from(out, f"parallel.tp=2 data.path={tmp_path}/text.txt")
    ranks(2).run(run, tmp_path / "b", words)
    expected = loss_of(model, Corpus(config_of("none", words)).train_batch(0))
    assert log(tmp_path / "b")[0]["loss"] == pytest.approx(expected, abs=1e-5)


def test_a_resume_is_exact_and_needs_no_source(saved, ranks, tmp_path):
    source = shutil.copytree(saved["qwen2"][0], tmp_path / "source")
    more = f"data.path={saved['qwen2'][0]}/text.txt parallel.tp=2 train.steps=3 fp8.recipe=delayed"
    words = starting_from(source, more)
    ranks(2).run(run, tmp_path / "whole", words)
    ranks(2).run(run, tmp_path / "parts", words, stop_at=2)
    shutil.rmtree(source)
    assert "resume  from" in ranks(2).run(run, tmp_path / "parts", words)[0]
    assert log(tmp_path / "parts") == log(tmp_path / "whole")
    again = [str(tmp_path / "parts/resolved_config.yaml"), f"out_dir={tmp_path / 'parts'}"]
    assert resolve_config(again) == config_of(tmp_path / "parts", words)


def test_a_byte_level_run_is_extended_and_exported(ranks, tmp_path):
    (tmp_path / "text.txt").write_text(TEXT)
    first, second = tmp_path / "first", tmp_path / "second"
    ranks(2).run(run, first, "parallel.tp=2 train.steps=2 eval.every=0 model.init_std=0.3")
    longer = f"{ONE_STEP} train.seq_len=32 data.path={tmp_path}/text.txt optim.lr=1e-30"
    longer += " model.rope_theta=100 model.rope_scaling='{rope_type: linear, factor: 4}' model.init_std=0.3"
    before = files(first)
    assert "model.init_from can start" in ranks(2).run(run, first, longer)[0]
    words = f"{longer} model.init_from={first} parallel.fsdp=true"
    assert "first/checkpoints/step_000002" in ranks(2).run(run, second, words)[0]
    assert files(first) == before

    outs = [export(folder, folder / "out", "bf16") for folder in (first, second)]
    assert len({(out / "model.safetensors").read_bytes() for out in outs}) == 1
    model = transformers.AutoModelForCausalLM.from_pretrained(outs[1], dtype=torch.float32)
    assert model.config.rope_parameters == {"rope_type": "linear", "factor": 4, "rope_theta": 100}
    assert (model.config.max_position_embeddings, model.config.eos_token_id) == (32, None)
    for out in outs:
        of_bytes = transformers.AutoTokenizer.from_pretrained(out)
        assert of_bytes(TEXT).input_ids == list(TEXT.encode())
        assert of_bytes.decode(list(TEXT.encode())) == TEXT


def test_a_tokenizer_is_handed_from_run_to_run(saved, ranks, tmp_path):
    folder = saved["smollm2"][0]
    words = f"{ONE_STEP} data.path={folder}/text.txt"
    ranks(2).run(run, tmp_path / "a", f"{words} data.tokenizer={folder} model.vocab_size=300")
    ranks(2).run(run, tmp_path / "b", f"{words} model.init_from={tmp_path}/a/checkpoints/step_000001")
    shutil.rmtree(tmp_path / "a")
    out = export(tmp_path / "b", tmp_path / "out", "compressed-tensors")
    assert transformers.AutoTokenizer.from_pretrained(out)(TEXT) == tokenizer()(TEXT)
    assert json.loads((out / "config.json").read_text())["eos_token_id"] == 1


def test_an_export_names_its_failure_and_leaves_nothing(ranks, tmp_path, capsys):
    np.save(tmp_path / "ids.npy", np.arange(200))
    ranks(2).run(run, tmp_path / "run", f"{ONE_STEP} data.path={tmp_path}/ids.npy")
    out = export(tmp_path / "run", tmp_path / "out", "bf16")
    assert "There is no tokenizer" in capsys.readouterr().out and not list(out.glob("tok*"))
    before = files(out)
    for data in tmp_path.glob("run/checkpoints/*/data-*/*.bin"):
        content = data.read_bytes()
        data.write_bytes(content.replace(b"\x00\x00\x80\x3f", b"\x01\x00\x80\x3f").replace(b"\xbc", b"\xbd"))
    for source, target, message in [
        ("run", "out", "is not an empty folder"),
        ("out", "new", "holds no checkpoint of distfp8 train"),
        ("run", "new", "it is damaged"),
    ]:
        assert cli.main(["export", str(tmp_path / source), str(tmp_path / target)]) == 2
        assert re.fullmatch(f"distfp8 export: .*{message}.*\n", capsys.readouterr().err)
    assert files(out) == before and sorted(p.name for p in tmp_path.iterdir()) == ["ids.npy", "out", "run"]


def test_a_tied_head_in_the_files_must_be_the_embedding(saved, ranks, tmp_path):
    source = shutil.copytree(saved["llama3"][0], tmp_path / "source")
    edit_config(source, tie_word_embeddings=True)
    for printed in ranks(2).run(run, tmp_path / "run", starting_from(source, "parallel.tp=2")):
        assert "its files have two weights" in printed
    weights = safetensors.load_file(source / "model.safetensors")
    weights["lm_head.weight"] = weights["model.embed_tokens.weight"].clone()
    safetensors.save_file(weights, source / "model.safetensors")
    assert "loss" in ranks(2).run(run, tmp_path / "run", starting_from(source))[0]


@pytest.fixture
def started(saved, tmp_path, monkeypatch):
    """In a folder that has a copy of a model, what the command would hand to torchrun."""
    launches = []
    monkeypatch.setattr(launcher, "_torchrun", lambda _n, words, _: launches.append(resolve_config(words)))
    monkeypatch.chdir(tmp_path)
    shutil.copytree(saved["qwen3"][0], "model")
    return launches


def test_the_ranks_get_the_models_settings_by_its_name(started, monkeypatch):
    import huggingface_hub

    def download(name, file):
        assert name == "someone/tiny"
        if not Path("model", file).exists():
            raise huggingface_hub.errors.EntryNotFoundError(file)
        return f"model/{file}"

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    np.save("ids.npy", np.arange(2000) % 320)
    words = ["device=cpu", "model.init_from=someone/tiny", "data.path=ids.npy", "data.tokenizer=none"]
    assert cli.main(["train", *words, "model.hidden_size=32"]) == 0
    assert started == [resolve_config(words)]
    model = started[0].model
    assert (model.head_dim, model.qk_norm, model.rope_scaling["rope_type"]) == (16, True, "yarn")


@pytest.mark.parametrize(
    ("change", "words", "message"),
    [
        (
            {"model_type": "gpt2", "architectures": None},
            "",
            "the architecture gpt2, and the trainer takes only",
        ),
        ({"architectures": ["Qwen3ForTokenClassification"]}, "", "architecture .*TokenClassification"),
        ({"hidden_act": "gelu"}, "", "has hidden_act=gelu"),
        ({"attention_bias": True}, "", "has attention_bias=True"),
        ({"layer_types": ["sliding_attention"] * 2}, "", "has sliding_attention"),
        ({"hidden_size": "wide"}, "", "transformers cannot read the config"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "", "llama3, yarn, not dynamic"),
        ({"intermediate_size": 64}, "", r"gate_proj.weight of shape \(48, 32\), but its config gives"),
        ({"num_hidden_layers": 3, "layer_types": None}, "", "lacks model.layers.2"),
        ({"num_hidden_layers": 1, "layer_types": None}, "", "has model.layers.1.* no place for"),
        ({"quantization_config": {"quant_method": "awq"}}, "", "has awq weights"),
        ("config.json", "", "has neither a config.json nor a run's checkpoint"),
        ("model-00001*", "", "lacks model-00001.*, which its index lists"),
        ("*.index.json", "", "has no model.safetensors"),
        ("tokenizer.json", "", "needs a data.tokenizer to read text"),
        ({}, "data.tokenizer=none", "needs a data.tokenizer to read text"),
        ({}, "data.tokenizer=.", "found no tokenizer in ."),
        ({}, "model.num_layers=3", "model.num_layers=3 contradicts model.init_from=model, which has 2"),
        ({}, "model.init_from=model/config.json", "is a file; give the folder"),
        ({}, "model.init_from=./no/such/folder", "is not a folder, and cannot be fetched"),
        ({}, "model.init_from=none data.tokenizer=model", "set model.vocab_size=300 or more"),
        ({}, "model.rope_scaling=yarn", "must be a mapping"),
        ({}, "model.rope_scaling='{rope_type: yarn, factor: 2}'", "yarn needs original_max"),
        ({}, "model.rope_scaling='{rope_type: linear, factor: 2, beta: 1}'", "linear takes no beta"),
        ({}, "model.rope_scaling='{rope_type: linear, factor: 0}'", "factor must be a positive number"),
    ],
)
def test_refusals_are_one_line_and_start_nothing(started, change, words, message, capsys):
    if isinstance(change, dict):
        edit_config(Path("model"), **change)
    else:
        next(Path("model").glob(change)).unlink()
    words = f"device=cpu model.init_from=model data.path=model/text.txt train.seq_len=8 {words}"
    assert cli.main(["train", *shlex.split(words)]) == 2
    assert re.fullmatch(f"distfp8 train: .*{message}.*\n", capsys.readouterr().err)
    assert not started
