"""A pipelined layer with the FP8 reduce-scatter keeps its bits, whatever else is switched on."""

import contextlib
import copy
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

import distfp8
from distfp8 import debug
from models import RECIPES, assert_same
from test_feature_pairs import DEBUG

WIDTH = 64


def _layer():
    torch.manual_seed(0)
    parallel = {"tp_group": dist.group.WORLD, "set_parallel_mode": True, "sequence_parallel": True}
    layer = distfp8.TransformerLayer(WIDTH, WIDTH, 4, 2, attention_dropout=0.0, name="layer", **parallel)
    distfp8.set_tp_communication(layer, pipelined=True, fp8_reduce_scatter=True)
    return layer


def _train(recipe, mixed, features):
    layer, angles, results = _layer(), distfp8.RotaryPositionEmbedding(WIDTH // 4)(32), []
    if "frozen" in features:
        layer.requires_grad_(False)
    if "copy" in features:
        layer = copy.deepcopy(layer)

    def forward(x):
        with distfp8.autocast(recipe=RECIPES[recipe]), torch.autocast("cpu", enabled=mixed):
            return layer(x, rotary_pos_emb=angles)

    for step in range(2):
        x, dy = torch.randn(2, 16, 2, WIDTH, generator=torch.Generator().manual_seed(step + dist.get_rank()))
        if "infer" in features:
            with torch.inference_mode():
                forward(x)
        torch.manual_seed(step)
        x.requires_grad_()
        with distfp8.offload_activations() if "offload" in features else contextlib.nullcontext():
            recomputes = {"recompute", "reentrant"} & features
            y = checkpoint(forward, x, use_reentrant="reentrant" in features) if recomputes else forward(x)
        if "thread" in features:
            # As on a GPU, where the backward pass does not run on the caller's thread.
            with ThreadPoolExecutor(1) as other:
                other.submit(y.backward, dy).result()
        else:
            y.backward(dy)
        if "debug" in features:
            debug.step()
        results += [y.detach(), x.grad]
    return results, [parameter.grad for parameter in layer.parameters()]


def _compare(recipe, mixed, folder):
    with warnings.catch_warnings(action="ignore"):
        results, gradients = _train(recipe, mixed, set())
        for features in (
            {"infer", "offload", "thread"},
            {"copy", "recompute", "thread"},
            {"debug", "reentrant", "thread"},
            {"frozen"},
        ):
            with contextlib.ExitStack() as stack:
                if "debug" in features:
                    debug.initialize(DEBUG, log_dir=folder)
                    stack.callback(debug.end_debug)
                found = _train(recipe, mixed, features)
            assert_same(found[0], results)
            if "frozen" not in features:
                assert_same(found[1], gradients)


@pytest.mark.parametrize(("recipe", "mixed"), [("delayed", False), ("plain wgrad", True), ("mxfp8", False)])
def test_features_change_no_bit(ranks, recipe, mixed, tmp_path):
    ranks(2).run(_compare, recipe, mixed, tmp_path)
