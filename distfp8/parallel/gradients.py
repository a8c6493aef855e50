"""The gradients that sequence parallelism leaves incomplete."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from distfp8.parallel import collectives
from distfp8.parallel.layout import checked_group


def _own_group(model: nn.Module | Iterable[Tensor]) -> ProcessGroup:
    modules = model.modules() if isinstance(model, nn.Module) else ()
    groups = {group for module in modules if (group := getattr(module, "tp_group", None)) is not None}
    if len(groups) != 1:
        raise ValueError(f"pass tp_group: it cannot be told from {len(groups)} tensor-parallel groups")
    return groups.pop()


@torch.no_grad()
def reduce_sequence_parallel_grads(
    model: nn.Module | Iterable[Tensor], tp_group: ProcessGroup | None = None
) -> None:
    """Sums the gradient of every parameter marked `sequence_parallel` over the TP group.

    Call it once a step, after the last backward. It takes one collective and covers `grad` and
    `main_grad`. The default group is the one that the model's layers use.
    """
    for module in model.modules() if isinstance(model, nn.Module) else ():
        # FSDP2 replaces Parameters, and with them the marks that our layers gave them.
        if hasattr(module, "_tag_parameters"):
            module._tag_parameters()  # type: ignore[operator]
    parameters = model.parameters() if isinstance(model, nn.Module) else dict.fromkeys(model)
    gradients: dict[tuple[int, int], Tensor] = {}
    for parameter in parameters:
        if parameter.requires_grad and getattr(parameter, "sequence_parallel", False):
            for gradient in (parameter.grad, getattr(parameter, "main_grad", None)):
                if gradient is not None:
                    gradient = gradient.to_local() if hasattr(gradient, "to_local") else gradient
                    # `grad` may be `main_grad` under another name.
                    gradients[gradient.data_ptr(), gradient.numel()] = gradient
    if not gradients:
        return
    group = checked_group(_own_group(model) if tp_group is None else tp_group, "tp_group")
    if group is None:
        return
    targets = list(gradients.values())
    flat = collectives.all_reduce(torch.cat([target.reshape(-1) for target in targets]), group).wait()
    sums = flat.split([target.numel() for target in targets])
    torch._foreach_copy_(targets, [part.view_as(target) for part, target in zip(sums, targets, strict=True)])
