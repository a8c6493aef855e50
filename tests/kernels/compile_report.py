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

import distfp8_kernels as kernels
from distfp8_kernels import AMAX_PARTS, Fp8Matrix, ScaleRule, gpu, reference, tally
from distfp8_kernels.gpu.matmul import matmul
from distfp8_kernels.gpu.operands import decoded, swizzled_scales

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
BLOCKS = {
    "row": (kernels.PER_ROW, ScaleRule(power_of_two=True)),
    "1x128": (kernels.BLOCK_1X128, ScaleRule(power_of_two=True)),
    "128x128": (kernels.BLOCK_128X128, ScaleRule()),
    "1x32": (kernels.BLOCK_1X32, kernels.MX_RULE),
    "32x32": (kernels.BLOCK_32X32, kernels.MX_RULE),
}


def operand(name, shape=(256, 512), dtype=E4M3):
    block, rule = BLOCKS.get(name, (kernels.PER_TENSOR, ScaleRule()))
    return gpu.block_cast.empty_copy(torch.empty(0), shape, dtype, block, rule)


def block_launches(inputs):
    def cast(name, x, columnwise=True, transposed=True, given=False):
        block, rule = BLOCKS[name]
        amax = reference.block_amax(x, block, True, True) if given or None in block else (None, None)
        return gpu.cast_blocks, (x, E4M3, block, rule, True, columnwise, transposed, *amax)

    for layout in ("aligned bf16", "stepped fp32"):
        yield f"block amax row {layout}", gpu.block_amax, (inputs[layout], kernels.PER_ROW, True, True)
        for name in BLOCKS:
            yield f"block cast {name} {layout}", *cast(name, inputs[layout])
    x = inputs["aligned bf16"]
    yield "block amax 1x32 aligned", gpu.block_amax, (x, kernels.BLOCK_1X32, True, True)
    yield "block cast 1x128 ragged bf16", *cast("1x128", inputs["ragged bf16"])
    yield "block cast 1x128 aligned fp32", *cast("1x128", inputs["aligned fp32"])
    yield "block cast 1x128 aligned, one copy", *cast("1x128", x, columnwise=False)
    yield "block cast 1x128 aligned, for a gather", *cast("1x128", x, transposed=False)
    yield "block cast 1x32 single, given amax", *cast("1x32", inputs["single fp32"], given=True)
    counts = tally.blank(1, "cpu")[0]
    yield "block statistics 1x32 aligned", gpu.fp8_statistics, (x, operand("1x32"), counts)
    columns = operand("1x128", (512, 256)).untransposed(256)
    yield "block statistics 128x1 aligned", gpu.fp8_statistics, (x, columns, counts)
    yield "block decode aligned", decoded, (operand("1x32"), torch.bfloat16, 512)
    yield "block decode ragged", decoded, (operand("32x32", (17, 35)), torch.float32, 48)
    yield "block swizzle", swizzled_scales, (operand("1x32"),)


def gemm_launches():
    bf16, fp32, bias = torch.empty(256, 256, dtype=torch.bfloat16), torch.empty(256, 256), torch.empty(256)
    gradient = operand("1x128", dtype=E5M2)
    yield "fp8 gemm fprop aligned", matmul, (operand("1x128"), operand("128x128"), bias, bf16)
    yield "fp8 gemm wgrad aligned", matmul, (gradient, operand("1x128"), None, fp32, True)
    yield "fp8 gemm rows aligned", matmul, (operand("row"), operand("row"), None, fp32)
    ragged = operand("1x128", (17, 35)), operand("1x128", (19, 35))
    yield "fp8 gemm ragged", matmul, (*ragged, bias[:19], torch.empty(17, 19), True)
    yield "fp8 gemm mixed", matmul, (operand("1x32"), operand("128x128"), None, bf16)
    yield "bf16 gemm aligned", matmul, (operand("1x32"), operand("32x32"), bias, bf16)
    fine = Fp8Matrix(gradient.data, torch.empty(256, 128), kernels.Block(1, 4))
    yield "fp32 gemm", matmul, (fine, operand("tensor"), None, fp32)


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
    yield from block_launches(inputs)
    yield from gemm_launches()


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
        "shared_bytes": compiled.metadata.shared,
        "tensor_core_ops": sorted(set(re.findall(r"\b(?:wgmma\.mma_async|tcgen05\.mma|mma\.sync)\S*", ptx))),
        "async_copies": [int(size, 0) for size in re.findall(r"cp\.async\.c[ag]\S*.*?\], (\w+)[,;]", ptx)],
        "flushes_subnormals": ".ftz" in ptx,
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
