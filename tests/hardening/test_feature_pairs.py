"""Features that should change no bit do not, two at a time, in every kind of layer and under every recipe."""

import contextlib
import copy
import itertools
import os
import random
import tempfile
import warnings

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.utils.checkpoint import checkpoint

import distfp8
from distfp8 import debug
from models import KINDS, RECIPES, Model, assert_same, batch

FEATURES = ["recompute", "reentrant", "debug", "compile", "resume", "copy", "evaluate", "offload"]
EXCLUSIVE = [{"recompute", "reentrant"}, {"compile", "offload"}]
PAIRS = [pair for pair in itertools.combinations(FEATURES, 2) if set(pair) not in EXCLUSIVE]
# How many combinations of layer, recipe and caching each pair meets.
SAMPLES = int(os.environ.get("DISTFP8_TEST_DRAWS", "120")) // 60
# Every feature that FSDP2 allows, every layer and every recipe.
GATHERED = [
    ("recompute", "Linear", "warm", True),
    ("recompute", "LayerNormLinear", "current", False),
    ("reentrant", "converted", "plain wgrad", True),
    ("debug", "ops", "blockwise", False),
    ("resume", "converted", "mxfp8", True),
    ("resume", "Linear", "mixed", False),
    ("evaluate", "LayerNormMLP", "rowwise", True),
    ("offload", "TransformerLayer", "delayed", True),
]
_WATCHED = {"enabled": True, "tensors": ["activation", "weight", "gradient"]}
DEBUG = {
    "all": {
        "enabled": True,
        "layers": {"layer_types": ["all"]},
        "transformer_engine": {
            "LogTensorStats": _WATCHED | {"stats": ["std"], "freq": 2},
            "LogFp8TensorStats": _WATCHED | {"stats": ["mse"], "freq": 2},
        },
    }
}


def _built(kind, recipe, features, seed=0):
    model = Model(kind, recipe, seed)
    if "fp8 gather" in features:
        distfp8.convert(model, model.recipe, fp8_all_gather=True)
    if "fsdp" in features:
        mesh = DeviceMesh.from_group(dist.group.WORLD, "cpu")
        fully_shard(model, mesh=mesh, reshard_after_forward=True)
    return model, torch.optim.SGD(model.parameters(), 1e-3, momentum=0.9)


def _forward(model, features):
    run = torch.compile(model, backend="aot_eager") if "compile" in features else model
    if {"recompute", "reentrant"} & features:
        return lambda *args: checkpoint(run, *args, use_reentrant="reentrant" in features)
    return run


def _train(kind, recipe, caches, features, folder):
    model, optimizer = _built(kind, recipe, features)
    results, rank = [], dist.get_rank() if "fsdp" in features else 0
    if "compile" in features:
        torch._dynamo.reset()
    for step in range(3):
        forward = _forward(model, features)
        for index in range(2):
            x, dy = batch(step + index + 5 * rank)
            offload = distfp8.offload_activations() if "offload" in features else contextlib.nullcontext()
            with model.fp8(), offload:
                y = forward(x.requires_grad_(), index == 0 if caches else None)
            y.backward(dy)
            results += [y.detach(), x.grad]
            if "evaluate" in features:
                with torch.no_grad(), model.fp8():
                    model(1000 * x, index == 0 if caches else None)
        optimizer.step()
        optimizer.zero_grad()
        distfp8.update_scales(model)
        if "debug" in features:
            debug.step()
        if step == 0 and "copy" in features:
            model, optimizer = copy.deepcopy((model, optimizer))
        if step == 1 and "resume" in features:
            distfp8.save_checkpoint(f"{folder}/saved", model, optimizer)
            model, optimizer = _built(kind, recipe, features, seed=1)
            distfp8.load_checkpoint(f"{folder}/saved", model, optimizer)
    return results + [p.full_tensor() if "fsdp" in features else p for p in model.parameters()]


def _draws(seed, count):
    rng = random.Random(str(seed))
    return [(rng.choice(list(KINDS)), rng.choice(list(RECIPES)), rng.random() < 0.7) for _ in range(count)]


def _compare(features, cases, common, folder):
    for case in cases:
        run = [tempfile.mkdtemp(dir=folder)]
        if dist.is_initialized():
            dist.broadcast_object_list(run)
        with warnings.catch_warnings(action="ignore"), contextlib.ExitStack() as stack:
            expected = _train(*case, common, run[0])
            if "debug" in features:
                debug.initialize(DEBUG, log_dir=run[0])
                stack.callback(debug.end_debug)
            try:
                assert_same(_train(*case, {*features, *common}, run[0]), expected)
            except Exception as error:
                error.add_note(f"layer, recipe, caches: {case}")
                raise


@pytest.mark.parametrize("pair", PAIRS, ids="+".join)
def test_one_process(pair, tmp_path):
    count = max(SAMPLES // 3, 1) if "compile" in pair else SAMPLES
    _compare(pair, _draws(pair, count), set(), tmp_path)


@pytest.mark.parametrize(("feature", "kind", "recipe", "caches"), GATHERED)
def test_with_the_fp8_gather_of_fsdp2(ranks, feature, kind, recipe, caches, tmp_path):
    cases = [(kind, recipe, caches), *_draws((feature, kind), SAMPLES // 3)]
    ranks(2).run(_compare, ("fp8 gather", feature), cases, {"fsdp"}, tmp_path, timeout=180 + 10 * SAMPLES)
