"""Every Triton launch goes through `launch`."""

from typing import Any

import torch
import triton

INTERPRETED: bool = triton.knobs.runtime.interpret

if INTERPRETED:
    from distfp8_kernels.gpu.interpreter import fix_bfloat16_dot, fix_float_conversion, one_launch

    fix_float_conversion()
    fix_bfloat16_dot()


def ceil_div(length: int, step: int) -> int:
    # triton.cdiv is wrapped for use inside kernels, which costs microseconds on the host.
    return (length + step - 1) // step


def launch(kernel: Any, programs: int, args: tuple[Any, ...], **constants: Any) -> None:
    """Runs `kernel` on the device of its first argument, whichever device is current."""
    if INTERPRETED:
        with one_launch():
            kernel[(programs,)](*args, **constants)
    elif args[0].get_device() == torch.cuda.current_device():
        kernel[(programs,)](*args, **constants)
    else:
        with torch.cuda.device(args[0].device):
            kernel[(programs,)](*args, **constants)
