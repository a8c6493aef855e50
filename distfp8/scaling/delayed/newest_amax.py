"""Whether an update has given a tensor a scale, which it does unless the tensor was all zeros."""

import torch
from torch import Tensor

from distfp8.capture import is_capturing


class NewestAmax:
    """A table's newest amax on the host. Making the copy does not wait for the device."""

    def __init__(self, amax: Tensor) -> None:
        self._values = torch.zeros(amax.shape, dtype=amax.dtype, device="cpu", pin_memory=amax.is_cuda)
        if not amax.is_meta:
            self._values.copy_(amax, non_blocking=True)
        self._copied = torch.cuda.current_stream(amax.device).record_event() if amax.is_cuda else None

    def is_positive(self, columns: range) -> bool:
        """Asked in the tensor's next pass, so it waits for nothing but the pass before."""
        # A capture may not wait, and has synchronized at its start.
        if self._copied is not None and not is_capturing():
            self._copied.synchronize()
        return bool(self._values.numpy()[columns].min() > 0)
