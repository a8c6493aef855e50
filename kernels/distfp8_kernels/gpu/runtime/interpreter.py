"""Repairs to Triton's interpreter."""

import contextlib
import dataclasses
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter

from distfp8_kernels.formats import FP8_MAX
from distfp8_kernels.gpu.runtime.dtypes import TRITON_DTYPES

_DTYPES = {triton_dtype: dtype for dtype, triton_dtype in TRITON_DTYPES.items()}


@contextlib.contextmanager
def one_launch() -> Iterator[None]:
    """Saves patching Triton's language for every device function call, which is most of the run time."""
    patch, scopes = interpreter._patch_lang, dict[str, Any]()

    def patch_once(function: Any) -> Any:
        if function.__module__ not in scopes:
            scopes[function.__module__] = patch(function)
            # Triton 3.6 calls int() on a 1-D array for a loop's bound, which NumPy 2.4 refuses.
            scopes[function.__module__].set_attr(tl.tensor, "__index__", lambda self: self.handle.data.item())
        return scopes[function.__module__]

    interpreter._patch_lang = patch_once
    try:
        # Kernels compute with inf and NaN on purpose.
        with np.errstate(all="ignore"), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "All-NaN")
            yield
    finally:
        interpreter._patch_lang = patch


def skip_overflow_checks() -> None:
    """The interpreter repeats each integer operation in 64 bits, for an assertion that it never makes."""
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)


def fix_float_conversion() -> None:
    """Makes the interpreter convert floats as a GPU does. Its own conversion rounds wrongly."""
    original = interpreter._convert_float

    def convert(values: np.ndarray, source: Any, target: Any, rounding: Any) -> np.ndarray:
        if source not in _DTYPES or target not in _DTYPES or getattr(rounding, "name", "RTNE") != "RTNE":
            return original(values, source, target, rounding)
        raw = torch.from_numpy(np.frombuffer(values.tobytes(), np.uint8).copy())
        wide = raw.view(_DTYPES[source]).float()
        if target.is_fp8():
            # cvt.satfinite: even inf becomes the largest value, and there is one NaN.
            limit = FP8_MAX[_DTYPES[target]]
            wide = torch.where(wide.isnan(), torch.nan, wide.clamp(-limit, limit))
        converted = wide.to(_DTYPES[target]).view(torch.uint8)
        return converted.numpy().view(f"uint{target.primitive_bitwidth}").reshape(values.shape)

    interpreter._convert_float = convert


def fix_bfloat16_dot() -> None:
    """The interpreter keeps bf16 as integers, and would multiply those."""
    original = interpreter.InterpreterBuilder.create_dot

    def widened(operand: Any) -> Any:
        if operand.dtype != tl.bfloat16:
            return operand
        return interpreter.TensorHandle((operand.data.astype(np.uint32) << 16).view(np.float32), tl.float32)

    def dot(builder: Any, a: Any, b: Any, *args: Any) -> Any:
        return original(builder, widened(a), widened(b), *args)

    interpreter.InterpreterBuilder.create_dot = dot


def fix_scalar_masks() -> None:
    """A comparison keeps its operands' type, so a scalar one spreads to integers. 3.9 refuses those."""
    original = interpreter.InterpreterBuilder.create_splat

    def splat(builder: Any, result_type: Any, scalar: Any) -> Any:
        if scalar.data.dtype == np.bool_:
            scalar = interpreter.TensorHandle(scalar.data, tl.int1)
        return original(builder, result_type, scalar)

    interpreter.InterpreterBuilder.create_splat = splat
