"""The trainer from its command line, on the Triton kernels."""

import json
import os
import subprocess
import sys

import pytest
import torch

from distfp8.debug import read_log


def losses(out_dir, *settings, ranks=1, **environment):
    command = [
        sys.executable,
        "-m",
        "distfp8",
        "train",
        "--nproc",
        str(ranks),
        f"out_dir={out_dir}",
        *settings,
    ]
    subprocess.run(command, env={**os.environ, **environment}, check=True, timeout=250)
    assert read_log(out_dir)
    return [json.loads(line)["loss"] for line in (out_dir / "metrics.jsonl").read_text().splitlines()]


@pytest.mark.gpu
@pytest.mark.parametrize("recipe", ["delayed", "current", "rowwise", "blockwise", "mxfp8"])
def test_training_on_a_gpu(tmp_path, recipe):
    curve = losses(tmp_path, "device=cuda", "train.steps=40", f"fp8.recipe={recipe}")
    assert curve[-1] < 0.7 * curve[0]


@pytest.mark.interpreter
def test_training_under_the_interpreter(tmp_path):
    model = ["model.num_layers=1", "model.hidden_size=32", "model.ffn_hidden_size=32", "eval.every=0"]
    run = ["train.steps=4", "train.seq_len=16", "train.global_batch_size=8", "optim.warmup_steps=1"]
    curve = losses(tmp_path, "device=cpu", *model, *run, DISTFP8_BACKEND="triton", TRITON_INTERPRET="1")
    assert curve[-1] < curve[0]


@pytest.mark.gpu
@pytest.mark.parametrize("layout", ["parallel.tp=2", "parallel.fsdp=true fp8.all_gather=true"])
def test_training_on_two_gpus(tmp_path, layout):
    if torch.cuda.device_count() < 2:
        pytest.skip("NCCL needs a GPU for each of 2 ranks")
    curve = losses(tmp_path, "device=cuda", "train.steps=40", *layout.split(), ranks=2)
    assert curve[-1] < 0.7 * curve[0]
