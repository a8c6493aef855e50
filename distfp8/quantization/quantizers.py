"""Quantizers: casts that users call themselves."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

import distfp8_kernels as kernels
from distfp8.parallel.layout import checked_group
from distfp8.quantization.plan import Cast, plan_for
from distfp8.quantization.standalone import Quantize, cast_matrix
from distfp8.quantization.tensor import Float8Tensor, as_matrix, plain
from distfp8.recipe import Recipe, Stateful
from distfp8.scaling.delayed.scale_bank import initial_state
from distfp8_kernels import PER_TENSOR, Block, QuantizedMatrix, ScaleRule


def _checked_epsilon(epsilon: float) -> float:
    if not 0 <= epsilon < float("inf"):
        raise ValueError(f"amax_epsilon must be finite and not negative, not {epsilon}")
    return epsilon


class Quantizer:
    """Makes `Float8Tensor`s in the FP8 type `dtype`. Gradients pass straight through."""

    def __init__(self, fp8_dtype: torch.dtype, rowwise: bool, columnwise: bool) -> None:
        if fp8_dtype not in kernels.FP8_MAX:
            raise ValueError(f"fp8_dtype must be torch.float8_e4m3fn or torch.float8_e5m2, not {fp8_dtype!r}")
        self.dtype = fp8_dtype
        self.rowwise_usage, self.columnwise_usage = rowwise, columnwise

    def _block(self) -> Block:
        return PER_TENSOR

    def _rule(self) -> ScaleRule:
        return kernels.PLAIN_RULE

    def _state(self, device: torch.device) -> tuple[Tensor | None, Tensor | None]:
        """The scale to use, and where the amax goes."""
        return None, None

    def _group(self) -> ProcessGroup | None:
        return None

    def _cast(
        self, matrix: Tensor, rowwise: bool, columnwise: bool
    ) -> tuple[QuantizedMatrix | None, QuantizedMatrix | None]:
        state, group = self._state(matrix.device), self._group()
        return cast_matrix(
            matrix, self.dtype, self._block(), self._rule(), *state, group, rowwise, columnwise
        )

    def __call__(self, tensor: Tensor) -> Float8Tensor:
        return self.quantize(tensor)

    def quantize(
        self, tensor: Tensor, *, out: Float8Tensor | None = None, dtype: torch.dtype | None = None
    ) -> Float8Tensor:
        """`dtype` is the high-precision type that the result reports; by default that of `tensor`."""
        if out is None:
            return self._new(plain(tensor), dtype or tensor.dtype)
        if dtype not in (None, out.dtype):
            raise ValueError(f"dtype is {dtype}, but out has {out.dtype}")
        return self.update_quantized(tensor, out)

    def _new(self, tensor: Tensor, dtype: torch.dtype) -> Any:
        usage = self.rowwise_usage, self.columnwise_usage
        if not torch.compiler.is_dynamo_compiling():
            return Quantize.apply(tensor, self._cast, dtype, *usage)
        from distfp8.quantization import traced_casts

        block, rule, group = self._block(), self._rule(), self._group()
        options = (rule.epsilon, rule.power_of_two, rule.e8m0), None if group is None else group.group_name
        extents = block.rows or 0, block.cols or 0
        return traced_casts.quantize(
            tensor, *self._state(tensor.device), dtype, usage, self.dtype, extents, *options
        )

    def update_quantized(self, src: Tensor, dst: Float8Tensor) -> Float8Tensor:
        """Casts `src` into the memory of `dst`, scale included."""
        return dst._write(self._cast, src)

    def make_empty(
        self, shape: Sequence[int], *, dtype: torch.dtype = torch.float32, device: Any = None
    ) -> Float8Tensor:
        """A tensor of zeros to write into."""
        zeros, usage = (
            as_matrix(torch.zeros(tuple(shape), device=device)),
            (self.rowwise_usage, self.columnwise_usage),
        )
        copies = cast_matrix(zeros, self.dtype, self._block(), self._rule(), None, None, None, *usage)
        return Float8Tensor(shape, dtype, *copies, self._cast)

    def set_usage(self, *, rowwise: bool | None = None, columnwise: bool | None = None) -> None:
        """Chooses the copies that later casts make. None leaves a choice as it is."""
        self.rowwise_usage = self.rowwise_usage if rowwise is None else rowwise
        self.columnwise_usage = self.columnwise_usage if columnwise is None else columnwise


class Float8Quantizer(Quantizer):
    """Casts with `scale` and folds the input's amax into `amax`. Both are held by reference."""

    def __init__(
        self,
        scale: Tensor,
        amax: Tensor,
        fp8_dtype: torch.dtype,
        *,
        rowwise: bool = True,
        columnwise: bool = True,
    ) -> None:
        super().__init__(fp8_dtype, rowwise, columnwise)
        for name, value in (("scale", scale), ("amax", amax)):
            if not isinstance(value, Tensor) or value.dtype != torch.float32 or value.numel() != 1:
                raise ValueError(f"{name} must be a float32 tensor with one element")
        self.scale, self.amax = scale, amax

    def _state(self, device: torch.device) -> tuple[Tensor | None, Tensor | None]:
        if not device == self.scale.device == self.amax.device:
            raise ValueError(f"the tensor is on {device}, but the quantizer on {self.scale.device}")
        return self.scale, self.amax


class Float8CurrentScalingQuantizer(Quantizer):
    """Takes the scale from the tensor itself. It keeps no state, so it follows the tensor's device.

    `with_amax_reduction` shares the scale over `amax_reduction_group`, or over all ranks if that is None.
    """

    def __init__(
        self,
        fp8_dtype: torch.dtype,
        device: Any = None,
        *,
        rowwise: bool = True,
        columnwise: bool = True,
        with_amax_reduction: bool = False,
        amax_reduction_group: ProcessGroup | None = None,
        force_pow_2_scales: bool = False,
        amax_epsilon: float = 0.0,
    ) -> None:
        super().__init__(fp8_dtype, rowwise, columnwise)
        if amax_reduction_group is not None and not with_amax_reduction:
            raise ValueError("amax_reduction_group needs with_amax_reduction=True")
        self.device = device
        self.with_amax_reduction, self.amax_reduction_group = with_amax_reduction, amax_reduction_group
        self.force_pow_2_scales, self.amax_epsilon = force_pow_2_scales, _checked_epsilon(amax_epsilon)

    def _rule(self) -> ScaleRule:
        return ScaleRule(epsilon=float(self.amax_epsilon), power_of_two=self.force_pow_2_scales)

    def _group(self) -> ProcessGroup | None:
        if not self.with_amax_reduction:
            return None
        group = dist.group.WORLD if self.amax_reduction_group is None else self.amax_reduction_group
        return checked_group(group, "amax_reduction_group")


class Float8BlockQuantizer(Quantizer):
    """One scale for 1x128 values (`block_scaling_dim` 1) or for 128x128 (2)."""

    def __init__(
        self,
        fp8_dtype: torch.dtype,
        *,
        rowwise: bool = True,
        columnwise: bool = True,
        amax_epsilon: float = 0.0,
        force_pow_2_scales: bool = True,
        block_scaling_dim: int = 2,
    ) -> None:
        super().__init__(fp8_dtype, rowwise, columnwise)
        if block_scaling_dim not in (1, 2):
            raise ValueError(f"block_scaling_dim must be 1 or 2, not {block_scaling_dim!r}")
        self.block_scaling_dim = block_scaling_dim
        self.force_pow_2_scales, self.amax_epsilon = force_pow_2_scales, _checked_epsilon(amax_epsilon)

    def _block(self) -> Block:
        return kernels.BLOCK_1X128 if self.block_scaling_dim == 1 else kernels.BLOCK_128X128

    def _rule(self) -> ScaleRule:
        return ScaleRule(epsilon=float(self.amax_epsilon), power_of_two=self.force_pow_2_scales)


class MXFP8Quantizer(Quantizer):
    """One E8M0 scale for 32 values."""

    def __init__(self, fp8_dtype: torch.dtype, *, rowwise: bool = True, columnwise: bool = True) -> None:
        super().__init__(fp8_dtype, rowwise, columnwise)

    def _block(self) -> Block:
        return kernels.BLOCK_1X32

    def _rule(self) -> ScaleRule:
        return kernels.MX_RULE


class _RecipeQuantizer(Quantizer):
    """For the casts of recipes that have no quantizer class of their own."""

    def __init__(self, cast: Cast) -> None:
        super().__init__(cast.dtype, True, True)
        self._described = cast

    def _block(self) -> Block:
        return self._described.block

    def _rule(self) -> ScaleRule:
        return self._described.rule


class RecipeState:
    """Quantizers for a recipe, with `scale` and `amax_history` if it is delayed. No layer updates them."""

    def __init__(self, recipe: Recipe, *, mode: str, num_quantizers: int = 1, device: Any = None) -> None:
        if mode not in ("forward", "backward"):
            raise ValueError(f"mode must be 'forward' or 'backward', not {mode!r}")
        uses = plan_for(recipe).uses
        # Slots in turn: activation, weight, output; or gradient, dgrad.
        names = ("activation", "weight", "activation") if mode == "forward" else ("gradient",)
        casts = [cast for name in names if isinstance(cast := uses[name].rowwise, Cast)]
        self._casts = [casts[slot % len(casts)] for slot in range(num_quantizers)]
        self.recipe, self.mode, self.num_quantizers, self.dtype = recipe, mode, num_quantizers, casts[0].dtype
        self.device = torch.get_default_device() if device is None else torch.device(device)
        if isinstance(recipe, Stateful):
            self.scale, self.amax_history = initial_state(
                recipe.amax_history_len, num_quantizers, self.device
            )
            for slot, cast in enumerate(self._casts):
                self.scale[slot] = cast.static_scale

    @classmethod
    def create(
        cls, recipe: Recipe, *, mode: str, num_quantizers: int = 1, device: Any = None
    ) -> "RecipeState":
        return cls(recipe, mode=mode, num_quantizers=num_quantizers, device=device)

    def make_quantizers(self) -> list[Quantizer]:
        return [self._quantizer(slot, cast) for slot, cast in enumerate(self._casts)]

    def _quantizer(self, slot: int, cast: Cast) -> Quantizer:
        dtype, power_of_two = cast.dtype, cast.rule.power_of_two
        if cast.source != "current":
            return Float8Quantizer(self.scale[slot : slot + 1], self.amax_history[0, slot : slot + 1], dtype)
        if cast.block == PER_TENSOR:
            return Float8CurrentScalingQuantizer(dtype, self.device, force_pow_2_scales=power_of_two)
        if cast.block in (kernels.BLOCK_1X128, kernels.BLOCK_128X128):
            dim = 1 + cast.is_symmetric
            return Float8BlockQuantizer(dtype, force_pow_2_scales=power_of_two, block_scaling_dim=dim)
        return MXFP8Quantizer(dtype) if cast.block == kernels.BLOCK_1X32 else _RecipeQuantizer(cast)
