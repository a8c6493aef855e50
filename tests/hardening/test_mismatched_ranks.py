"""Ranks that were set up differently get an error that names the difference, and do not hang."""

import datetime
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard

import distfp8
from distfp8.checks.store import StoreGather
from distfp8.recipe import DelayedScaling, Float8BlockScaling, Float8CurrentScaling, Float8RowwiseScaling
from probes import Trace
from recipes import MAIN

USUAL = {
    "recipe": DelayedScaling(),
    "out_features": 32,
    "mode": "column",
    "sequence_parallel": True,
    "dtype": torch.float32,
    "tokens": 4,
    "pipelined": False,
}


def _error(function, *args):
    with pytest.raises(RuntimeError) as caught:
        function(*args)
    return str(caught.value)


def _layer(settings):
    layer = distfp8.Linear(
        32,
        settings["out_features"],
        parallel_mode=settings["mode"],
        sequence_parallel=settings["sequence_parallel"],
        tp_group=dist.group.WORLD,
        params_dtype=settings["dtype"],
        name="fc",
    )
    if settings["pipelined"]:
        distfp8.set_tp_communication(layer, pipelined=True)
    return layer


def _run(layer, recipe, tokens=4, group=None):
    with distfp8.autocast(recipe is not None, recipe=recipe, amax_reduction_group=group):
        return layer(torch.ones(tokens, layer.weight.shape[1], dtype=layer.weight.dtype))


def _tensor_parallel(change):
    settings = USUAL | (change if dist.get_rank() else {})
    return _error(_run, _layer(settings), settings["recipe"], settings["tokens"])


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"recipe": DelayedScaling(margin=1)}, "ranks [1]: DelayedScaling(margin=1"),
        ({"recipe": Float8RowwiseScaling()}, "ranks [1]: Float8RowwiseScaling("),
        ({"recipe": None}, "ranks [1]: high precision"),
        ({"out_features": 64}, "features (ranks [0]: 32 to 32; ranks [1]: 32 to 64)"),
        ({"mode": "row"}, "ranks [1]: row with sequence_parallel"),
        ({"sequence_parallel": False}, "ranks [0]: column with sequence_parallel; ranks [1]: column)"),
        ({"dtype": torch.bfloat16}, "ranks [1]: torch.bfloat16"),
        ({"tokens": 6}, "input shape (ranks [0]: (4, 32); ranks [1]: (6, 32))"),
        ({"pipelined": True}, "pipelined (ranks [0]: False; ranks [1]: True)"),
    ],
)
def test_tensor_parallel_ranks(ranks, change, words):
    for message in ranks(2).run(_tensor_parallel, change):
        assert message.startswith("fc: the tensor-parallel ranks differ in") and words in message


def _later_change():
    layer = _layer(USUAL)
    _run(layer, Float8CurrentScaling())
    with Trace() as trace:
        _run(layer, Float8CurrentScaling(), tokens=9)
    assert len(trace.gathers()) == 1
    return _error(_run, layer, DelayedScaling(amax_history_len=77 + dist.get_rank()))


def test_ranks_compare_again_only_for_a_new_recipe(ranks):
    for message in ranks(2).run(_later_change):
        assert "amax_history_len=77" in message and "amax_history_len=78" in message


def _later_tokens(change, counts):
    layer = _layer(USUAL | change)
    _run(layer, Float8CurrentScaling())
    return _error(_run, layer, Float8CurrentScaling(), counts[dist.get_rank()])


@pytest.mark.parametrize(
    ("change", "counts"),
    [
        ({}, (1001, 1000)),
        ({}, (1002, 0)),
        ({"sequence_parallel": False}, (1003, 1004)),
        ({"mode": "row"}, (1006, 1008)),
    ],
)
def test_a_later_batch_that_the_ranks_split_unevenly(ranks, change, counts):
    for message in ranks(2).run(_later_tokens, change, counts):
        assert message.startswith("fc: the tensor-parallel ranks differ in input shape")
        assert all(f"ranks [{rank}]: ({count}, " in message for rank, count in enumerate(counts))


def _own_layer():
    """With a group that has met no shapes."""
    group = dist.new_group(timeout=datetime.timedelta(seconds=60))
    options = {"parallel_mode": "column", "sequence_parallel": True, "tp_group": group, "name": "fc"}
    return distfp8.Linear(32, 32, **options), group.get_group_store()


def _one_rank_changes():
    layer, store = _own_layer()
    _run(layer, None)
    if dist.get_rank() == 0:
        return None
    usual = store.timeout
    store.set_timeout(datetime.timedelta(seconds=0.2))
    try:
        with mock.patch("distfp8.checks.store.PATIENCE", 0.0), pytest.warns(match="Waiting") as caught:
            return _error(_run, layer, None, 5), str(caught[0].message)
    finally:
        store.set_timeout(usual)


def test_a_rank_whose_shape_alone_is_new_says_so_and_sends_nothing(ranks):
    for message in ranks(2).run(_one_rank_changes)[1]:
        assert "fc: " in message and "rank 1 has the new shape (5, 32), and ranks [0] have" in message


def _many_shapes():
    layer, _ = _own_layer()
    with mock.patch.object(StoreGather, "put", autospec=True, side_effect=StoreGather.put) as put:
        counts = []
        for tokens in ([4, 4], [5, 6], [4, 5, 6], range(300)):
            for count in tokens:
                assert len(_run(layer, None, count)) == 2 * count
            counts.append(put.call_count)
    return counts


def test_only_new_shapes_are_compared_and_not_without_end(ranks):
    assert ranks(2).run(_many_shapes) == [[0, 2, 2, 256]] * 2


def _evaluating_alone():
    layer = _layer(USUAL | {"mode": None})
    with torch.no_grad(), Trace() as trace:
        for recipe in (DelayedScaling(), Float8RowwiseScaling()):
            _run(layer, recipe)
    return len(trace.collectives)


def test_a_layer_that_is_not_split_is_evaluated_without_the_other_ranks(ranks):
    assert ranks(2).run(_evaluating_alone) == [0, 0]


def _amax_group(recipes):
    return _error(_run, distfp8.Linear(16, 16), recipes[dist.get_rank()], 4, dist.new_group())


@pytest.mark.parametrize(
    "other", [Float8CurrentScaling(), Float8BlockScaling(), None], ids=["current", "blocks", "none"]
)
def test_ranks_of_an_amax_group(ranks, other):
    for message in ranks(2).run(_amax_group, [DelayedScaling(), other]):
        assert "amax_reduction_group differ in recipe (ranks [0]: DelayedScaling(" in message


def _after_a_restart():
    group = dist.new_group()
    StoreGather.in_group(group, "recipe").put({"recipe": "that before the restart"})
    dist.barrier()
    time.sleep(0.3 * dist.get_rank())
    with mock.patch.dict("os.environ", TORCHELASTIC_MAX_RESTARTS="3"):
        return _run(distfp8.Linear(16, 16), DelayedScaling(), 4, group).shape


def test_the_recipe_of_a_ranks_predecessor_is_no_mismatch(ranks):
    assert ranks(2).run(_after_a_restart) == [(4, 16)] * 2


def _pipeline_stages(recipes):
    layer, group, signal = distfp8.Linear(16, 16), dist.new_group(), torch.zeros(1)
    with mock.patch("distfp8.checks.store.PATIENCE", 0.0):
        if dist.get_rank() == 1:
            dist.recv(signal, 0)
        try:
            _run(layer, recipes[dist.get_rank()], 4, group)
        except RuntimeError as error:
            return str(error)
        if dist.get_rank() == 0:
            dist.send(signal, 1)


@pytest.mark.parametrize(
    "recipe",
    [Float8BlockScaling(), DelayedScaling(reduce_amax=False), None],
    ids=["blocks", "unreduced", "none"],
)
def test_an_amax_group_that_is_not_used_may_span_pipeline_stages(ranks, recipe):
    assert ranks(2).run(_pipeline_stages, [recipe, recipe], timeout=60) == [None, None]
    # The later stage still hears of a difference, before it would wait for the first.
    first, second = ranks(2).run(_pipeline_stages, [recipe, DelayedScaling()], timeout=60)
    assert first is None and "differ in recipe" in second


def _sharded():
    recipe = [Float8CurrentScaling(), Float8BlockScaling()][dist.get_rank()]
    model = distfp8.convert(torch.nn.Sequential(torch.nn.Linear(16, 16)), recipe, fp8_all_gather=True)
    fully_shard(model, mesh=DeviceMesh.from_group(dist.group.WORLD, "cpu"))
    return _error(model, torch.ones(4, 16))


def test_ranks_that_gather_a_weight_in_fp8(ranks):
    for message in ranks(2).run(_sharded):
        assert "the FSDP ranks differ in recipe" in message and "ranks [1]: Float8BlockScaling" in message


def _validation_on_rank_0(name, others_go_on):
    layer, x, group = distfp8.Linear(16, 16), torch.randn(4, 16), dist.new_group()

    def forward():
        with distfp8.autocast(recipe=MAIN[name][0], amax_reduction_group=group):
            return layer(x).sum()

    forward().backward()
    if others_go_on:
        with pytest.raises(
            RuntimeError, match=r"ranks \[0\]: a forward pass; ranks \[1\]: a backward.*no_grad"
        ):
            if dist.get_rank() == 0:
                forward()
            forward().backward()
    elif dist.get_rank() == 0:
        group.get_group_store().set_timeout(datetime.timedelta(seconds=0.2))
        layer.eval()
        with (
            mock.patch("distfp8.checks.store.PATIENCE", 0.1),
            pytest.warns(UserWarning, match="eval mode with gradients on"),
            pytest.warns(UserWarning, match="waits for"),
            pytest.raises(RuntimeError, match=r"waits for the amax of ranks \[1\].*no_grad"),
        ):
            forward()
        group.get_group_store().set_timeout(datetime.timedelta(seconds=120))
    dist.barrier(group)


@pytest.mark.parametrize("others_go_on", [True, False])
@pytest.mark.parametrize("name", ["delayed", "current"])
def test_validation_with_gradients_on_one_rank(ranks, name, others_go_on):
    ranks(2).run(_validation_on_rank_0, name, others_go_on)
