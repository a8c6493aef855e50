"""Our linear layers with Megatron's constructors, returns and checkpoints."""

from typing import Any

import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.transformer.utils import make_sharded_tensors_for_checkpoint
from megatron.core.utils import get_tensor_model_parallel_group_if_none
from torch import Tensor
from torch.distributed import ProcessGroup

from distfp8.linear.steps import LinearStep
from distfp8.megatron.dense_layer import DenseLayer
from distfp8.megatron.norm import device_of
from distfp8.megatron.patches import apply_patches
from distfp8.megatron.place import find_place
from distfp8.megatron.settings import check_supported, refuse_if_set, scope_of
from distfp8.nn.classic import row_sections
from distfp8.nn.layernorm_linear import LayerNormLinear
from distfp8.nn.linear import Linear
from distfp8.nn.tensor_parallel import GemmShape, InitMethod, TensorParallelModule, initialize, skip_init
from distfp8.parallel.differentiable import join_features, split_features, sum_gradient

_UNSUPPORTED = (
    "is_expert",
    "skip_weight_param_allocation",
    "keep_master_weight_for_test",
    "embedding_activation_buffer",
    "grad_output_buffer",
    "disable_grad_reduce",
)
_SPLIT_AXES = {"column": {"weight": 0, "bias": 0}, "row": {"weight": 1}, None: {}}


class _Adapter(TensorParallelModule):
    """Comes before `Linear` or `LayerNormLinear` among a class's bases, whose constructor it calls."""

    # The schedule sets this to True before each step. Without one it stays None, and nothing is cached.
    is_first_microbatch: bool | None = None
    # Megatron sets this where it recomputes a norm. The FP8 copy that we save is the smaller anyway.
    save_original_input = False

    def __init__(
        self,
        mode: str | None,
        input_size: int,
        output_size: int,
        *,
        config: Any,
        init_method: InitMethod,
        bias: bool = True,
        skip_bias_add: bool = False,
        stride: int = 1,
        tp_comm_buffer_name: str | None = None,
        tp_group: ProcessGroup | None = None,
        pg_collection: Any = None,
        name: str | None = None,
        **unsupported: Any,
    ) -> None:
        apply_patches()
        check_supported(config)
        refuse_if_set(unsupported, _UNSUPPORTED)
        if tp_group is None and pg_collection is not None:
            tp_group = pg_collection.tp
        place, group = find_place(tp_comm_buffer_name), get_tensor_model_parallel_group_if_none(tp_group)
        if isinstance(place.spec, DenseLayer) and place.layer_index is not None:
            place.spec.check(config, place.layer_index)
        scope = scope_of(config, place.layer_index)
        base: Any = super()
        base.__init__(
            input_size,
            output_size,
            parallel_mode=mode,
            sequence_parallel=config.sequence_parallel,
            tp_group=group,
            init_method=skip_init,
            bias=bias,
            return_bias=skip_bias_add,
            params_dtype=config.params_dtype,
            device=device_of(config),
            name=place.name or name,
            delay_wgrad_compute=getattr(config, "delay_wgrad_compute", False),
            **self._norm_options(config),
        )
        self.config, self._group, self.explicit_expert_comm = config, group, False
        self.input_size, self.output_size, self.skip_bias_add = input_size, output_size, skip_bias_add
        # Megatron zeroes `main_grad`, and may run its schedule twice before a step.
        self._linear_state.own_scope, self._linear_state.overwrites_main_grad = scope, False
        sections = row_sections(mode or "column", output_size, stride)
        self._reinitialize(init_method if config.perform_initialization else skip_init, sections)

    def _norm_options(self, config: Any) -> dict[str, Any]:
        return {}

    def _initial_values(self, gemm: GemmShape, init_method: InitMethod, like: Tensor) -> list[Tensor]:
        """The numbers that Megatron's own layers draw."""
        if init_method is skip_init:
            return [like]
        if self.config.use_cpu_initialization:
            return super()._initial_values(
                gemm, init_method, torch.empty(0, dtype=torch.float32, device="cpu")
            )
        shard = torch.empty_like(like)
        with tensor_parallel.get_cuda_rng_tracker().fork():
            initialize(shard, init_method)
        return [shard]

    def _step(self, index: int, with_bias: bool, is_first_microbatch: bool | None) -> LinearStep:
        step = super()._step(index, with_bias, is_first_microbatch)
        weight = step.weight[0]
        if hasattr(weight, "__fsdp_param__") or hasattr(weight, "get_main_grad"):
            raise ValueError("distfp8 does not support use_megatron_fsdp")
        # Under Megatron's DDP, whatever the config says: its LM head refuses that option without Apex.
        fuses = hasattr(weight, "main_grad") and hasattr(weight, "grad_added_to_main_grad")
        return step._replace(fuse_wgrad=fuses)

    def _as_input(self, x: Tensor) -> Tensor:
        is_wide = getattr(self.config, "fp32_residual_connection", False)
        return x.to(self._linear_state.parameter().dtype) if is_wide else x

    def _take_first_microbatch(self) -> bool | None:
        is_first = self.is_first_microbatch
        if is_first:
            self.is_first_microbatch = False
        return None if getattr(self.config, "disable_parameter_transpose_cache", False) else is_first

    def _pair(self, x: Tensor) -> tuple[Tensor, Tensor | None]:
        result = super().forward(self._as_input(x), self._take_first_microbatch())
        return result if self.skip_bias_add else (result, None)

    def sharded_state_dict(
        self, prefix: str = "", sharded_offsets: tuple[Any, ...] = (), metadata: dict[str, Any] | None = None
    ) -> dict[str, Any]:
        axes = _SPLIT_AXES[self._gemms[0].mode]
        replicas = (metadata or {}).get("dp_cp_group") or parallel_state.get_data_parallel_group(True)
        return make_sharded_tensors_for_checkpoint(
            self.state_dict(keep_vars=True),
            prefix,
            axes,
            sharded_offsets,
            tp_group=self._group,
            dp_cp_group=replicas,
        )


class _Column(_Adapter):
    def __init__(
        self, input_size: int, output_size: int, *, gather_output: bool = False, **options: Any
    ) -> None:
        super().__init__("column", input_size, output_size, **options)
        self.gather_output, self.output_size_per_partition = gather_output, output_size // self.tp_size

    def forward(
        self, input_: Tensor, weight: Tensor | None = None, runtime_gather_output: bool | None = None
    ) -> tuple[Tensor, Tensor | None]:
        if weight is not None:
            raise ValueError(f"{self.name}: distfp8 does not support a weight that is passed to forward")
        output, bias = self._pair(input_)
        gathers = self.gather_output if runtime_gather_output is None else runtime_gather_output
        return join_features(output, self.tp_group) if gathers else output, bias


class ColumnParallelLinear(_Column, Linear):  # type: ignore[misc]
    """Splits the output features. Returns (output, the bias if `skip_bias_add`)."""


class LayerNormColumnParallelLinear(_Column, LayerNormLinear):  # type: ignore[misc]
    """The norm that `config` names, fused with a `ColumnParallelLinear`."""

    def _norm_options(self, config: Any) -> dict[str, Any]:
        return {
            "eps": config.layernorm_epsilon,
            "normalization": config.normalization,
            "zero_centered_gamma": config.layernorm_zero_centered_gamma,
        }


class RowParallelLinear(_Adapter, Linear):
    """Splits the input features. Returns (output, the bias if `skip_bias_add`)."""

    def __init__(self, input_size: int, output_size: int, *, input_is_parallel: bool, **options: Any) -> None:
        super().__init__("row", input_size, output_size, **options)
        if self.sequence_parallel and not input_is_parallel:
            raise ValueError(f"{self.name}: sequence parallelism needs input_is_parallel=True")
        self.input_is_parallel, self.input_size_per_partition = input_is_parallel, input_size // self.tp_size

    def forward(self, input_: Tensor) -> tuple[Tensor, Tensor | None]:  # type: ignore[override]
        return self._pair(input_ if self.input_is_parallel else split_features(input_, self.tp_group))


class DownProjection(_Adapter, Linear):
    """Of multi-latent attention. Every rank has the whole weight, as in Transformer Engine's spec."""

    def __init__(
        self, input_size: int, output_size: int, *, gather_output: bool = False, **options: Any
    ) -> None:
        """`gather_output` changes nothing, because the output is whole."""
        super().__init__(None, input_size, output_size, **options)
        self._has_rotary_key = options.get("tp_comm_buffer_name") == "kv_down_proj"

    def forward(self, input_: Tensor) -> tuple[Tensor, Tensor | None]:  # type: ignore[override]
        output, bias = self._pair(input_)
        if self._has_rotary_key and self.tp_size > 1 and not self.sequence_parallel:
            # All ranks' heads read that key. Megatron sums its gradient only under sequence parallelism.
            latent, key = output.tensor_split([self.config.kv_lora_rank], -1)
            output = torch.cat((latent, sum_gradient(key, self.tp_group)), -1)
        return output, bias
