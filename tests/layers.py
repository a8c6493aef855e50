"""Builds sharded layers and runs them on slices of whole tensors, for comparison with an oracle."""

import functools

import torch
import torch.distributed as dist

import distfp8
import oracle
from distfp8.recipe import DelayedScaling, Float8CurrentScaling, Format

# name: (the product's recipe, the oracle's layer)
RECIPES = {
    "delayed": (DelayedScaling(), functools.partial(oracle.Linear, oracle.Delayed)),
    "current": (Float8CurrentScaling(), functools.partial(oracle.Linear, oracle.Current)),
    "current e4m3": (
        Float8CurrentScaling(fp8_format=Format.E4M3),
        functools.partial(oracle.Linear, oracle.Current, oracle.E4M3),
    ),
    "delayed e4m3, margin, short": (
        DelayedScaling(margin=2, fp8_format=Format.E4M3, amax_history_len=2),
        functools.partial(oracle.Linear, oracle.Delayed, oracle.E4M3, margin=2, length=2),
    ),
    "delayed most recent, warm": (
        DelayedScaling(margin=1, amax_compute_algo="most_recent", warm_start=True),
        functools.partial(oracle.Linear, oracle.Delayed, margin=1, most_recent=True, warm_start=True),
    ),
}
MODES = [(mode, sp) for mode in (None, "column", "row") for sp in (False, True)]


def tolerance(device):
    # FP8 tensor cores keep about 14 bits while they accumulate.
    return 1e-5 if device == "cpu" else 2e-3


def step(layer, x, dy, recipe, group=None, **forward):
    """One forward and backward pass from no gradients. Returns output, dgrad and wgrad."""
    x = x.detach().clone().requires_grad_()
    layer.zero_grad()
    with distfp8.autocast(enabled=recipe is not None, recipe=recipe, amax_reduction_group=group):
        y = layer(x, **forward)
    y.backward(dy)
    return y.detach(), x.grad, layer.weight.grad


def scales(layer):
    meta = layer.fp8_meta
    slots = (meta["scaling_fwd"], meta["scaling_bwd"])
    return torch.cat([tensor.flatten() for s in slots for tensor in (s.scale, s.amax_history)])


class Sharding:
    """Which slice of each whole tensor a TP rank holds."""

    def __init__(self, mode, sequence_parallel, group):
        self.mode, self.sequence_parallel, self.group = mode, sequence_parallel, group

    def _part(self, whole, dim):
        if self.group is None:
            return whole
        return whole if dim is None else whole.chunk(self.group.size(), dim)[self.group.rank()]

    def _tokens_or_features(self, whole, features_split_by):
        return self._part(
            whole, -1 if self.mode == features_split_by else 0 if self.sequence_parallel else None
        )

    def input(self, whole):
        return self._tokens_or_features(whole, "row")

    def output(self, whole):
        return self._tokens_or_features(whole, "column")

    def weight(self, whole):
        return self._part(whole, {None: None, "column": 0, "row": 1}[self.mode])

    def bias(self, whole):
        return self._part(whole, 0 if self.mode == "column" else None)

    def wholes(self, name, part):
        """The whole output, dgrad or wgrad of each data-parallel replica, from all ranks' parts."""
        if self.group is None:
            return [part]
        parts, size = [None] * dist.get_world_size(), self.group.size()
        dist.all_gather_object(parts, part)
        if name == "wgrad":
            if self.mode is None and self.sequence_parallel:
                return parts
            dim = {None: None, "column": 0, "row": 1}[self.mode]
        else:
            by_features = self.mode == ("column" if name == "output" else "row")
            dim = -1 if by_features else 0 if self.sequence_parallel else None
        replicas = [parts[start : start + size] for start in range(0, len(parts), size)]
        return [shards[0] if dim is None else torch.cat(shards, dim) for shards in replicas]

    def layer(self, weight, bias=None, **options):
        layer = distfp8.Linear(
            *reversed(weight.shape),
            bias=bias is not None,
            parallel_mode=self.mode,
            sequence_parallel=self.sequence_parallel,
            tp_group=self.group,
            device=weight.device,
            params_dtype=weight.dtype,
            **options,
        )
        with torch.no_grad():
            layer.weight.copy_(self.weight(weight))
            if bias is not None:
                layer.bias.copy_(self.bias(bias))
        return layer

    def check(self, layer, x, dy, recipe, expected, limit=1e-5, **forward):
        """A step on this rank's slices must give the slices of `expected`: output, dgrad, wgrad."""
        y, dx, _ = step(layer, self.input(x), self.output(dy), recipe, **forward)
        distfp8.reduce_sequence_parallel_grads(layer)
        oracle.assert_close(y, self.output(expected[0]), limit)
        oracle.assert_close(dx, self.input(expected[1]), limit)
        oracle.assert_close(layer.weight.grad, self.weight(expected[2]), limit)


def uneven(*shape):
    """Random values that grow along the first and the last axis, so that no two shards share an amax."""
    first = torch.linspace(0.3, 2, shape[0]).view(-1, *[1] * (len(shape) - 1))
    return torch.randn(shape) * first * torch.linspace(0.5, 3, shape[-1])
