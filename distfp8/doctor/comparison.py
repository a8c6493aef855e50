"""Runs a check on a back end and on the CPU's reference, and compares the results."""

import os
import warnings
from collections.abc import Callable
from typing import NamedTuple
from unittest import mock

import torch
from torch import Tensor

from distfp8 import _compat

# There a kernel's first launch goes through Triton's dispatcher, and later ones do not.
CHECKED_TWICE = ("cuda",)


class Inputs:
    """Draws the same numbers for every device."""

    def __init__(self, device: torch.device, seed: int = 0) -> None:
        self.device, self._generator = device, torch.Generator().manual_seed(seed)

    def normal(self, *shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
        return torch.randn(shape, generator=self._generator).to(self.device, dtype)

    def extremes(self, rows: int, cols: int) -> Tensor:
        """Magnitudes from those that underflow to those that are clipped, and values that are not finite."""
        x = torch.randn(rows, cols, generator=self._generator) * torch.logspace(-5, 3, cols)
        x[1, 2], x[2, 3], x[3, 1] = torch.inf, torch.nan, 0.0
        return x.to(self.device, torch.bfloat16)


class Check(NamedTuple):
    name: str
    # Returns tensors, in any nesting of lists and tuples.
    compute: Callable[[Inputs], object]
    # The error allowed in any element, as a share of the tensor's largest. With 0 they must be equal.
    tolerance: float = 0.0


def _results(check: Check, backend: str, device: torch.device, seed: int) -> list[Tensor]:
    with mock.patch.dict(os.environ, DISTFP8_BACKEND=backend), warnings.catch_warnings():
        # The table of recipes says so.
        warnings.filterwarnings("ignore", ".*MXFP8 is emulated")
        warnings.filterwarnings("ignore", "DISTFP8_TUNING has no effect")
        leaves = _compat.tree_leaves(check.compute(Inputs(device, seed)))
        return [leaf.cpu() for leaf in leaves if isinstance(leaf, Tensor)]


def _difference(actual: Tensor, expected: Tensor, tolerance: float) -> str | None:
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return f"it is {actual.dtype} {tuple(actual.shape)}, not {expected.dtype} {tuple(expected.shape)}"
    if not expected.numel():
        return None
    actual, expected = actual.double().flatten(), expected.double().flatten()
    allowed = tolerance * expected.nan_to_num(0, 0, 0).abs().max().item()
    wrong = ~torch.isclose(actual, expected, rtol=0, atol=allowed, equal_nan=True)
    if not wrong.any():
        return None
    first = f"{actual[wrong][0].item():.8g}, not {expected[wrong][0].item():.8g}"
    return f"{int(wrong.sum()):,} of {len(wrong):,} values differ; the first is {first}"


def _fault(check: Check, backend: str, device: torch.device, seed: int) -> str | None:
    expected = _results(check, "reference", torch.device("cpu"), seed)
    try:
        actual = _results(check, backend, device, seed)
    except Exception as error:
        # A kernel that does not compile must not hide the others.
        return f"{type(error).__name__}: {' '.join(str(error).split())[-300:]}"
    if not any(tensor.numel() for tensor in expected):
        return "the check returned no tensors to compare"
    if len(actual) != len(expected):
        return f"{len(actual)} results, not {len(expected)}"
    for index, pair in enumerate(zip(actual, expected, strict=True), 1):
        if difference := _difference(*pair, check.tolerance):
            return f"in result {index} of {len(expected)}, {difference}"
    return None


def fault_of(check: Check, backend: str, device: torch.device) -> str | None:
    """What is wrong, if anything."""
    fault = _fault(check, backend, device, seed=0)
    if fault or device.type not in CHECKED_TWICE:
        return fault
    # New inputs, because reused memory still holds the right results of the old ones.
    fault = _fault(check, backend, device, seed=1)
    return fault and f"on the second run, {fault}"
