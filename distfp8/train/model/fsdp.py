"""FSDP2 over the data-parallel ranks: each holds a part of its TP shard, its gradient and its Adam state."""

import torch
from torch import Tensor, nn

import distfp8
from distfp8.train.model.gpt import GPT
from distfp8.train.model.gradients import counts_in_norm, squared_norm
from distfp8.train.model.world import World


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
        self._copies = [shard for shard in self._parameters if not counts_in_norm(shard, world.tp_group)]

    def start_microbatch(self, is_first: bool, is_last: bool) -> None:
        for parameter in self._parameters if is_first else ():
            parameter.grad = None

    def reduce(self) -> None:
        if self.tp_group is not None:
            distfp8.reduce_sequence_parallel_grads(self.model, self.tp_group)

    @torch.no_grad()
    def squared_norm(self) -> Tensor:
        return squared_norm(_local_gradients(self._counted), _local_gradients(self._copies))
