"""Which writes a weight that exists only in FP8 can take."""

import torch

from distfp8 import _compat

aten = torch.ops.aten
# These replace every value, so it does not matter that the old ones were rounded.
OVERWRITES = {aten.copy_, aten.fill_, aten.zero_, aten.normal_, aten.uniform_}
WOULD_ROUND = (
    "{} cannot change a weight that exists only in FP8, because small changes would be rounded away. Train "
    "it with distfp8.optim.AdamW, or give it whole new values with copy_. Merge an adapter into the "
    "high-precision model."
)


def refuse_merge() -> None:
    """PEFT may add its update to a clone and copy that back, which no operator tells from a load."""
    for frame in _compat.running_frames("merge", "unmerge"):
        if frame.f_globals.get("__name__", "").startswith("peft."):
            raise RuntimeError(WOULD_ROUND.format("PEFT's merge"))
