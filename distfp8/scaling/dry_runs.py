"""Passes that a tool runs only for their shapes. Their tensors hold anything, and must leave no trace."""

import sys
from types import FrameType

import torch

_PIPELINING = "torch.distributed.pipelining.stage"
# What a `PipelineStage` without `input_args` calls, in different releases of torch.
_PROBES = ("_shape_inference", "_forward_metadata_inference")


def has_fake_tensors() -> bool:
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


def _is_probed_by_pipeline() -> bool:
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if frame.f_code.co_name in _PROBES and frame.f_globals.get("__name__") == _PIPELINING:
            return True
        frame = frame.f_back
    return False


def is_dry_run() -> bool:
    return has_fake_tensors() or (_PIPELINING in sys.modules and _is_probed_by_pipeline())
