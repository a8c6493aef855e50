"""What a replay would get wrong is refused, or is done another way."""

import copy
import gc
from pathlib import Path
from unittest import mock

import pytest
import torch

import distfp8
from distfp8 import debug
from distfp8.attention.dropout import seeded
from distfp8.parallel.collectives import gather_objects
from distfp8.recipe import DelayedScaling, Float8CurrentScaling, MixedScaling
from distfp8.scaling import optimizer_steps
from recorded_graph import RecordedGraph
from test_cuda_graph import captured, trained

CURRENT = Float8CurrentScaling()


@pytest.fixture(autouse=True)
def no_captured_optimizer_is_left():
    yield
    optimizer_steps.captured.clear()


def run(layer, recipe, is_first=None):
    with distfp8.autocast(recipe=recipe):
        return layer(torch.ones(4, 16), is_first)


def test_evaluation_between_replays_sees_the_new_weights():
    for training in trained(CURRENT, "cpu", steps=3, replays=True):
        training.layer.eval()
        with torch.no_grad(), pytest.warns(UserWarning, match="casts the weight again"):
            cached, fresh = (training.forward(training.inputs[0], flag) for flag in (False, None))
        assert torch.equal(cached, fresh)


@torch.no_grad()
def test_a_graph_and_eager_code_share_no_cached_weight():
    layer, outputs = distfp8.Linear(16, 16), []
    before = run(layer, CURRENT, True)
    graph = captured(lambda: outputs.append(run(layer, CURRENT, False)), "cpu")
    assert torch.equal(run(layer, CURRENT, False), before)
    layer.weight.mul_(2)
    graph.replay()
    assert torch.equal(outputs[0], 2 * before)


@pytest.mark.parametrize("recipe", [DelayedScaling(), MixedScaling(7.25, "current", "current")])
def test_a_first_step_is_refused(recipe):
    layer = distfp8.Linear(16, 16)
    with pytest.raises(RuntimeError, match="Run one whole step"), RecordedGraph().capture():
        run(layer, recipe)


def test_a_warm_start_is_refused():
    layer, recipe = distfp8.Linear(16, 16), DelayedScaling(warm_start=True)
    run(layer, recipe)
    with pytest.raises(RuntimeError, match="a warm start"), RecordedGraph().capture():
        run(layer, recipe).sum().backward()


def test_a_tensor_that_has_been_all_zeros_is_captured():
    layer, recipe, x = distfp8.Linear(16, 16), DelayedScaling(warm_start=True), torch.zeros(4, 16)
    eager, outputs = copy.deepcopy(layer), []

    def forward(model):
        with distfp8.autocast(recipe=recipe):
            return model(x).detach()

    for model in (layer, eager):
        forward(model)
    graph = captured(lambda: outputs.append(forward(layer)), "cpu")
    for size in (0, 1e-4, 3e-4):
        x.copy_(size * torch.randn(4, 16))
        graph.replay()
        assert torch.equal(outputs[0], forward(eager))


def test_an_autocast_around_the_capture_is_refused():
    layer, x = distfp8.Linear(16, 16), torch.ones(4, 16)
    with distfp8.autocast():
        layer(x)
        with pytest.raises(RuntimeError, match="autocast inside"), RecordedGraph().capture():
            layer(x)


def test_an_autocast_inside_a_compiled_graph_is_captured():
    layer, recipe = distfp8.Linear(16, 16), DelayedScaling(amax_history_len=4)
    compiled = torch.compile(lambda: run(layer, recipe), backend="aot_eager", fullgraph=True)
    compiled()
    with mock.patch.multiple(
        torch.cuda, is_initialized=lambda: True, is_current_stream_capturing=lambda: True
    ):
        compiled()
    assert layer.fp8_meta["scaling_fwd"].amax_history[:, 0].tolist() == [0, 0, 1, 1]


def test_a_comparison_between_ranks_is_refused():
    with pytest.raises(RuntimeError, match="Run one whole step"), RecordedGraph().capture():
        gather_objects("settings", None, torch.device("cpu"))


def test_the_debugger_is_refused(tmp_path):
    layer = distfp8.Linear(16, 16)
    debug.initialize(config_file=Path(__file__).parents[1] / "configs/debug/stats.yaml", log_dir=tmp_path)
    try:
        with pytest.raises(RuntimeError, match="end_debug"), RecordedGraph().capture():
            run(layer, CURRENT)
    finally:
        debug.end_debug()


def test_a_seed_from_the_host_and_offload_are_refused():
    for block in (seeded(torch.device("cpu"), torch.tensor(1)), distfp8.offload_activations()):
        with pytest.raises(RuntimeError, match="cannot be captured"), RecordedGraph().capture(), block:
            pass


@pytest.mark.parametrize("cause", ["another recipe", "more layers"])
def test_scales_that_leave_a_graph_behind_are_reported(cause):
    gc.collect()
    layer, recipe = distfp8.Linear(16, 16), DelayedScaling(amax_history_len=3, margin=len(cause))
    run(layer, recipe)
    captured(lambda: run(layer, recipe), "cpu")
    with pytest.warns(UserWarning, match="capture it again"):
        if cause == "another recipe":
            run(layer, DelayedScaling())
        else:
            for later in [distfp8.Linear(16, 16) for _ in layer._linear_state.scales.home.table._rows]:
                run(later, recipe)
