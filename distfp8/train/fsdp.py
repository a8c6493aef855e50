"""FSDP2 over the data-parallel ranks: each holds a part of its TP shard, its gradient and its Adam state."""

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.utils import get_total_norm

import distfp8
from distfp8.parallel.collectives import all_reduce
from distfp8.train.gradients import clip_factor, counts_in_norm
from distfp8.train.model import GPT
from distfp8.train.world import World


def shard_model(model: GPT, world: World) -> None:
    # Slow to import, and most launches never need it.
    from torch.distributed.fsdp import fully_shard

    for module in (*model.layers, model):
        sharded = fully_shard(module, mesh=world.dp_mesh)
        # Each rank has already divided its loss by the tokens of the global batch.
        sharded.set_gradient_divide_factor(1.0)
        sharded.set_force_sum_reduction_for_comms(True)
    for module in model.modules():
        # FSDP2 has replaced the Parameters, and with them their marks.
        if hasattr(module, "_tag_parameters"):
            module._tag_parameters()  # type: ignore[operator]


def _local_gradients(parameters: list[nn.Parameter]) -> list[Tensor]:
    return [parameter.grad.to_local() for parameter in parameters]  # type: ignore[union-attr]


class ShardedGradients:
    """GradientBuffer's job under FSDP2, which sums over the DP ranks in each backward pass."""

    def __init__(self, model: GPT, world: World) -> None:
        self.model, self.tp_group = model, world.tp_group
        # Listed now: after a validation, the model holds gathered Parameters in their place.
        self._parameters = list(model.parameters())
        self._counted = [shard for shard in self._parameters if counts_in_norm(shard, world.tp_group)]

    def start_step(self) -> None:
        for parameter in self._parameters:
            parameter.grad = None

    def reduce(self) -> None:
        if self.tp_group is not None:
            distfp8.reduce_sequence_parallel_grads(self.model, self.tp_group)

    @torch.no_grad()
    def clip(self, max_norm: float) -> Tensor:
        """Returns the whole model's gradient norm before clipping. A `max_norm` of 0 only measures."""
        norm = get_total_norm(_local_gradients(self._counted))
        if dist.group.WORLD is not None and dist.get_world_size() > 1:
            norm = all_reduce(norm.square(), dist.group.WORLD).wait().sqrt()
        if max_norm:
            torch._foreach_mul_(_local_gradients(self._parameters), clip_factor(norm, max_norm))
        return norm
