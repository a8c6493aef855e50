"""`ops.Linear`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from distfp8.nn.module import copy_with_parts
from distfp8.ops import fuser
from distfp8.ops.basic.basic_linear import BasicLinear
from distfp8.ops.basic.bias import Bias
from distfp8.ops.operation import Operation


class Linear(Operation):
    """A `BasicLinear` and a `Bias`. In row mode the bias comes after the sum over the ranks, so once."""

    basic_ops: Any
    __copy__ = copy_with_parts

    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        bias: bool = True,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
        tensor_parallel_mode: str | None = None,
        tensor_parallel_group: ProcessGroup | None = None,
        sequence_parallel: bool = False,
        rng_state_tracker_function: Callable[[], Any] | None = None,
        accumulate_into_main_grad: bool = False,
        name: str | None = None,
        delay_wgrad_compute: bool = False,
    ) -> None:
        super().__init__()
        self.in_features, self.out_features = in_features, out_features
        linear = BasicLinear(
            in_features,
            out_features,
            device=device,
            dtype=dtype,
            tensor_parallel_mode=tensor_parallel_mode,
            tensor_parallel_group=tensor_parallel_group,
            sequence_parallel=sequence_parallel,
            rng_state_tracker_function=rng_state_tracker_function,
            accumulate_into_main_grad=accumulate_into_main_grad,
            name=name,
            delay_wgrad_compute=delay_wgrad_compute,
        )
        self.basic_ops = nn.ModuleList([linear])
        if bias:
            is_split = tensor_parallel_mode == "column"
            self.basic_ops.append(
                Bias(
                    out_features,
                    device=device,
                    dtype=dtype,
                    tensor_parallel=is_split,
                    tensor_parallel_group=tensor_parallel_group if is_split else None,
                    sequence_parallel=linear.sequence_parallel and not is_split,
                )
            )

    @property
    def weight(self) -> nn.Parameter:
        return self.basic_ops[0].weight

    @property
    def bias(self) -> nn.Parameter | None:
        return self.basic_ops[1].bias if len(self.basic_ops) > 1 else None

    @property
    def name(self) -> str:
        return self.basic_ops[0].name

    @property
    def fp8_meta(self) -> dict[str, Any]:
        return self.basic_ops[0].fp8_meta

    @property
    def delay_wgrad_compute(self) -> bool:
        return self.basic_ops[0].delay_wgrad_compute

    def backward_dw(self) -> None:
        self.basic_ops[0].backward_dw()

    def __setattr__(self, name: str, value: Any) -> None:
        # nn.Module would take a Parameter for its own, past a property's setter.
        if name in ("weight", "name", "delay_wgrad_compute"):
            setattr(self.basic_ops[0], name, value)
        elif name != "bias":
            super().__setattr__(name, value)
        elif (value is None) != (self.bias is None):
            raise ValueError(f"{self.name}: whether there is a bias is settled by the argument `bias`")
        elif value is not None:
            self.basic_ops[1].bias = value

    def reset_parameters(self) -> None:
        for op in self.basic_ops:
            op.reset_parameters()

    def _run(self, x: Tensor) -> Tensor:
        return fuser.run(self.basic_ops, x, ())
