"""One flat fp32 buffer for all gradients: accumulated in place, reduced and clipped once a step."""

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.nn.utils import get_total_norm

import distfp8
from distfp8.functional.site import named_sites
from distfp8.parallel.collectives import all_reduce

# In elements. Vectorized kernels need each view to start on a 16-byte boundary, and GEMMs like more.
_ALIGNMENT = 64


def _padded_size(parameter: Tensor) -> int:
    return -(-parameter.numel() // _ALIGNMENT) * _ALIGNMENT


def counts_in_norm(parameter: Tensor, tp_group: ProcessGroup | None) -> bool:
    """A parameter that every TP rank holds whole must count once."""
    return tp_group is None or tp_group.rank() == 0 or getattr(parameter, "tensor_model_parallel", False)


def clip_factor(norm: Tensor, max_norm: float) -> Tensor:
    return torch.clamp(max_norm / (norm + 1e-6), max=1.0)


class GradientBuffer:
    """Points each parameter's `.grad`, and each Linear weight's `main_grad`, into one tensor.

    DDP cannot do this job: it reduces what autograd accumulates, and a fused wgrad goes around autograd.
    """

    def __init__(
        self, model: nn.Module, tp_group: ProcessGroup | None, dp_group: ProcessGroup | None
    ) -> None:
        self.model, self.tp_group, self.dp_group = model, tp_group, dp_group
        fused = {site.parameter() for _, site in named_sites(model)}
        parameters = sorted(model.parameters(), key=lambda parameter: parameter in fused)
        sizes = [_padded_size(parameter) for parameter in parameters]
        self.flat = parameters[0].new_zeros(sum(sizes))
        self._added_to = self.flat[: sum(sizes[: len(sizes) - len(fused)])]
        self._counted: list[Tensor] = []
        for parameter, piece in zip(parameters, self.flat.split(sizes), strict=True):
            parameter.grad = piece[: parameter.numel()].view_as(parameter)
            if parameter in fused:
                vars(parameter)["main_grad"] = parameter.grad
            if counts_in_norm(parameter, tp_group):
                self._counted.append(parameter.grad)

    def start_step(self) -> None:
        """The first microbatch overwrites the Linear weights' gradients, so only the others are zeroed."""
        self._added_to.zero_()

    def reduce(self) -> None:
        """Sums over the ranks: each has already divided its loss by the tokens of the global batch."""
        if self.tp_group is not None:
            distfp8.reduce_sequence_parallel_grads(self.model, self.tp_group)
        if self.dp_group is not None:
            all_reduce(self.flat, self.dp_group)

    def clip(self, max_norm: float) -> Tensor:
        """Returns the whole model's gradient norm before clipping. A `max_norm` of 0 only measures."""
        norm = get_total_norm(self._counted)
        if self.tp_group is not None:
            norm = all_reduce(norm.square(), self.tp_group).wait().sqrt()
        if max_norm:
            self.flat.mul_(clip_factor(norm, max_norm))
        return norm
