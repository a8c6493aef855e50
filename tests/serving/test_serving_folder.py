"""The folder is whole or absent, and writing it takes bounded memory."""

import errno
import importlib.util
import subprocess
import sys
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import distfp8
from distfp8.persistence.serving import write_folder
from distfp8.recipe import Float8RowwiseScaling
from served_files import assert_is_cast_of, config_of, read_folder

safetensors = pytest.importorskip("safetensors.torch")


def stack(layers, size=64):
    return distfp8.convert(nn.Sequential(*(nn.Linear(size, size) for _ in range(layers))))


class PeakMemory(TorchDispatchMode):
    """Counts the bytes of the storages that are made inside it, for as long as they live."""

    def __init__(self):
        super().__init__()
        self.live, self.peak = {}, 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        given, made = (
            {
                id(t.untyped_storage()): t.untyped_storage()
                for t in tree_leaves(each)
                if isinstance(t, torch.Tensor) and not t.is_meta
            }
            for each in ((args, kwargs), result)
        )
        for key in made.keys() - given.keys() - self.live.keys():
            self.live[key] = made[key].nbytes()
            weakref.finalize(made[key], self.live.pop, key)
        self.peak = max(self.peak, sum(self.live.values()))
        return result


def peak_of_export(model, folder, max_shard_bytes=20_000):
    with PeakMemory() as memory:
        distfp8.export_fp8(model, folder, max_shard_bytes=max_shard_bytes)
    return memory.peak


def test_ten_times_the_model_takes_no_more_memory(tmp_path):
    small, large = (peak_of_export(stack(layers), tmp_path / str(layers)) for layers in (6, 60))
    assert large == small
    # The count does see tensors that are held.
    assert peak_of_export(stack(60), tmp_path / "one_file", 10**9) > 3 * small


def test_the_stream_is_written_as_it_comes(tmp_path):
    weights, buffer = torch.randn(4, 8, 16), torch.empty(8, 16)

    def tensors():
        for index, weight in enumerate(weights):
            assert not (tmp_path / "out").exists()
            yield f"{index}.weight", buffer.copy_(weight), index > 1

    def add_files(folder):
        (folder / "tokenizer.json").write_text("{}")

    recipe = Float8RowwiseScaling()
    write_folder(tensors(), tmp_path / "out", "compressed-tensors", {"a": 1}, add_files, recipe=recipe)
    fp8, others = read_folder(tmp_path / "out")
    assert_is_cast_of(fp8["2.weight"], weights[2].numpy(), 1, 16, power_of_two=True)
    assert np.array_equal(others["0.weight"], weights[0])
    assert config_of(tmp_path / "out")["quantization_config"]["ignore"] == ["0", "1", "lm_head"]
    assert len({path.stat().st_mode for path in (tmp_path / "out").iterdir()}) == 1
    assert (tmp_path / "out" / "tokenizer.json").exists()


def test_bf16(tmp_path):
    weight = torch.randn(8, 16)
    report = write_folder([("a.weight", weight, True)], tmp_path, "bf16", {"dtype": "float32"})
    assert np.array_equal(read_folder(tmp_path)[1]["a.weight"], weight.bfloat16().float())
    assert config_of(tmp_path) == {"dtype": "bfloat16"}
    assert 0 < report.errors["a.weight"] < 2**-8


@pytest.mark.parametrize("failure", [OSError(errno.ENOSPC, "No space left on device"), KeyboardInterrupt()])
def test_a_failure_leaves_nothing(tmp_path, monkeypatch, failure):
    save_file = safetensors.save_file

    def fail_later(tensors, path, metadata):
        # What a kill at this moment would leave does not load either.
        assert not list(tmp_path.rglob("config.json"))
        if any(path.parent.iterdir()):
            raise failure
        save_file(tensors, path, metadata)

    monkeypatch.setattr(safetensors, "save_file", fail_later)
    with pytest.raises((distfp8.CheckpointError, KeyboardInterrupt), match=r"No space|^$"):
        distfp8.export_fp8(stack(3), tmp_path / "out", max_shard_bytes=1)
    assert not list(tmp_path.iterdir())


def test_bad_input(tmp_path):
    def refused(message, model, *args, **options):
        with pytest.raises(distfp8.CheckpointError, match=message):
            distfp8.export_fp8(model, tmp_path / "out", *args, **options)

    model = stack(2)
    refused("format must be 'fine-grained' or 'compressed-tensors'", model, "bf16")
    refused("call distfp8.convert first", nn.Linear(2, 2))
    refused("must be an nn.Module", model.state_dict())
    refused("tokenizer must have save_pretrained", model, tokenizer="gpt2")
    refused("max_shard_bytes", model, max_shard_bytes="5GB")
    model[1].weight.data[0, 0] = torch.nan
    refused("1.weight has values that are not finite", model)
    assert not list(tmp_path.iterdir())
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / "notes").write_text("mine")
    refused("is not an empty folder", stack(1))
    assert [path.name for path in tmp_path.rglob("*")] == ["out", "notes"]


def test_a_missing_extra_is_named(tmp_path, monkeypatch):
    model = stack(1)
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    for call in (distfp8.import_fp8, distfp8.matching_recipe, lambda path: distfp8.export_fp8(model, path)):
        with pytest.raises((ModuleNotFoundError, distfp8.CheckpointError), match=r"distfp8\[huggingface\]"):
            call(tmp_path)


def test_importing_distfp8_imports_no_extra():
    code = "import sys, distfp8; sys.exit(bool({'transformers', 'safetensors', 'peft'} & set(sys.modules)))"
    subprocess.run([sys.executable, "-c", code], check=True)
