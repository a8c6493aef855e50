"""Mistakes in a training script that would otherwise train on, with wrong numbers."""

import copy
import subprocess
import sys
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import distfp8
from distfp8.recipe import MixedScaling
from ranks import grid


def _warnings_of(function, *args):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        function(*args)
    return [str(warning.message) for warning in caught if warning.category is UserWarning]


def _train(model, before_step=lambda: None, steps=4, optimizers=1):
    parameters = list(model.parameters())
    steppers = [torch.optim.SGD(parameters[i::optimizers], lr=0.1) for i in range(optimizers)]
    for _ in range(steps):
        with distfp8.autocast():
            loss = model(torch.randn(4, 16)).square().sum()
        loss.backward()
        before_step()
        for optimizer in steppers:
            optimizer.step()
            optimizer.zero_grad()


def _mlp(group, sequence_parallel=False):
    options = {"tp_group": group, "set_parallel_mode": True, "sequence_parallel": sequence_parallel}
    return distfp8.LayerNormMLP(16, 32, name="mlp", **options)


def _sequence_parallel(reduces, sharded):
    tp_group, dp_group = grid(2)
    model = _mlp(tp_group, sequence_parallel=True)
    if sharded:
        fully_shard(model, mesh=DeviceMesh.from_group(dp_group, "cpu"))
    torch.manual_seed(dist.get_rank())

    def before_step():
        if reduces:
            distfp8.reduce_sequence_parallel_grads(model)
        dist.barrier()  # Or a fast rank finds no checksum yet.

    # Ranks need not have as many optimizers.
    return _warnings_of(_train, model, before_step, 22, 1 + dist.get_rank() % 2)


@pytest.mark.parametrize("sharded", [False, True])
def test_a_forgotten_sequence_parallel_sum(ranks, sharded):
    size = 4 if sharded else 2
    assert ranks(size).run(_sequence_parallel, True, sharded) == [[]] * size
    for (message,) in ranks(size).run(_sequence_parallel, False, sharded):
        assert message.startswith("mlp: layer_norm_weight should be the same on all tensor-parallel")


def _summing(calls_in_step):
    model, calls = _mlp(dist.group.WORLD, sequence_parallel=True), iter(calls_in_step)

    def before_step():
        for _ in range(next(calls)):
            distfp8.reduce_sequence_parallel_grads(model)

    return _warnings_of(_train, model, before_step, len(calls_in_step))


def test_a_sequence_parallel_sum_after_each_microbatch(ranks):
    # As with steps that a gradient scaler skips.
    assert ranks(2).run(_summing, [9, 1, 2, 2, 1, 3, 2, 1]) == [[], []]
    for (message,) in ranks(2).run(_summing, [2] * 7):
        assert "more than once a step" in message


def _local_clipping():
    model = _mlp(dist.group.WORLD)

    def before_step():
        nn.utils.clip_grad_norm_(model.parameters(), 1e-2)
        dist.barrier()

    return _warnings_of(_train, model, before_step)


def test_clipping_by_each_ranks_own_norm(ranks):
    for (message,) in ranks(2).run(_local_clipping):
        assert "Clip by the norm over all ranks" in message


def _wrapped(wrapper, spans_tp):
    tp_group, dp_group = grid(2)
    model, group = _mlp(tp_group), dist.group.WORLD if spans_tp else dp_group
    if wrapper == "DistributedDataParallel":
        model = DistributedDataParallel(model, process_group=group)
    else:
        fully_shard(model, mesh=DeviceMesh.from_group(group, "cpu"))
    try:
        return _warnings_of(_train, model)
    except RuntimeError as error:
        return str(error)


@pytest.mark.parametrize("wrapper", ["DistributedDataParallel", "fully_shard"])
def test_data_parallelism_over_the_tensor_parallel_ranks(ranks, wrapper):
    assert ranks(4).run(_wrapped, wrapper, False) == [[]] * 4
    for rank, message in enumerate(ranks(4).run(_wrapped, wrapper, True)):
        assert f"is split over ranks {[[0, 1], [2, 3]][rank // 2]}" in message and wrapper in message


def _main_grad_under_ddp():
    layer = distfp8.Linear(16, 16, fuse_wgrad_accumulation=True)
    layer.weight.main_grad = torch.zeros(16, 16)
    return _warnings_of(DistributedDataParallel(layer), torch.ones(4, 16))


def test_ddp_does_not_see_main_grad(ranks):
    for (message,) in ranks(2).run(_main_grad_under_ddp):
        assert "does not average main_grad" in message


def _main_grad_under_fsdp():
    layer = distfp8.Linear(16, 16, fuse_wgrad_accumulation=True)
    fully_shard(layer, mesh=DeviceMesh.from_group(dist.group.WORLD, "cpu"))
    layer.weight.main_grad = torch.zeros(16, 16)
    with pytest.raises(RuntimeError, match="FSDP2 cannot reduce the gradients of fuse_wgrad_accumulation"):
        layer(torch.ones(4, 16))


def test_fsdp_refuses_main_grad(ranks):
    ranks(2).run(_main_grad_under_fsdp)


def _unsplit():
    return _warnings_of(lambda: distfp8.TransformerLayer(16, 32, 2, tp_group=dist.group.WORLD))


def test_a_tp_group_that_splits_nothing(ranks):
    for (message,) in ranks(2).run(_unsplit):
        assert "set_parallel_mode=True" in message


def test_autocast_around_the_whole_loop():
    layer = distfp8.Linear(16, 16)
    assert not _warnings_of(_train, layer, lambda: None, 9, 2)
    with distfp8.autocast():
        (message,) = _warnings_of(_train, layer, lambda: None, 9)
    assert "have not moved for 3 optimizer steps" in message and "not the whole loop" in message


def test_autocast_in_a_process_with_none_of_our_layers():
    program = "import distfp8\nwith distfp8.autocast(): pass"
    assert (
        "distfp8.convert"
        in subprocess.run([sys.executable, "-c", program], capture_output=True).stderr.decode()
    )


@pytest.mark.parametrize(
    "init_method",
    [
        lambda w: torch.full_like(w, 3),
        lambda w: w.fill_(3),
        lambda w: w.data.T.fill_(3),
        lambda w: w.fill_(3).sum(),
    ],
    ids=["returns", "in place", "a view", "returns something else"],
)
def test_an_init_method_may_return_the_weight(init_method):
    assert torch.equal(distfp8.Linear(8, 8, init_method=init_method).weight, torch.full((8, 8), 3.0))


@pytest.mark.filterwarnings("ignore:convert leaves out")
@pytest.mark.parametrize("padded", [False, True])
def test_torchs_encoder_is_evaluated_in_fp8(padded):
    plain = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32, dropout=0.0, batch_first=True), 2)
    model, x = distfp8.convert(copy.deepcopy(plain)), torch.randn(2, 5, 16)
    mask = torch.arange(5) >= torch.tensor([[5], [3]]) if padded else None
    trained = model(x, src_key_padding_mask=mask)
    with torch.no_grad():
        torch.testing.assert_close(model.eval()(x, src_key_padding_mask=mask), trained)
    assert (trained - plain(x, src_key_padding_mask=mask)).abs().max() > 1e-3


@pytest.mark.parametrize(
    "option",
    [{"margin": 1}, {"amax_history_len": 4}, {"amax_compute_algo": "most_recent"}, {"warm_start": True}],
)
def test_history_options_without_a_history(option):
    with pytest.raises(ValueError, match=f"{next(iter(option))} must be left out"):
        MixedScaling(**option)
    assert MixedScaling(weight="delayed", **option) != MixedScaling(weight="delayed")
