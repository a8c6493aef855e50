"""Compiles the kernels for one GPU architecture, with no GPU, and prints what the compiler made.

The real launchers run on CPU tensors, so Triton specializes the arguments as it would on a device.
Usage: python compile_report.py 90
"""

import json
import re
import subprocess
import sys
import tempfile
from types import SimpleNamespace
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from distfp8_kernels import AMAX_PARTS, Fp8Matrix, ScaleRule, gpu, tally

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


def launches():
    one, parts, rule = torch.ones(1), torch.ones(AMAX_PARTS), ScaleRule()
    inputs = {
        "aligned bf16": torch.empty(256, 512, dtype=torch.bfloat16),
        "aligned fp16": torch.empty(256, 512, dtype=torch.float16),
        "aligned fp32": torch.empty(256, 512),
        "ragged bf16": torch.empty(17, 35, dtype=torch.bfloat16),
        "stepped fp32": torch.empty(34, 105)[::2, ::3],
        "single fp32": torch.empty(1, 1),
    }
    for name, x in inputs.items():
        yield f"amax {name}", gpu.amax, (x, parts)
        yield f"delayed cast {name}", gpu.cast, (x, E4M3, one, None, rule, True, True, one, None)
        yield f"current cast {name}", gpu.cast, (x, E5M2, None, parts, rule, True, True, None, one)
        counts, copy = tally.blank(1, "cpu")[0], Fp8Matrix(torch.empty(x.shape, dtype=E4M3), one)
        yield f"statistics {name}", gpu.statistics, (x, counts)
        yield f"statistics of fp8 {name}", gpu.fp8_statistics, (x, copy, counts)
    x = inputs["aligned bf16"]
    yield "rowwise cast aligned", gpu.cast, (x, E4M3, None, parts, ScaleRule(1, 1e-9, True), 1, 0, one, one)
    yield "columnwise cast aligned", gpu.cast, (x, E5M2, one, None, rule, False, True, None, None)
    yield "transpose aligned", gpu.transpose, (torch.empty(256, 512, dtype=E4M3),)
    yield "transpose ragged", gpu.transpose, (torch.empty(17, 35, dtype=E5M2),)
    yield (
        "update aligned",
        gpu.update_scales,
        (torch.empty(1024, 96), torch.empty(96), 448.0, ScaleRule(1), False),
    )
    yield "update ragged", gpu.update_scales, (torch.empty(1, 3), torch.empty(3), 448.0, rule, True)


def describe(compiled):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(compiled.asm["cubin"])
        cubin.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name]
        usage = dict(re.findall(r"(REG|STACK|LOCAL):(\d+)", subprocess.check_output(command, text=True)))
    ptx = compiled.asm["ptx"]

    def widths(kind):
        accesses = re.findall(rf"\b{kind}\.global\S*?(?:\.v(\d))?\.[a-z](\d+)\s", ptx)
        return [int(lanes or 1) * int(bits) // 8 for lanes, bits in accesses]

    return {
        "kernel": compiled.name,
        "registers": int(usage["REG"]),
        "spilled_bytes": int(usage["STACK"]) + int(usage["LOCAL"]),
        "loads": widths("ld"),
        "stores": widths("st"),
        "fp8_conversions": sorted(set(re.findall(r"cvt\.\S*e[45]m[23]x2\S*", ptx))),
        "approximate_divisions": len(re.findall(r"div\.(full|approx)|rcp\.approx", ptx)),
    }


def main(arch):
    target = GPUTarget("cuda", arch, 32)
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: 0, get_current_stream=lambda _: 0, get_current_target=lambda: target
        )
    )
    run, compiled = triton.JITFunction.run, []

    def compile_only(kernel, *args, warmup, **kwargs):
        compiled.append(run(kernel, *args, warmup=True, **kwargs))

    report = {}
    with (
        mock.patch.object(triton.JITFunction, "run", compile_only),
        mock.patch("torch.cuda.current_device", lambda: -1),
        mock.patch.object(gpu.cast_transpose, "converts_via_fp16", lambda device: arch < 90),
    ):
        for name, launcher, args in launches():
            launcher(*args)
            report[name] = describe(compiled.pop())
    print(json.dumps(report))


if __name__ == "__main__":
    main(int(sys.argv[1]))
