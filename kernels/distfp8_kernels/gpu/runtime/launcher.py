"""Every Triton launch goes through `launch`.

Triton spends most of a launch on finding out which compiled kernel the arguments need. `launch` asks it once
for each kind of arguments, and after that calls the compiled kernel itself.
"""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton
from triton.runtime import driver

INTERPRETED: bool = triton.knobs.runtime.interpret
# The short way uses Triton's internals, so only releases that it was checked against take it.
CHECKED_RELEASES = ("3.6", "3.7", "3.8", "3.9")
DIRECT = not INTERPRETED and ".".join(triton.__version__.split(".")[:2]) in CHECKED_RELEASES

if INTERPRETED:
    from distfp8_kernels.gpu.runtime import interpreter

    interpreter.skip_overflow_checks()
    interpreter.fix_float_conversion()
    interpreter.fix_scalar_masks()
    interpreter.fix_bfloat16_dot()
if DIRECT:
    from triton._C.libtriton import native_specialize_impl
    from triton.backends.nvidia.compiler import CUDABackend

_knobs = triton.knobs.runtime


@dataclass(frozen=True, eq=False)
class Constants:
    """All of a kernel's `tl.constexpr` arguments, and Triton's options."""

    values: dict[str, Any]


@functools.lru_cache(maxsize=None, typed=True)
def constants(**values: Any) -> Constants:
    """Equal values give the same object, so a launch finds its kernel without comparing them."""
    return Constants(values)


class _Ready(NamedTuple):
    run: Any
    function: int
    metadata: Any
    # The values of the parameters after the positional ones.
    named: tuple[Any, ...]
    # From Triton 3.8 on, `function` is unloaded when this dies.
    owner: Any


READY: dict[tuple[Any, ...], _Ready] = {}


def ceil_div(length: int, step: int) -> int:
    # triton.cdiv is wrapped for use inside kernels, which costs microseconds on the host.
    return (length + step - 1) // step


def _is_watched() -> bool:
    """Whether a profiler or Triton's debug mode wants to see each launch."""
    enter, leave = _knobs.launch_enter_hook, _knobs.launch_exit_hook
    return bool(getattr(enter, "calls", enter) or getattr(leave, "calls", leave) or _knobs.debug)


def launch_path() -> str:
    """The way that launches take now, and why."""
    if INTERPRETED:
        return "Triton's interpreter"
    slower = "through Triton's dispatcher, which takes more host time"
    if not DIRECT:
        return f"{slower}: direct launches need triton {CHECKED_RELEASES[0]} to {CHECKED_RELEASES[-1]}"
    return f"{slower}: a launch hook or TRITON_DEBUG is set" if _is_watched() else "direct"


def _named_values(kernel: Any, positional: int, values: dict[str, Any]) -> tuple[Any, ...]:
    if any(parameter.is_constexpr != (parameter.num >= positional) for parameter in kernel.params):
        # The key knows a positional argument by its kind, and a named one by its value.
        raise TypeError(f"{kernel} must get its tl.constexpr arguments by name, and the others by position")
    return tuple(values.get(parameter.name, parameter.default) for parameter in kernel.params[positional:])


def through_triton(kernel: Any, programs: int, args: tuple[Any, ...], fixed: Constants) -> Any:
    # Left unsaid, Triton 3.9 warns that its default is about to change, which would change our last bits.
    return kernel[(programs,)](*args, **{"enable_fp_fusion": True, **fixed.values})


def launch(kernel: Any, programs: int, args: tuple[Any, ...], fixed: Constants) -> None:
    """Runs `kernel` on the device of its first argument, whichever device is current."""
    if INTERPRETED:
        with interpreter.one_launch():
            kernel[(programs,)](*args, **fixed.values)
        return
    active, device = driver.active, args[0].get_device()
    if device != active.get_current_device():
        with torch.cuda.device(device):
            return launch(kernel, programs, args, fixed)
    if not DIRECT or _is_watched():
        through_triton(kernel, programs, args, fixed)
        return
    # Triton's own classification of each argument, with nothing exempt: at least as fine as the kernel's.
    kinds = native_specialize_impl(CUDABackend, args, False, True, True)
    key = kernel.fn, device, kinds, fixed
    ready = READY.get(key)
    if ready is None:
        values = _named_values(kernel, len(args), fixed.values)
        compiled = through_triton(kernel, programs, args, fixed)
        if compiled is not None:
            READY[key] = _Ready(compiled.run, compiled.function, compiled.packed_metadata, values, compiled)
        return
    run, function, metadata, values, _ = ready
    stream = active.get_current_stream(device)
    run(programs, 1, 1, stream, function, metadata, None, None, None, *args, *values)
