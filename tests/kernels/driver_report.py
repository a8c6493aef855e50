"""Launches compiled kernels through Triton's real C launcher, and prints what reached a mock of libcuda.

Usage: python driver_report.py EMPTY_FOLDER
"""

import ctypes
import gc
import json
import re
import subprocess
import sys
import warnings
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia import driver as nvidia

from distfp8_kernels import Groups, Normalized, QuantizedMatrix, devices
from distfp8_kernels.gpu import dropout, materialize
from distfp8_kernels.gpu.gemms.grouped_matmul import grouped_matmul
from distfp8_kernels.gpu.gemms.matmul import matmul

STREAM = 2**40 + 8
ON_LAUNCH = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.POINTER(ctypes.c_void_p))


class LaunchConfig(ctypes.Structure):
    _fields_ = (
        ("grid", ctypes.c_uint * 3),
        ("threads", ctypes.c_uint * 3),
        ("shared_bytes", ctypes.c_uint),
        ("stream", ctypes.c_void_p),
    )


def recording_driver(folder):
    source = Path(__file__).with_name("recording_driver.c").read_text()
    tritons = "".join(path.read_text() for path in Path(nvidia.dirname).glob("driver.*"))
    for name in set(re.findall(r"\b(cu[A-Z]\w+)\(", tritons)):
        if f" {name}(" not in source:
            source += f"int {name}() {{ return 0; }}\nint {name}_v2() {{ return 0; }}\n"
    library = folder / "libcuda.so.1"
    command = ["gcc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", library, "-xc", "-"]
    subprocess.run(command, input=source, text=True, check=True)
    triton.knobs.nvidia.libcuda_path, triton.knobs.cache.dir = str(folder), str(folder / "cache")
    return ctypes.CDLL(str(library))


def parameter_sizes(compiled):
    """As the kernel's PTX declares them."""
    head = re.search(r"\.entry \w+\((.*?)\)", compiled.asm["ptx"], re.DOTALL)[1]
    declared = re.findall(r"\.param .*?\.[bfsu](\d+) .*?(?:\[(\d+)\])?,?$", head, re.MULTILINE)
    return [int(bits) // 8 * int(count or 1) for bits, count in declared]


def cases():
    """Tensor descriptors, also beside tuples; tuples with None and a float; 64-bit integers."""
    a, b = (
        QuantizedMatrix(torch.empty(n, 256, dtype=torch.float8_e4m3fn), torch.ones(1)) for n in (300, 144)
    )
    out = torch.empty(300, 144)
    yield "gemm", lambda: matmul(a, b, None, out, True)
    rows = Groups([100, 200], 300, "cpu")
    tokens, weights = (
        QuantizedMatrix(matrix.data, torch.ones(2), groups=groups)
        for matrix, groups in ((a, rows), (b, Groups.equal(2, 72, "cpu")))
    )
    yield "grouped gemm", lambda: grouped_matmul(tokens, weights, rows, "fprop", None, out[:, :72])
    x, gain, rstd = torch.empty(300, 144), torch.empty(144), torch.empty(300)
    norm = Normalized(x, gain, None, 0.5, True, False, x.dtype, rstd=rstd)
    # Both launches of a case get the same addresses.
    norm.new_empty = x.new_empty = lambda *args, **options: out
    yield "norm", lambda: materialize(norm)
    seed = torch.tensor(1)
    yield "dropout", lambda: dropout.dropout(x, None, seed, 2**40 + 3, 77, 0.5)


def main(folder):
    library, raw, sizes = recording_driver(folder), [], {}

    @ON_LAUNCH
    def record(address, function, parameters):
        config = LaunchConfig.from_address(address)
        values = [ctypes.string_at(parameters[n], size) for n, size in enumerate(sizes[function])]
        raw.append(
            {
                "grid": [*config.grid],
                "threads": [*config.threads],
                "shared_bytes": config.shared_bytes,
                "stream": config.stream,
                "function": function,
                "parameters": [
                    [*memoryview(value).cast("Q")] if len(value) > 8 else int.from_bytes(value, "little")
                    for value in values
                ],
            }
        )

    ctypes.c_void_p.in_dll(library, "on_launch").value = ctypes.cast(record, ctypes.c_void_p).value
    triton.runtime.driver.set_active(
        SimpleNamespace(
            utils=nvidia.CudaUtils(),
            launcher_cls=nvidia.CudaLauncher,
            get_current_device=lambda: -1,
            get_current_stream=lambda device: STREAM,
            get_current_target=lambda: GPUTarget("cuda", 90, 32),
        )
    )
    run, dispatched, report = triton.JITFunction.run, [], {}

    def compile_first(kernel, *args, warmup, **options):
        compiled = run(kernel, *args, warmup=True, **options)
        compiled._init_handles()
        sizes[compiled.function] = parameter_sizes(compiled)
        dispatched.append(kernel)
        return run(kernel, *args, warmup=False, **options)

    with (
        mock.patch.object(triton.JITFunction, "run", compile_first),
        mock.patch.object(devices, "platform", lambda device: devices.Platform((9, 0), (13, 0))),
    ):
        for name, call in cases():
            call()
            # Triton forgets the kernel, which must stay loaded for us.
            dispatched[-1].device_caches.clear()
            gc.collect()
            call()
            report[name] = {"triton": raw[-2], "direct": raw[-1]}
    unloaded = ctypes.c_int.in_dll(library, "unloaded").value
    report |= {"dispatched": len(dispatched), "unloaded": unloaded}
    print(json.dumps(report))


if __name__ == "__main__":
    warnings.filterwarnings("error", module="triton")
    main(Path(sys.argv[1]))
