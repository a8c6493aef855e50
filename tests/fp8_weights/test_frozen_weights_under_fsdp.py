"""FSDP2 shards the bytes of frozen FP8 weights."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard
from torch.distributed.fsdp._fully_shard import _fsdp_init
from torch.distributed.tensor import Shard, distribute_tensor

import block_oracle
import distfp8
import oracle
import recipes
from distfp8 import _compat
from fp8_weight_helpers import CURRENT, assert_same, run
from layers import uneven
from probes import Trace

pytestmark = pytest.mark.filterwarnings("ignore:.*MXFP8 is emulated")


class Adapted(nn.Module):
    """Frozen layers with uneven and empty shards, and one that trains."""

    def __init__(self):
        super().__init__()
        self.adapter, self.up, self.gate = nn.Linear(32, 32), nn.Linear(32, 161), nn.Linear(161, 1)
        self.experts = distfp8.GroupedLinear(3, 161, 16, single_grouped_weight=True, name="experts")
        self.requires_grad_(False).adapter.requires_grad_()

    def forward(self, x):
        hidden = self.up(self.adapter(x))
        return self.experts(hidden, [3, 0, 5]) * self.gate(hidden)


def _mesh():
    return dist.DeviceMesh.from_group(dist.group.WORLD, "cpu")


def _frozen(recipe=CURRENT, seed=0):
    torch.manual_seed(seed)
    return distfp8.convert(Adapted(), recipe, skip_thin=False, frozen_weights="fp8")


def _sharded(model, **options):
    for module in (model.up, model):
        fully_shard(module, mesh=_mesh(), **options)
    return model


def _assert_runs_like(model, whole):
    x = torch.linspace(-2, 3, 256).sin().view(8, 32)
    for _ in range(2):
        y, dx, *gradients = run(model, x, None)
        assert_same([y, dx, *(each.full_tensor() for each in gradients)], run(whole, x, None))


def _sharding_changes_no_bit():
    for name in ("current", "rowwise", "blockwise", "mxfp8"):
        recipe = recipes.MAIN[name][0]
        model, whole = _sharded(_frozen(recipe)), _frozen(recipe)
        _assert_runs_like(model, whole)
        assert model.up.weight.to_local().rows.data.untyped_storage().nbytes() == 81 * 32
        assert torch.equal(model.state_dict()["up.weight"].full_tensor(), whole.up.weight.dequantize())
    with Trace() as trace, torch.no_grad():
        model.up(torch.ones(8, 32))
    # The bytes, and the bias in fp32.
    assert [(each.dtype, each.numel) for each in trace.collectives] == [(torch.uint8, 162 * (32 + 4))]
    _assert_runs_like(_sharded(_frozen(), offload_policy=CPUOffloadPolicy(pin_memory=False)), _frozen())

    policy = MixedPrecisionPolicy(torch.bfloat16)
    x, layers = uneven(8, 32).bfloat16(), [_frozen().up.bfloat16() for _ in range(2)]
    assert_same([fully_shard(layers[0].float(), mesh=_mesh(), mp_policy=policy)(x)], [layers[1](x)])


def _loads(folder):
    with torch.device("meta"):
        model = _sharded(_frozen())
    torch.manual_seed(0)
    values, whole = Adapted().state_dict(), _frozen()
    state = {key: distribute_tensor(values[key], _mesh(), [Shard(0)]) for key, _ in model.named_parameters()}
    model.to_empty(device="cpu").load_state_dict(state)
    _assert_runs_like(model, whole)
    assert model.up.weight.to_local().rows.written is None
    _assert_runs_like(model.to("cpu"), whole)

    distfp8.save_checkpoint(folder / "ours", model)
    dcp.save(model.state_dict(), checkpoint_id=folder / "torch")
    same, other, unsharded = _sharded(_frozen()), _sharded(_frozen(seed=1)), _frozen(seed=1)
    distfp8.load_checkpoint(folder / "ours", same)
    _assert_runs_like(same, whole)
    distfp8.load_checkpoint(folder / "ours", unsharded)
    dcp.load(state := other.state_dict(), checkpoint_id=folder / "torch")
    other.load_state_dict(state)
    x = uneven(8, 32)
    for each in (other, unsharded):
        oracle.assert_close(each.up(x), whole.up(x), 1e-6)


def _ranks_that_drew_other_values_get_one_scale():
    weights = [_frozen(seed=rank).experts.weight.dequantize()[0] * (1 + rank) for rank in range(2)]
    layer = nn.Linear(161, 16, bias=False).requires_grad_(False)
    layer.weight.copy_(weights[dist.get_rank()])
    fully_shard(distfp8.convert(layer, frozen_weights="fp8"), mesh=_mesh())
    x, joined = uneven(8, 161), torch.cat([weights[0][:8], weights[1][8:]])
    expected = [block_oracle.round_trip(each, (None, None), oracle.E4M3) for each in (x, joined)]
    oracle.assert_close(layer(x), expected[0] @ expected[1].T)


def _a_weight_that_fsdp_moves_stays_frozen():
    layer = _frozen().up
    # As from the host to a GPU.
    getattr(_fsdp_init, _compat.FSDP_MOVING)([layer.weight], [], torch.device("meta"))
    assert layer.weight.is_meta and not fully_shard(layer, mesh=_mesh()).weight.requires_grad


def _refusals():
    with pytest.raises(ValueError, match="only along dimension 0"):
        fully_shard(_frozen().up, mesh=_mesh(), shard_placement_fn=lambda each: Shard(each.dim() - 1))
    model = _sharded(_frozen())
    with pytest.raises(RuntimeError, match="rounded away"):
        model.up.weight.add_(1e-4)
    with pytest.raises(RuntimeError, match="cannot be trained if FSDP2 shards it"):
        distfp8.optim.AdamW([model.up.weight.requires_grad_()]).step()


@pytest.mark.parametrize(
    "case",
    [
        _sharding_changes_no_bit,
        _ranks_that_drew_other_values_get_one_scale,
        _a_weight_that_fsdp_moves_stays_frozen,
        _refusals,
    ],
)
def test_on_two_ranks(ranks, case):
    ranks(2).run(case)


def test_loading_into_shards(ranks, tmp_path):
    ranks(2).run(_loads, tmp_path)
