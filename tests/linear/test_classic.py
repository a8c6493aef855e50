import pytest
import torch

import distfp8
import oracle
from distfp8 import ColumnParallelLinear, RowParallelLinear
from layers import uneven
from ranks import grid
from recipes import MAIN


def _whole_tensors_in_and_out(kind):
    torch.manual_seed(1)
    weight, x, dy = (
        torch.nn.init.xavier_normal_(torch.empty(24, 16)),
        uneven(5, 16).requires_grad_(),
        uneven(5, 24),
    )
    torch.manual_seed(1)
    layer = kind(16, 24, tp_group=grid(2)[0], use_cpu_initialization=True)
    with distfp8.autocast(recipe=MAIN["current"][0]):
        y, bias = layer(x)
    y.backward(dy)
    expected = MAIN["current"][1]().step(x, weight, None, dy)
    part = expected[2].chunk(2, layer.weight.partition_dim)[layer.tp_group.rank()]
    for ours, theirs in zip((y, x.grad, layer.weight.grad), (*expected[:2], part), strict=True):
        oracle.assert_close(ours, theirs)
    assert bias is None


@pytest.mark.parametrize("kind", [ColumnParallelLinear, RowParallelLinear])
def test_by_default_they_take_and_give_whole_tensors(ranks, kind):
    ranks(2).run(_whole_tensors_in_and_out, kind)


def _a_gated_pair():
    def block(x, **options):
        torch.manual_seed(1)
        options |= {"skip_bias_add": True, "use_cpu_initialization": True}
        fc1 = ColumnParallelLinear(16, 48, gather_output=False, stride=2, **options)
        fc2 = RowParallelLinear(24, 16, input_is_parallel=True, **options)
        hidden, bias = fc1(x)
        assert bias is fc1.bias and fc1.weight.partition_stride == 2
        return fc2(torch.nn.functional.glu(hidden + bias))[0]

    group, x = grid(2)[0], uneven(6, 2, 16)
    ours = block(x.chunk(2)[group.rank()], tp_group=group, sequence_parallel_enabled=True)
    oracle.assert_close(ours, block(x).chunk(2)[group.rank()])
    with pytest.raises(ValueError, match="gather_output=False"):
        ColumnParallelLinear(4, 4, tp_group=group, sequence_parallel_enabled=True)
    with pytest.raises(ValueError, match="input_is_parallel=True"):
        RowParallelLinear(4, 4, tp_group=group, sequence_parallel=True)


def test_a_gated_pair_under_sequence_parallelism(ranks):
    ranks(2).run(_a_gated_pair)
