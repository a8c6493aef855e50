"""Passes that a tool runs only for their shapes. Their tensors hold anything, and must leave no trace."""

import sys

from distfp8 import _compat

_PIPELINING = "torch.distributed.pipelining.stage"


def has_fake_tensors() -> bool:
    return _compat.fake_mode() is not None


def is_dry_run() -> bool:
    if _PIPELINING in sys.modules:
        for frame in _compat.running_frames(*_compat.PIPELINE_SHAPE_INFERENCE):
            if frame.f_globals.get("__name__") == _PIPELINING:
                return True
    return _compat.fake_mode() is not None
