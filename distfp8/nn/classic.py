"""The tensor-parallel layers of Megatron-LM from before megatron-core, for its many forks."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from distfp8.nn.linear import Linear
from distfp8.nn.tensor_parallel import InitMethod, skip_init
from distfp8.parallel.differentiable import join_features, split_features


def row_sections(mode: str, output_size: int, stride: int) -> tuple[int, ...]:
    if stride < 1 or output_size % stride or (mode == "row" and stride != 1):
        raise ValueError(f"stride must divide output_size, and be 1 in a row-parallel layer, unlike {stride}")
    return (output_size // stride,) * stride if stride > 1 else ()


class _Classic(Linear):
    def __init__(
        self,
        mode: str,
        input_size: int,
        output_size: int,
        bias: bool,
        init_method: InitMethod,
        stride: int,
        keep_master_weight_for_test: bool,
        skip_bias_add: bool,
        *,
        tp_group: ProcessGroup | None = None,
        params_dtype: torch.dtype = torch.float32,
        use_cpu_initialization: bool = False,
        perform_initialization: bool = True,
        gradient_accumulation_fusion: bool = False,
        sequence_parallel_enabled: bool = False,
        sequence_parallel: bool = False,
        name: str | None = None,
        delay_wgrad_compute: bool = False,
    ) -> None:
        if keep_master_weight_for_test:
            raise ValueError("keep_master_weight_for_test is not supported")
        on_gpu = torch.cuda.is_available() and torch.get_default_device().type == "cpu"
        super().__init__(
            input_size,
            output_size,
            parallel_mode=mode,
            sequence_parallel=sequence_parallel or sequence_parallel_enabled,
            fuse_wgrad_accumulation=gradient_accumulation_fusion,
            tp_group=tp_group,
            init_method=skip_init,
            bias=bias,
            return_bias=skip_bias_add,
            params_dtype=params_dtype,
            device="cpu" if use_cpu_initialization else "cuda" if on_gpu else None,
            name=name,
            delay_wgrad_compute=delay_wgrad_compute,
        )
        self.input_size, self.output_size, self.skip_bias_add = input_size, output_size, skip_bias_add
        self._reinitialize(
            init_method if perform_initialization else skip_init, row_sections(mode, output_size, stride)
        )

    def _pair(self, x: Tensor, is_first_microbatch: bool | None) -> tuple[Tensor, Tensor | None]:
        result = super().forward(x, is_first_microbatch)
        return result if self.return_bias else (result, None)


class ColumnParallelLinear(_Classic):
    """Splits the output features over `tp_group`. Returns (output, the bias if `skip_bias_add`)."""

    def __init__(
        self,
        input_size: int,
        output_size: int,
        bias: bool = True,
        gather_output: bool = True,
        init_method: InitMethod = nn.init.xavier_normal_,
        stride: int = 1,
        keep_master_weight_for_test: bool = False,
        skip_bias_add: bool = False,
        *,
        async_tensor_model_parallel_allreduce: bool = True,
        **options: Any,
    ) -> None:
        """The all-reduce always runs behind wgrad. Forks turn that off only for SP, which has none."""
        settings = (bias, init_method, stride, keep_master_weight_for_test, skip_bias_add)
        super().__init__("column", input_size, output_size, *settings, **options)
        if gather_output and self.sequence_parallel:
            raise ValueError(f"{self.name}: sequence parallelism needs gather_output=False")
        self.gather_output, self.output_size_per_partition = gather_output, output_size // self.tp_size

    def forward(self, input_: Tensor, is_first_microbatch: bool | None = None) -> Any:  # type: ignore[override]
        output, bias = self._pair(input_, is_first_microbatch)
        return join_features(output, self.tp_group) if self.gather_output else output, bias


class RowParallelLinear(_Classic):
    """Splits the input features over `tp_group`. Returns (output, the bias if `skip_bias_add`)."""

    def __init__(
        self,
        input_size: int,
        output_size: int,
        bias: bool = True,
        input_is_parallel: bool = False,
        init_method: InitMethod = nn.init.xavier_normal_,
        stride: int = 1,
        keep_master_weight_for_test: bool = False,
        skip_bias_add: bool = False,
        **options: Any,
    ) -> None:
        settings = (bias, init_method, stride, keep_master_weight_for_test, skip_bias_add)
        super().__init__("row", input_size, output_size, *settings, **options)
        if self.sequence_parallel and not input_is_parallel:
            raise ValueError(f"{self.name}: sequence parallelism needs input_is_parallel=True")
        self.input_is_parallel, self.input_size_per_partition = input_is_parallel, input_size // self.tp_size

    def forward(self, input_: Tensor, is_first_microbatch: bool | None = None) -> Any:  # type: ignore[override]
        part = input_ if self.input_is_parallel else split_features(input_, self.tp_group)
        return self._pair(part, is_first_microbatch)
