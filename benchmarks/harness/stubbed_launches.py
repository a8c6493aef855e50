"""Runs the host side of the Triton back end on CPU tensors, so that its cost can be measured with no GPU.

Triton's own Python runs down to the call into its C launcher. Nothing is compiled, and neither that launcher
nor cuBLAS is called, so their host time is not included and every result is garbage.
"""

import contextlib
import os
from collections import defaultdict
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.driver import CudaLauncher
from triton.compiler import ASTSource, CompiledKernel

from distfp8_kernels import backend, devices

H100 = devices.Platform((9, 0), (13, 0))
# What `Tensor.get_device` returns on a CPU.
CPU = -1


def _ignore(*args: Any) -> None:
    pass


def _product(a: torch.Tensor, b: torch.Tensor, *args: Any, out: Any = None, **options: Any) -> torch.Tensor:
    dtype = options.get("out_dtype") or args[-1]
    return a.new_empty((a.shape[0], b.shape[1]), dtype=dtype) if out is None else out


def _grouped_product(a: torch.Tensor, b: torch.Tensor, *args: Any, **options: Any) -> torch.Tensor:
    experts = (len(options["offs"]),) if b.ndim == 2 else ()
    return a.new_empty((*experts, a.shape[0], b.shape[-1]), dtype=torch.bfloat16)


class _HollowKernel(CompiledKernel):
    def __del__(self) -> None:
        """There is no module to unload."""


def _hollow_kernel(source: ASTSource, number: int, on_launch: Callable[..., None]) -> CompiledKernel:
    launcher, kernel = object.__new__(CudaLauncher), object.__new__(_HollowKernel)
    vars(launcher).update(
        dict.fromkeys(("global_scratch_size", "profile_scratch_size", "launch_pdl"), 0),
        **dict.fromkeys(("global_scratch_align", "profile_scratch_align", "num_ctas"), 1),
        **dict.fromkeys(("launch_cooperative_grid", "arg_annotations", "kernel_signature", "gsan_enabled")),
        launch=on_launch,
    )
    vars(kernel).update(
        src=source, name=source.name, module=number, function=number, packed_metadata=(), _run=launcher
    )
    return kernel


@contextlib.contextmanager
def stubbed_launches(on_launch: Callable[..., None] = _ignore) -> Iterator[list[CompiledKernel]]:
    """Takes an H100's routes. Yields the kernels that Triton would have compiled, as it meets them.

    `on_launch` replaces Triton's C launcher. Its fifth argument is the kernel's index in that list.
    """
    from distfp8_kernels import gpu

    if gpu.INTERPRETED:
        raise RuntimeError("stubbed_launches needs a process without TRITON_INTERPRET=1")
    compiled: list[CompiledKernel] = []

    def compile_nothing(
        jit: Any,
        key: str,
        signature: Any,
        device: int,
        constants: Any,
        options: Any,
        attrs: Any,
        warmup: bool,
    ) -> CompiledKernel:
        # Finds the globals that Triton checks at each launch.
        assert jit.cache_key
        kernel = _hollow_kernel(ASTSource(jit, signature, constants, attrs), len(compiled), on_launch)
        compiled.append(kernel)
        jit.device_caches[device][0][key] = kernel
        return kernel

    driver = SimpleNamespace(
        get_current_device=lambda: CPU,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
    )
    with (
        mock.patch.dict(os.environ, DISTFP8_BACKEND="triton"),
        mock.patch.object(gpu, "INTERPRETED", True),
        mock.patch.object(devices, "platform", defaultdict(lambda: H100).__getitem__),
        mock.patch.object(triton.runtime.driver, "_active", driver),
        mock.patch.object(triton.JITFunction, "_do_compile", compile_nothing),
        mock.patch.dict(gpu.runtime.launcher.READY, clear=True),
        mock.patch.object(gpu.gemms.cublas, "scaled_mm", _product),
        mock.patch.object(torch, "_scaled_mm_v2", _product),
        mock.patch.object(torch, "_scaled_grouped_mm", _grouped_product),
        mock.patch.object(torch.nn.functional, "grouped_mm", _grouped_product),
    ):
        try:
            yield compiled
        finally:
            backend._backend.cache_clear()
            for kernel in compiled:
                kernel.src.fn.device_caches.pop(CPU, None)
