"""Combines all ranks' accumulators: three all-reduces whose size depends only on what is logged."""

import itertools
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from distfp8.debug import world
from distfp8.debug.expert_names import logged_name
from distfp8.debug.output.reader import Record
from distfp8.debug.stats import formulas, maxloc
from distfp8.debug.stats.collector import Measurement
from distfp8.debug.stats.formulas import Totals
from distfp8.debug.stats.replicas import ReplicaCheck
from distfp8.debug.stats.stat_names import COLUMNS, Source
from distfp8_kernels import statistics_buffer as buffer


class Key(NamedTuple):
    """A row of the messages. `age` is how many steps ago the tensor was observed, which is mostly 0."""

    layer: str
    tensor: str
    source: Source
    age: int
    expert: int | None


class Reduced(NamedTuple):
    """On the host. The tensors are [keys, len(COLUMNS)], packed with ranks."""

    values: Tensor
    negated_lowest: Tensor
    highest: Tensor
    has_non_finite: bool
    # Some rank has keys or messages that the others do not know, so the rest is incomplete.
    has_unshared: bool
    # By row, for weights whose replicas differ.
    replicas: dict[int, Record]


def _all_reduce(message: Tensor, op: dist.ReduceOp.RedOpType) -> Tensor:
    if world.size() > 1 and message.numel():
        dist.all_reduce(message, op=op)
    return message


def _shares(counted: list[tuple[int, Measurement]], rows: int) -> np.ndarray:
    """[rows, 2]: the weight of this rank's sums, and how many copies of a weight they then amount to."""
    shares = np.zeros((rows, 2))
    # Each layer's weight is measured once a step, so more measurements mean that layers share a name.
    repeats = Counter(row for row, _ in counted)
    for row, measurement in counted:
        tp_size = 1 if measurement.tp_group is None else measurement.tp_group.size()
        shares[row, 0] = 1 if measurement.sharded else 1 / tp_size
        if measurement.tensor == "weight":
            shares[row, 1] += 1 / tp_size / repeats[row]
    return shares


def reduce(
    keys: list[Key],
    counted: list[tuple[int, Measurement]],
    watched: list[int],
    accumulators: Tensor,
    has_unshared: bool,
) -> Reduced:
    """All ranks know the `keys`. `counted` has this rank's measurements, each after its row among them.

    The `watched` accumulators are searched for NaN and inf, whether they are counted or not.
    """
    rank, device, rows = world.rank(), accumulators.device, len(keys)
    weights = [row for row, key in enumerate(keys) if (key.tensor, key.source.kind) == ("weight", "ordinary")]
    replica_check = ReplicaCheck(weights if world.size() > 1 else [])
    wanted = [0] * rows
    for row, measurement in counted:
        wanted[row] |= measurement.columns
    # One copy to the device carries all four.
    lists = [measurement.row for _, measurement in counted], [row for row, _ in counted], wanted, watched
    indices = torch.tensor(list(itertools.chain(*lists)), dtype=torch.int64, device=device)
    sources, target, wanted_bits, searched = indices.split([len(part) for part in lists])
    weight, copies = torch.from_numpy(_shares(counted, rows)).to(device).unbind(1)
    local = formulas.merge(accumulators[sources], target, rows)

    # The first all-reduce finds the extremes, and the ranks that have them.
    own = formulas.statistics(local)
    unwanted = (wanted_bits[:, None] >> torch.arange(len(COLUMNS), device=device)) & 1 == 0
    extremes = maxloc.pack(torch.cat([-own, own, local.fields[:, buffer.MAX :]], dim=1), rank)
    extremes[:, : 2 * len(COLUMNS)].masked_fill_(unwanted.repeat(1, 2), maxloc.ABSENT)
    non_finite = accumulators[searched, buffer.NANS : buffer.INFS + 1].any().view(1)
    replicas = replica_check.message(counted, own, rank)
    message = torch.cat([extremes.flatten(), replicas, non_finite, extremes.new_full((1,), has_unshared)])
    extremes, tail = _all_reduce(message, dist.ReduceOp.MAX).split([extremes.numel(), len(replicas) + 2])
    extremes = extremes.view(rows, 2 * len(COLUMNS) + buffer.WIDTH - buffer.MAX)

    # The second gives the sums, and so the mean. The third gives the deviation from it.
    sums = torch.cat([local.fields[:, : buffer.MAX], local.total[:, None]], dim=1) * weight[:, None]
    sums = _all_reduce(torch.cat([sums, copies[:, None]], dim=1), dist.ReduceOp.SUM)
    # Data-parallel ranks hold the same weight, and any of them may have skipped its layer.
    copies = sums[:, -1].clamp(min=1)
    sums = sums[:, :-1] / copies[:, None]
    total, count = sums[:, -1], sums[:, buffer.COUNT]
    deviation = _all_reduce(local.deviation_from(total / count) * weight, dist.ReduceOp.SUM) / copies
    fields = torch.cat([sums[:, :-1], maxloc.unpack_values(extremes[:, 2 * len(COLUMNS) :])], dim=1)
    values = maxloc.pack(formulas.statistics(Totals(fields, total, deviation)), 0)

    # One copy to the host carries all results.
    table = torch.cat([values, extremes[:, : 2 * len(COLUMNS)]], dim=1)
    table, replicas, shared_flags = (
        torch.cat([table.flatten(), tail]).cpu().split([table.numel(), len(replicas), 2])
    )
    flags = shared_flags.numpy()
    values, negated_lowest, highest = table.view(rows, 3, len(COLUMNS)).unbind(1)
    differences = replica_check.differences(replicas) if len(replicas) else {}
    return Reduced(values, negated_lowest, highest, bool(flags[0]), bool(flags[1]), differences)


def _readable(values: Tensor) -> list[float]:
    """fp32 values as they are, and others without the digits that the packing has made up."""
    values = values + 0.0  # No negative zeros.
    exact = (values.float() == values).tolist()
    return [v if is_exact else float(f"{v:.9g}") for v, is_exact in zip(values.tolist(), exact, strict=True)]


def records(reduced: Reduced, keys: list[Key], step: int) -> Iterator[Record]:
    present = reduced.highest != maxloc.ABSENT
    replicas = dict(reduced.replicas)
    values, lowest, highest = (packed[present] for packed in reduced[:3])
    for (row, column), value, low, low_rank, high, high_rank in zip(
        present.nonzero().tolist(),
        _readable(maxloc.unpack_values(values)),
        _readable(-maxloc.unpack_values(lowest)),
        maxloc.unpack_ranks(lowest).tolist(),
        _readable(maxloc.unpack_values(highest)),
        maxloc.unpack_ranks(highest).tolist(),
        strict=True,
    ):
        key = keys[row]
        yield {
            "step": step - key.age,
            "layer": logged_name(key.layer, key.expert),
            **({} if key.expert is None else {"expert": key.expert}),
            "tensor": key.tensor,
            "stat": key.source.label(COLUMNS[column]),
            "value": value,
            "lowest": {"rank": low_rank, "value": low},
            "highest": {"rank": high_rank, "value": high},
            **({"replicas": replicas.pop(row)} if row in replicas else {}),
        }
