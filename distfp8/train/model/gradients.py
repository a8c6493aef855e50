"""One flat buffer for all gradients: accumulated in place, and reduced during backward."""

import functools
from collections.abc import Sequence

from torch import Tensor, nn
from torch.distributed import ProcessGroup

import distfp8
from distfp8.linear.state import named_linear_states
from distfp8.optim.clipping import local_share
from distfp8.parallel.collectives import InFlight, all_reduce

# In elements. Vectorized kernels need each view to start on a 16-byte boundary, and GEMMs like more.
_ALIGNMENT = 64


def _padded_size(parameter: Tensor) -> int:
    return -(-parameter.numel() // _ALIGNMENT) * _ALIGNMENT


def counts_in_norm(parameter: Tensor, tp_group: ProcessGroup | None) -> bool:
    """A parameter that every TP rank holds whole must count once."""
    return tp_group is None or tp_group.rank() == 0 or getattr(parameter, "tensor_model_parallel", False)


def squared_norm(counted: list[Tensor], copies: list[Tensor]) -> Tensor:
    """This rank's share. Its `copies` of what another rank counts add nothing, unless they are not finite."""
    device = (counted or copies)[0].device
    return (local_share(counted, 2, device) + 0 * local_share(copies, 2, device)).float()


class GradientBuffer:
    """Points each parameter's `.grad`, and each Linear weight's `main_grad`, into one tensor.

    `stages` hold all weights with a fused wgrad. When the last backward pass of a step has left a stage, the
    all-reduce of its weights starts. DDP cannot do this: it waits for autograd, which a fused wgrad avoids.
    """

    def __init__(
        self,
        model: nn.Module,
        stages: Sequence[nn.Module],
        tp_group: ProcessGroup | None,
        dp_group: ProcessGroup | None,
    ) -> None:
        self.model, self.tp_group, self.dp_group = model, tp_group, dp_group
        fused = {state.parameter() for stage in stages for _, state in named_linear_states(stage)}
        buckets = [[p for p in model.parameters() if p not in fused]]
        buckets += [[p for p in stage.parameters() if p in fused] for stage in stages]
        sizes = [[_padded_size(parameter) for parameter in bucket] for bucket in buckets]
        self.flat = buckets[0][0].new_zeros(sum(map(sum, sizes)))
        self._added_to, *of_stages = parts = self.flat.split([sum(bucket) for bucket in sizes])
        self._counted: list[Tensor] = []
        self._copies: list[Tensor] = []
        is_first_replica = dp_group is None or dp_group.rank() == 0
        for bucket, part, lengths in zip(buckets, parts, sizes, strict=True):
            for parameter, piece in zip(bucket, part.split(lengths), strict=True):
                parameter.grad = piece[: parameter.numel()].view_as(parameter)
                if parameter in fused:
                    vars(parameter)["main_grad"] = parameter.grad
                counts = is_first_replica and counts_in_norm(parameter, tp_group)
                (self._counted if counts else self._copies).append(parameter.grad)
        self._stages = stages
        self._to_watch: set[nn.Module] = set()
        self._in_flight: list[InFlight] = []
        if dp_group is not None:
            for stage, part in zip(stages, of_stages, strict=True):
                stage.register_forward_pre_hook(functools.partial(self._reduce_behind, part))

    def _start_reduction(self, part: Tensor) -> None:
        if self.dp_group is not None:
            self._in_flight.append(all_reduce(part, self.dp_group, async_op=True))

    def _reduce_behind(self, part: Tensor, stage: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        # Once: a stage that is recomputed runs its hooks again.
        if stage in self._to_watch:
            self._to_watch.remove(stage)
            inputs[0].register_hook(lambda _gradient: self._start_reduction(part))

    def start_microbatch(self, is_first: bool, is_last: bool) -> None:
        """The first microbatch overwrites the Linear weights' gradients, so only the others are zeroed."""
        self._to_watch = set(self._stages if is_last else ())
        if is_first:
            self._added_to.zero_()

    def reduce(self) -> None:
        """Sums over the ranks: each has already divided its loss by the tokens of the global batch."""
        if self.tp_group is not None:
            distfp8.reduce_sequence_parallel_grads(self.model, self.tp_group)
        self._start_reduction(self._added_to)
        while self._in_flight:
            self._in_flight.pop().wait()

    def squared_norm(self) -> Tensor:
        """Sums to the whole model's over all ranks."""
        return squared_norm(self._counted, self._copies)
