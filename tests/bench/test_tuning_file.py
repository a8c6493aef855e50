"""`DISTFP8_TUNING`: what it changes, what it refuses, and what the trainer keeps of it."""

import json
from pathlib import Path
from unittest import mock

import pytest
import torch

import distfp8
import oracle
import probes
from distfp8 import cli
from distfp8.train import preflight
from distfp8.train.config.schema import Config
from distfp8.train.run.tuning import record_tuning
from distfp8_kernels import backend
from distfp8_kernels.gpu.runtime import tuning, tuning_file
from distfp8_kernels.gpu.runtime.tile_shapes import GemmTile, Tile
from recipes import MAIN

SAMPLE = Path(__file__).with_name("tuning_format_1.json")
CPU = torch.device("cpu")


@pytest.fixture
def use(tmp_path, monkeypatch):
    """Points the variable at a file with this text, or with these tunings."""

    def use(content, encoding="utf-8"):
        text = content if isinstance(content, str) else tuning_file.encode(content, CPU)
        (tmp_path / "tuning.json").write_text(text, encoding)
        monkeypatch.setenv("DISTFP8_TUNING", str(tmp_path / "tuning.json"))
        tuning._loaded.cache_clear()

    return use


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_of_format_1_loads_whole(use, encoding):
    use(SAMPLE.read_text().replace("\n", "\r\n"), encoding)
    stored, loaded = json.loads(SAMPLE.read_text())["tunings"], tuning.tunings(CPU)
    assert len(stored) == 33 and loaded.keys() == tuning.DEFAULTS.keys()
    for name, value in stored.items():
        assert value == (loaded[name] if isinstance(value, int) else loaded[name]._asdict())


def test_the_kernels_follow_the_file(use, triton_backend):
    layer = distfp8.Linear(16, 16, bias=False, fuse_wgrad_accumulation=True)
    layer.weight.main_grad = torch.zeros(16, 16)
    for limit, expected in ((16, 1), (15, 0)):
        use({"gemm accumulates up to": limit})
        with probes.launches() as trace, distfp8.autocast():
            layer(torch.ones(16, 16)).sum().backward()
        assert trace.work.count("_gemm_kernel") == expected


@pytest.mark.parametrize("name", ["current", "rowwise", "blockwise"])
def test_the_smallest_tiles_that_a_file_may_have_give_the_same_results(use, triton_backend, name):
    def results():
        torch.manual_seed(0)
        mlp, x = distfp8.LayerNormMLP(144, 80, activation="swiglu"), torch.randn(19, 144, requires_grad=True)
        with distfp8.autocast(recipe=MAIN[name][0]):
            loss = distfp8.parallel_cross_entropy(mlp(x), torch.arange(19))
        return loss, *torch.autograd.grad(loss.sum(), (x, *mlp.parameters()))

    usual, smallest = results(), {"gemm": GemmTile(64, 64, 4, 2), "block gemm": GemmTile(64, 64, 4, 2, True)}
    for key, tile in tuning.DEFAULTS.items():
        if isinstance(tile, Tile):
            smallest[key] = Tile(1, 128, 1) if tile.rows == 1 else Tile(16, 64, 1)
    use(smallest | {"norm backward programs": 8})
    for ours, theirs in zip(results(), usual, strict=True):
        oracle.assert_close(ours, theirs, 1e-5)


def changed(**changes):
    return json.dumps(json.loads(SAMPLE.read_text()) | changes)


def with_tile(**changes):
    return changed(tunings={"transpose": Tile(64, 64, 4)._asdict() | changes})


DAMAGED = [
    ("", "not JSON"),
    (SAMPLE.read_text()[:500], "not JSON"),
    ("[" * 10**5, "not JSON"),
    ("[1]", "not a tuning file"),
    (changed(tunings=None), "not a tuning file"),
    (changed(version=2), "version 2, and this distfp8 reads 1"),
    (changed(gpu="NVIDIA H200"), "for 'NVIDIA H200', not for \"Triton's interpreter\""),
    (changed(tunings={"gem": 1}), "no tuning 'gem'"),
    (changed(tunings={"gemm": 1}), "'gemm' must have the fields rows, cols"),
    (changed(tunings={"gemm accumulates up to": "4096"}), "whole number from 0 up"),
    (changed(tunings={"norm backward programs": 0}), "whole number from 8 up"),
    # A tile of fewer rows would leave a transposed copy's padding unwritten.
    (with_tile(rows=8), "'transpose' cannot have rows = 8"),
    (with_tile(cols=100), "cannot have cols = 100"),
    (with_tile(warps=True), "cannot have warps = True"),
    (with_tile(rows=64.0), "cannot have rows = 64.0"),
]


@pytest.mark.parametrize(("text", "cause"), DAMAGED, ids=[cause for _, cause in DAMAGED])
def test_a_damaged_file_stops_the_first_layer(use, triton_backend, text, cause):
    use(text)
    with pytest.raises(ValueError, match=rf"^DISTFP8_TUNING=\S+tuning.json: .*{cause}.*distfp8 tune"):
        distfp8.RMSNorm(8)(torch.ones(2, 8))


@pytest.mark.parametrize("command", ["train device=cpu", "bench --toy", "doctor --device cpu"])
def test_each_command_names_a_missing_file_in_one_line(
    triton_backend, monkeypatch, tmp_path, capsys, command
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("DISTFP8_TUNING", "gone.json")
    assert cli.main(command.split()) in (1, 2) and not list(tmp_path.iterdir())
    (line,) = capsys.readouterr().err.splitlines()
    assert "DISTFP8_TUNING=gone.json: it cannot be read (No such file" in line


def test_a_file_is_for_one_model_of_gpu(use):
    use(changed(gpu="NVIDIA H100 PCIe"))
    names = {0: "NVIDIA H100 PCIe", 1: "NVIDIA H100 80GB HBM3"}
    with mock.patch.object(torch.cuda, "get_device_name", lambda device: names[device.index]):
        assert tuning.loaded_file(torch.device("cuda", 0))
        with pytest.raises(ValueError, match="for 'NVIDIA H100 PCIe', not for 'NVIDIA H100 80GB HBM3'"):
            tuning.tunings(torch.device("cuda", 1))


def test_the_reference_says_that_it_has_no_use_for_a_file(use, monkeypatch):
    use({})
    monkeypatch.setenv("DISTFP8_BACKEND", "reference")
    backend._backend.cache_clear()
    with pytest.warns(UserWarning, match="DISTFP8_TUNING has no effect"):
        distfp8.RMSNorm(8)(torch.ones(2, 8))


def test_a_cpu_run_may_have_a_gpus_file_in_its_environment(use, monkeypatch):
    use(changed(gpu="NVIDIA H200"))
    monkeypatch.setenv("DISTFP8_BACKEND", "reference")
    backend._backend.cache_clear()
    with pytest.warns(UserWarning, match="DISTFP8_TUNING has no effect"):
        preflight._check_tuning(Config(device="cpu"), 1)


def test_a_run_keeps_every_file_that_it_has_had(use, triton_backend, monkeypatch, tmp_path, capsys):
    (run := tmp_path / "run").mkdir()
    for step, limit in ((0, 1), (10, 1), (20, 3), (20, 2)):
        use({"gemm accumulates up to": limit})
        record_tuning(run, CPU, step)
    monkeypatch.delenv("DISTFP8_TUNING")
    record_tuning(run, CPU, 30)
    limits = {
        file.name: json.loads(file.read_text())["tunings"]["gemm accumulates up to"] for file in run.iterdir()
    }
    assert limits == {"resolved_tuning_before_step_20.json": 1, "resolved_tuning_before_step_30.json": 2}
    assert capsys.readouterr().err.count("DISTFP8_TUNING differs") == 3
