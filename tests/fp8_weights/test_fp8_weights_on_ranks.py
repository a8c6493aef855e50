"""Weights that exist only in FP8, under tensor parallelism and DDP, and in checkpoints."""

import warnings
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import block_oracle
import distfp8
import oracle
import recipes
from distfp8.recipe import Float8RowwiseScaling
from fp8_weight_helpers import CURRENT, all_bytes, assert_same, fp8_weights, pair, run
from layers import Sharding, uneven

# Its scales are no powers of two, so casting the decoded values again would not give the same bytes.
ROWWISE = Float8RowwiseScaling(use_power_2_scales=False)


def _shards_match_the_whole_oracle():
    weight, x, dy = uneven(256, 256) / 8, uneven(256, 256), uneven(256, 256)
    for name in ("current", "rowwise", "rowwise, plain wgrad", "blockwise"):
        recipe, expected = recipes.MAIN[name]
        results = expected().step(x, weight, None, dy)
        for mode, splits_tokens in (("column", True), ("row", False)):
            sharding = Sharding(mode, splits_tokens, dist.group.WORLD)
            with distfp8.quantized_model_init(recipe=recipe):
                layer = sharding.layer(weight)
            assert layer.weight.tp_layout.mode == mode
            assert torch.equal(layer.weight.take_master(), sharding.weight(weight))
            sharding.check(layer, x, dy, recipe, results)
            assert layer.weight.stored.host_values is None


def _late_groups_experts_and_writes_in_turn():
    group, x = dist.group.WORLD, uneven(8, 16)
    with torch.no_grad():
        late = pair(lambda: distfp8.Linear(16, 32, parallel_mode="column", tp_size=2), CURRENT)
    for each in late:
        each.set_tensor_parallel_group(group)
    assert late[0].weight.tp_layout.group is group
    assert_same(*(run(each, x, CURRENT) for each in late))

    # No write waits for another rank, and one of the two changes nothing.
    values = uneven(16, 16) if group.rank() else late[0].weight.dequantize().detach()
    for turn in range(2):
        for each in late if turn == group.rank() else ():
            each.weight.data.copy_(values)
        dist.barrier()
    assert_same(*(run(each, x, CURRENT) for each in late))

    for stacked in (False, True):
        options = {"parallel_mode": "row", "tp_group": group, "bias": False, "single_grouped_weight": stacked}
        experts = pair(lambda: distfp8.GroupedLinear(2, 32, 16, **options), ROWWISE)  # noqa: B023
        assert_same(*(run(each, x, ROWWISE, [3, 5]) for each in experts))


def _ddp():
    rank = dist.get_rank()
    torch.manual_seed(rank)
    with distfp8.quantized_model_init(recipe=ROWWISE):
        layer = distfp8.Linear(16, 32, bias=False)
    torch.manual_seed(0)
    ordinary, x = distfp8.Linear(16, 32, bias=False), uneven(2, 8, 16)[rank]
    assert_same(*(run(DistributedDataParallel(each), x, ROWWISE) for each in (layer, ordinary)))
    assert torch.equal(layer.weight.take_master(), ordinary.weight)

    # After a resume, the broadcast must not make the optimizer drop its master.
    writes, before = layer.weight.writes, all_bytes(layer)
    DistributedDataParallel(nn.Sequential(layer, nn.Linear(32, 8)))
    assert layer.weight.writes == writes
    assert_same(all_bytes(layer), before)
    with pytest.raises(RuntimeError, match="exists only in FP8"):
        dist.broadcast(layer.weight.data, 0)


def _dtensors_are_refused():
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

    mesh = dist.init_device_mesh("cpu", (2,))
    with pytest.raises(RuntimeError, match="FSDP2 cannot shard"):
        fully_shard(pair(lambda: distfp8.Linear(16, 16), CURRENT)[0], mesh=mesh)
    frozen = distfp8.convert(nn.Linear(16, 16).requires_grad_(False), frozen_weights="fp8")
    with pytest.raises(RuntimeError, match="cannot become a DTensor"):
        parallelize_module(frozen, mesh, ColwiseParallel())
    with pytest.raises(ValueError, match="sharded already"):
        distfp8.convert(fully_shard(nn.Linear(16, 16).requires_grad_(False), mesh=mesh), frozen_weights="fp8")


def _mlp(seed, group, in_fp8=True):
    torch.manual_seed(seed)
    with distfp8.quantized_model_init(in_fp8, ROWWISE):
        return distfp8.LayerNormMLP(16, 32, activation="swiglu", set_parallel_mode=True, tp_group=group)


def _checkpoints(folder):
    group, x = dist.group.WORLD, uneven(8, 16)
    model, whole = _mlp(0, group), _mlp(0, None, in_fp8=False)
    distfp8.save_checkpoint(folder / "new", model)
    other = _mlp(1, None)
    distfp8.load_checkpoint(folder / "new", other)
    assert torch.equal(other.fc1_weight.take_master(), whole.fc1_weight)

    expected = run(model, x, ROWWISE)
    for weight in fp8_weights(model):
        weight.take_master()
    distfp8.save_checkpoint(folder / "trained", model)
    resumed = _mlp(1, group)
    distfp8.load_checkpoint(folder / "trained", resumed)
    assert_same(run(resumed, x, ROWWISE), expected)
    assert_same(all_bytes(resumed), all_bytes(model))
    assert resumed.fc1_weight.get_high_precision_init_val() is None

    rounded = block_oracle.round_trip(whole.fc2_weight, (1, None), oracle.E4M3)
    for each in (other, whole):
        distfp8.load_checkpoint(folder / "trained", each)
    oracle.assert_close(whole.fc2_weight, rounded, 1e-7)
    oracle.assert_close(other.fc2_weight.dequantize(), rounded, 3e-7)


def _strictly(function, *args):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", category=UserWarning, module="distfp8")
        function(*args)


@pytest.mark.parametrize(
    "case",
    [_shards_match_the_whole_oracle, _late_groups_experts_and_writes_in_turn, _ddp, _dtensors_are_refused],
)
def test_on_two_ranks(ranks, case):
    ranks(2).run(_strictly, case)


def test_checkpoints_are_exact_in_their_layout_and_load_in_others(ranks, tmp_path):
    ranks(2).run(_strictly, _checkpoints, tmp_path)


def test_a_load_that_fails_leaves_the_weights_and_the_masters(tmp_path):
    distfp8.save_checkpoint(tmp_path, _mlp(0, None))
    model = _mlp(1, None)
    model.fc1_weight.take_master()
    before, writes, refusals = all_bytes(model), model.fc1_weight.writes, [ValueError("refused")]

    def refuse_once(*_):
        if refusals:
            raise refusals.pop()

    model.register_load_state_dict_post_hook(refuse_once)
    with pytest.raises(distfp8.CheckpointError, match="refused"):
        distfp8.load_checkpoint(tmp_path, model)
    assert_same(all_bytes(model), before)
    assert model.fc1_weight.writes == writes and model.fc1_weight.get_high_precision_init_val() is None


def test_a_checkpoint_of_format_1_loads():
    with distfp8.quantized_model_init(recipe=ROWWISE):
        layer = distfp8.Linear(16, 8)
    distfp8.load_checkpoint(Path(__file__).parent / "checkpoint_format_1", layer)
    values = torch.linspace(-1, 3, 128).view(8, 16)
    for copy, matrix in zip(layer.weight.copies, (values, values.T), strict=True):
        codes = block_oracle.encode(matrix, (1, None), oracle.E4M3)[0]
        assert torch.equal(copy.data[:, : codes.shape[1]].view(torch.uint8), codes)
