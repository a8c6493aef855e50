"""Which keys a query sees: Transformer Engine's mask types and windows, and masks as tensors."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from distfp8.compile.compiler_state import warn

MASK_TYPES = (
    "no_mask",
    "causal",
    "causal_bottom_right",
    "padding",
    "padding_causal",
    "padding_causal_bottom_right",
    "arbitrary",
)
_IGNORED = (
    "a 2-D attention_mask is ignored under a causal mask type, as in Transformer Engine. To hide padding, "
    "pass a mask of shape (batch, 1, 1, sequence)."
)


class Window(NamedTuple):
    """A query sees this many keys before and after the diagonal, and that one. -1 stands for all."""

    before: int
    after: int
    # Whether the diagonal ends at the last query and key. Else it starts at the first.
    bottom_right: bool

    @property
    def is_open(self) -> bool:
        return self.before < 0 and self.after < 0

    @property
    def is_causal(self) -> bool:
        return self.before < 0 and self.after == 0


def decided(condition: bool) -> bool:
    """In a graph, sizes compare to a symbol, even under `bool`. A branch makes what torch's kernels take."""
    return True if condition else False  # noqa: SIM210


def checked_mask_type(mask_type: str) -> str:
    spelled = str(mask_type).replace(",", "_").replace("causal_padding", "padding_causal")
    if spelled not in MASK_TYPES:
        raise ValueError(f"the attn_mask_type must be one of {', '.join(MASK_TYPES)}, not {mask_type!r}")
    return spelled


def checked_window_size(size: Any) -> tuple[int, int] | None:
    if size is None:
        return None
    if not isinstance(size, tuple | list) or len(size) != 2 or min(size) < -1:
        raise ValueError(f"window_size must be (tokens before, tokens after), with -1 for all, not {size!r}")
    return size[0], size[1]


def window_of(mask_type: str, size: tuple[int, int] | None) -> Window:
    before, after = size or (-1, -1)
    return Window(before, 0 if "causal" in mask_type else after, not mask_type.endswith("causal"))


def checked_mask(mask: Any, mask_type: str, shape: tuple[int, ...], has_lengths: bool) -> Tensor | None:
    """True hides a key. `shape` is (batch, heads, queries, keys). A pair hides queries and keys."""
    if mask is None:
        if mask_type == "arbitrary" or ("padding" in mask_type and not has_lengths):
            raise ValueError(f"the attn_mask_type {mask_type!r} needs an attention_mask")
        return None
    if isinstance(mask, tuple | list):
        mask = mask[0].transpose(-1, -2) | mask[1]
    if mask.dim() == 2 and mask_type.startswith("causal"):
        warn(_IGNORED)
        return None
    if mask.dtype != torch.bool:
        raise TypeError(f"attention_mask must be boolean, with True for what is hidden, not {mask.dtype}")
    if mask.dim() != 4 or not all(
        size == 1 or size == full for size, full in zip(mask.shape, shape, strict=True)
    ):
        raise ValueError(
            f"attention_mask must have 4 dimensions that broadcast to {shape}, as "
            f"(batch, 1, 1, sequence) does, not shape {tuple(mask.shape)}"
        )
    return mask
