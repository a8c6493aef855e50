"""The gradients that sequence parallelism leaves incomplete."""

import warnings
from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from distfp8._compat import foreach_copy_
from distfp8.checks.replicas import replicas_of
from distfp8.parallel import collectives
from distfp8.parallel.layout import checked_group, ranks_of

# Skipped steps also bring several calls between two steps, but not this often in a row.
_STEPS_BEFORE_REMINDER = 5


def _own_group(model: nn.Module | Iterable[Tensor]) -> ProcessGroup:
    modules = model.modules() if isinstance(model, nn.Module) else ()
    found = dict.fromkeys(getattr(module, "tp_group", None) for module in modules)
    groups = {ranks_of(group): group for group in found if group is not None}
    if len(groups) != 1:
        raise ValueError(f"pass tp_group: it cannot be told from {len(groups)} tensor-parallel groups")
    return groups.popitem()[1]


def _count_call(parameter: Tensor, group: ProcessGroup) -> None:
    """Warns of a loop that sums after each microbatch, and so counts the earlier ones again."""
    step = replicas_of(group).steps
    last_step, calls, in_a_row = getattr(parameter, "_distfp8_sums", (None, 0, 0))
    calls, in_a_row = (calls + 1, in_a_row) if step == last_step else (1, in_a_row if calls > 1 else 0)
    in_a_row += calls == 2
    vars(parameter)["_distfp8_sums"] = step, calls, in_a_row
    if calls == 2 and in_a_row == _STEPS_BEFORE_REMINDER:
        warnings.warn(
            "reduce_sequence_parallel_grads runs more than once a step, and each call multiplies what was "
            "already summed. Call it only after the last backward pass.",
            stacklevel=4,
        )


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
    summed = None
    for parameter in parameters:
        if parameter.requires_grad and getattr(parameter, "sequence_parallel", False):
            for gradient in (parameter.grad, getattr(parameter, "main_grad", None)):
                if gradient is not None:
                    gradient = gradient.to_local() if hasattr(gradient, "to_local") else gradient
                    summed = parameter
                    # `grad` may be `main_grad` under another name.
                    gradients[gradient.data_ptr(), gradient.numel()] = gradient
    if summed is None:
        return
    group = checked_group(_own_group(model) if tp_group is None else tp_group, "tp_group")
    if group is None:
        return
    _count_call(summed, group)
    targets = list(gradients.values())
    flat = collectives.all_reduce(torch.cat([target.reshape(-1) for target in targets]), group).wait()
    sums = flat.split([target.numel() for target in targets])
    foreach_copy_(targets, [part.view_as(target) for part, target in zip(sums, targets, strict=True)])
