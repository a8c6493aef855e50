"""What the policy of a selective checkpoint sees of a layer: one `aten.mm` for each forward GEMM.

It may cache any result that it sees, and hands those out in order when the region is recomputed. The
operators inside a layer change results in place, and differ between the two passes.
"""

import threading
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from distfp8 import _compat

T = TypeVar("T")
_POLICIES = _compat.SELECTIVE_CHECKPOINT_MODES


class _ThreadState(threading.local):
    # While policies are hidden, all dispatch modes that there were.
    modes: list[Any] | None = None


_state = _ThreadState()


def is_active() -> bool:
    if not _compat.count_dispatch_modes():
        return False
    return any(isinstance(mode, _POLICIES) for mode in _compat.dispatch_modes())


def is_hidden() -> bool:
    return _state.modes is not None


def _replace_modes(modes: list[Any]) -> list[Any]:
    before = [_compat.pop_dispatch_mode() for _ in range(_compat.count_dispatch_modes())][::-1]
    for mode in modes:
        _compat.push_dispatch_mode(mode)
    return before


def unseen(function: Callable[..., T], *args: Any) -> T:
    """`function(*args)`, which therefore is always recomputed."""
    if not is_active():
        return function(*args)
    modes, outer = _compat.dispatch_modes(), _state.modes
    _state.modes = _replace_modes([mode for mode in modes if not isinstance(mode, _POLICIES)])
    try:
        return function(*args)
    finally:
        _replace_modes(modes)
        _state.modes = outer


class _Factor(_compat.WrapperTensor):
    """Has a shape for the policy to read. Its product with anything is what `compute` returns."""

    compute: Callable[[], Tensor]

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func is not torch.ops.aten.mm.default:
            raise RuntimeError(f"a checkpoint policy cannot read the operands of an FP8 GEMM, as {func} does")
        return args[0].compute()

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"FP8 operand of shape {tuple(self.shape)}"


def seen_as_mm(
    compute: Callable[[], Tensor], sizes: tuple[int, int, int], dtype: torch.dtype, device: torch.device
) -> Tensor:
    """Inside `unseen`: `compute()`, or its result that a policy has saved. `sizes` are M, K and N."""
    assert _state.modes is not None
    left, right = (
        _compat.new_wrapper(_Factor, shape, dtype=dtype, device=device) for shape in (sizes[:2], sizes[1:])
    )
    left.compute = compute
    without_policies = _replace_modes(_state.modes)
    try:
        return torch.mm(left, right)
    finally:
        _replace_modes(without_policies)
