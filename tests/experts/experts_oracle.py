"""Experts as so many dense oracles, and a `GroupedLinear` to compare with them."""

import torch

import distfp8
import oracle
from layers import uneven


class HighPrecision:
    def step(self, x, weight, bias, dy):
        x, weight, dy = (each.detach().double().cpu() for each in (x, weight, dy))
        return x @ weight.T + (0 if bias is None else bias.detach().cpu()), dy @ weight, dy.T @ x


class Experts:
    def __init__(self, dense, count):
        self.experts = [dense() for _ in range(count)]

    def step(self, x, counts, weight, bias, dy):
        """Output, dgrad, and wgrad as [experts, out, in]."""
        biases = [None] * len(counts) if bias is None else bias
        parts = zip(self.experts, x.split(counts), weight, biases, dy.split(counts), strict=True)
        y, dx, dw = zip(*(_step(expert, *tensors) for expert, *tensors in parts), strict=True)
        return torch.cat(y), torch.cat(dx), torch.stack(dw)


def _step(expert, x, weight, bias, dy):
    if len(x) or isinstance(expert, oracle.Linear):
        # A delayed expert with no tokens still measures its weight.
        y, dx, dw = expert.step(
            *(each if len(each) else each.new_zeros(1, each.shape[1]) for each in (x, weight)),
            bias,
            dy if len(x) else dy.new_zeros(1, dy.shape[1]),
        )
        return y[: len(x)], dx[: len(x)], dw
    return tuple(torch.zeros(each.shape, dtype=torch.float64) for each in (dy, x, weight))


def weights(count, out_features, in_features):
    """No two experts have the same amax."""
    return uneven(count, out_features, in_features) / 8


def tokens(counts, features):
    sizes = torch.tensor([1 + index % 3 for index in range(len(counts))])
    return uneven(sum(counts), features) * sizes.repeat_interleave(torch.tensor(counts))[:, None]


def layer_with(weight, bias=None, single=False, sizes=None, **options):
    """`sizes` are (out, in) of the whole layer, if `weight` is a shard."""
    layer = distfp8.GroupedLinear(
        len(weight),
        *reversed(sizes or weight.shape[1:]),
        bias=bias is not None,
        params_dtype=weight.dtype,
        device=weight.device,
        single_grouped_weight=single,
        single_grouped_bias=single,
        **options,
    )
    layer.load_state_dict({"weight": weight} | ({} if bias is None else {"bias": bias}))
    return layer


def stacked(layer, kind="weight", field="grad"):
    found = [getattr(p, field) for name, p in layer.named_parameters() if name.startswith(kind)]
    return found[0] if hasattr(layer, kind) else torch.stack(found)


def step(layer, x, counts, dy, recipe, group=None, **forward):
    x = x.detach().clone().requires_grad_()
    layer.zero_grad()
    with distfp8.autocast(recipe is not None, recipe=recipe, amax_reduction_group=group):
        y = layer(x, counts, **forward)
    y.backward(dy)
    return y.detach(), x.grad, stacked(layer)


def assert_each_expert_close(found, expected, counts, limit=1e-5):
    """One norm over all would hide a small expert."""
    for ours, theirs in zip(found, expected, strict=True):
        sizes = 1 if ours.dim() == 3 else counts
        for a, b in zip(ours.split(sizes), theirs.split(sizes), strict=True):
            oracle.assert_close(a, b, limit)
