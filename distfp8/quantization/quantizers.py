"""Quantizers: casts that users call themselves."""

import abc
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

import distfp8_kernels as kernels
from distfp8.parallel.collectives import all_reduce_max
from distfp8.parallel.layout import checked_group
from distfp8.quantization.plan import Cast, plan_for
from distfp8.quantization.scale_bank import initial_state
from distfp8.quantization.tensor import Float8Tensor, as_matrix, plain
from distfp8.recipe import Recipe
from distfp8_kernels import Fp8Matrix, ScaleRule


class _Quantize(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, quantizer: "Quantizer", dtype: torch.dtype) -> Float8Tensor:
        copies = quantizer._cast(as_matrix(tensor), quantizer.rowwise_usage, quantizer.columnwise_usage)
        return Float8Tensor(tensor.shape, dtype, *copies, quantizer._cast)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient, None, None


class Quantizer(abc.ABC):
    """Makes `Float8Tensor`s in the FP8 type `dtype`. Gradients pass straight through."""

    def __init__(self, fp8_dtype: torch.dtype, rowwise: bool, columnwise: bool) -> None:
        if fp8_dtype not in kernels.FP8_MAX:
            raise ValueError(f"fp8_dtype must be torch.float8_e4m3fn or torch.float8_e5m2, not {fp8_dtype!r}")
        self.dtype = fp8_dtype
        self.rowwise_usage, self.columnwise_usage = rowwise, columnwise

    @abc.abstractmethod
    def _cast(
        self, matrix: Tensor, rowwise: bool, columnwise: bool
    ) -> tuple[Fp8Matrix | None, Fp8Matrix | None]:
        """The rowwise and the columnwise copy."""

    def __call__(self, tensor: Tensor) -> Float8Tensor:
        return self.quantize(tensor)

    def quantize(
        self, tensor: Tensor, *, out: Float8Tensor | None = None, dtype: torch.dtype | None = None
    ) -> Float8Tensor:
        """`dtype` is the high-precision type that the result reports; by default that of `tensor`."""
        if out is None:
            return _Quantize.apply(plain(tensor), self, dtype or tensor.dtype)
        if dtype not in (None, out.dtype):
            raise ValueError(f"dtype is {dtype}, but out has {out.dtype}")
        return self.update_quantized(tensor, out)

    def update_quantized(self, src: Tensor, dst: Float8Tensor) -> Float8Tensor:
        """Casts `src` into the memory of `dst`, scale included."""
        return dst._write(self._cast, src)

    def make_empty(
        self, shape: Sequence[int], *, dtype: torch.dtype = torch.float32, device: Any = None
    ) -> Float8Tensor:
        """A tensor of zeros to write into."""
        zeros = as_matrix(torch.zeros(tuple(shape), dtype=torch.uint8, device=device)).view(self.dtype)
        matrix = Fp8Matrix(zeros, zeros.new_ones(1, dtype=torch.float32))
        result = Float8Tensor(shape, dtype, matrix, None, self._cast)
        result.update_usage(self.rowwise_usage, self.columnwise_usage)
        return result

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

    def _cast(
        self, matrix: Tensor, rowwise: bool, columnwise: bool
    ) -> tuple[Fp8Matrix | None, Fp8Matrix | None]:
        if not matrix.device == self.scale.device == self.amax.device:
            raise ValueError(f"the tensor is on {matrix.device}, but the quantizer on {self.scale.device}")
        scale, amax = self.scale.detach().view(1), self.amax.detach().view(1)
        return kernels.cast(
            matrix, self.dtype, scale=scale, record_amax=amax, rowwise=rowwise, columnwise=columnwise
        )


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
        if not 0 <= amax_epsilon < float("inf"):
            raise ValueError(f"amax_epsilon must be finite and not negative, not {amax_epsilon}")
        self.device = device
        self.with_amax_reduction, self.amax_reduction_group = with_amax_reduction, amax_reduction_group
        self.force_pow_2_scales, self.amax_epsilon = force_pow_2_scales, amax_epsilon

    def _cast(
        self, matrix: Tensor, rowwise: bool, columnwise: bool
    ) -> tuple[Fp8Matrix | None, Fp8Matrix | None]:
        amax = kernels.amax(matrix)
        if self.with_amax_reduction:
            group = checked_group(self.amax_reduction_group or dist.group.WORLD, "amax_reduction_group")
            if group is not None:
                all_reduce_max(amax, group)
        rule = ScaleRule(epsilon=float(self.amax_epsilon), power_of_two=self.force_pow_2_scales)
        return kernels.cast(matrix, self.dtype, amax=amax, rule=rule, rowwise=rowwise, columnwise=columnwise)


class RecipeState:
    """Quantizers for a recipe, with `scale` and `amax_history` if it is delayed. No layer updates them."""

    def __init__(self, recipe: Recipe, *, mode: str, num_quantizers: int = 1, device: Any = None) -> None:
        if mode not in ("forward", "backward"):
            raise ValueError(f"mode must be 'forward' or 'backward', not {mode!r}")
        cast = plan_for(recipe).uses["activation" if mode == "forward" else "gradient"].rowwise
        assert isinstance(cast, Cast)
        self.recipe, self.mode, self.num_quantizers, self._cast = recipe, mode, num_quantizers, cast
        self.dtype = cast.dtype
        self.device = torch.get_default_device() if device is None else torch.device(device)
        if cast.source == "delayed":
            length = recipe.amax_history_len  # type: ignore[attr-defined]
            self.scale, self.amax_history = initial_state(length, num_quantizers, self.device)

    @classmethod
    def create(
        cls, recipe: Recipe, *, mode: str, num_quantizers: int = 1, device: Any = None
    ) -> "RecipeState":
        return cls(recipe, mode=mode, num_quantizers=num_quantizers, device=device)

    def make_quantizers(self) -> list[Quantizer]:
        if self._cast.source == "delayed":
            slots = zip(self.scale.split(1), self.amax_history[0].split(1), strict=True)
            return [Float8Quantizer(scale, amax, self.dtype) for scale, amax in slots]
        power_of_two = self._cast.rule.power_of_two
        return [
            Float8CurrentScalingQuantizer(self.dtype, self.device, force_pow_2_scales=power_of_two)
            for _ in range(self.num_quantizers)
        ]
