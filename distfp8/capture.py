"""Whether a CUDA graph is being captured. Its replays will run the kernels, and none of our Python."""

import torch

WARM_UP = "Run one whole step before the capture."


def is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def refuse_capture(what: str, remedy: str = WARM_UP) -> None:
    if is_capturing():
        raise RuntimeError(f"{what} cannot be captured in a CUDA graph. {remedy}")
