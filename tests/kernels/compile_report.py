"""Compiles the kernels for one GPU architecture, with no GPU, and prints what the compiler made.

The real launchers run on CPU tensors, so Triton specializes the arguments as it would on a device.
Every variant is compiled for the H100, and for other GPUs one or two of each kernel.
Usage: python compile_report.py 90 [the start of the launches' names]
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
from distfp8_kernels import (
    AMAX_PARTS,
    QuantizedMatrix,
    ScaleRule,
    devices,
    gpu,
    reference,
    statistics_buffer,
)
from distfp8_kernels.gpu import cross_entropy, dropout
from distfp8_kernels.gpu.attention import rotary
from distfp8_kernels.gpu.casts import partial_exchange
from distfp8_kernels.gpu.gemms.grouped_matmul import grouped_matmul, plain_matmul
from distfp8_kernels.gpu.gemms.matmul import matmul
from distfp8_kernels.gpu.gemms.operands import decoded, swizzled_scales
from distfp8_kernels.gpu.producers.sources import ensure_statistics
from distfp8_kernels.multi_cast_jobs import CastJob
from distfp8_kernels.optimizer_formats import Moment, Settings, Update
from distfp8_kernels.rotary import Packing

E4M3, E5M2, BF16 = torch.float8_e4m3fn, torch.float8_e5m2, torch.bfloat16
BLOCKS = {
    "row": (kernels.PER_ROW, ScaleRule(power_of_two=True)),
    "1x128": (kernels.BLOCK_1X128, ScaleRule(power_of_two=True)),
    "128x128": (kernels.BLOCK_128X128, ScaleRule()),
    "1x32": (kernels.BLOCK_1X32, kernels.MX_RULE),
    "32x32": (kernels.BLOCK_32X32, kernels.MX_RULE),
}

# The launches whose machine code is read. Disassembling takes time.
COUNTED = (
    "fp8 gemm",
    "block cast 128x128",
    "activation gradient cast 1x128 aligned",
    "norm cast aligned, RMSNorm",
)
# The two approximate instructions of an activation or a softmax.
SIGMOID = re.compile(r"(?:ex2|rcp)\.approx\.ftz\.f32")


def operand(name, shape=(256, 512), dtype=E4M3):
    block, rule = BLOCKS.get(name, (kernels.PER_TENSOR, ScaleRule()))
    return gpu.casts.block_cast.empty_copy(torch.empty(0), *shape, dtype, block, rule)


def empty(cols, dtype=BF16, rows=256):
    return torch.empty(rows, cols, dtype=dtype)


ALIGNED, RAGGED, STEPPED = empty(512), empty(35, rows=17), torch.empty(34, 105)[::2, ::3]
ONE, PARTS, COUNTS = torch.ones(1), torch.ones(AMAX_PARTS), statistics_buffer.blank(1, "cpu")[0]


def delayed(x, columnwise=True):
    return gpu.cast, (x, E4M3, ONE, None, ScaleRule(), True, columnwise, ONE, None)


def current(x):
    return gpu.cast, (x, E5M2, None, PARTS, ScaleRule(1, 1e-9, True), True, True, ONE, ONE)


def in_blocks(name, x, columnwise=True):
    block, rule = BLOCKS[name]
    amax = reference.block_amax(x, block, True, True) if None in block else (None, None)
    return gpu.cast_blocks, (x, E4M3, block, rule, True, columnwise, True, *amax)


def whole_rows(x):
    x.keeps_value = True
    return gpu.cast_blocks, (x, E4M3, *BLOCKS["row"], True, False, True, None, None)


def norm(cols, rms=False, measured=False, dtype=BF16):
    weight, statistics = torch.empty(cols, dtype=dtype), [torch.empty(256)] * 2 * measured
    bias = None if rms else weight
    return kernels.Normalized(empty(cols, dtype), weight, bias, 1e-5, rms, rms, dtype, *statistics)


def rms_norm(terms=0):
    x = empty(4096)
    return kernels.Normalized(x, x[0], None, 1e-5, True, False, BF16, terms=(x,) * terms)


def norm_backward(cols, **options):
    made = norm(cols, measured=True, **options)
    return gpu.norm_backward, (made.x, made, True)


def gradient(width=512, function="silu", gated=True, fp8=False):
    cols = width * (1 + gated)
    x = operand("1x32", (256, cols)) if fp8 else empty(cols)
    return kernels.ActivationGradient(empty(width), x, function, gated, sums_columns=True)


GROUPS, EXPERTS = kernels.Groups([0, 1, 17, 238], 256, "cpu"), kernels.Groups.equal(4, 256, "cpu")


def in_groups(name, x, groups=GROUPS):
    """Per-tensor scales are delayed ones."""
    block, rule = BLOCKS.get(name, (kernels.PER_TENSOR, ScaleRule()))
    amax = reference.group_amax(x, groups, block, True, True) if name == "row" else (None, None)
    scale = torch.ones(4) if name == "tensor" else None
    return gpu.cast_groups, (x, groups, E4M3, block, rule, True, True, *amax, scale, scale, None)


def swiglu(backward=False, width=512):
    x, probs = empty(2 * width), torch.empty(256)
    if backward:
        return kernels.ActivationGradient(empty(width), x, "silu", True, probs=probs)
    return kernels.Activated(x, "silu", True, probs)


def grouped_gemm(kind, a="1x128", b="128x128", experts=EXPERTS, cols=512):
    def copies(name, groups, cols):
        function, arguments = in_groups(name, torch.zeros(groups.rows, cols), groups)
        return getattr(reference, function.__name__)(*arguments)

    x, weight, dy = copies(a, GROUPS, cols), copies(b, experts, cols), copies(a, GROUPS, experts.size)
    arguments = {
        "fprop": (x[0], weight[0], GROUPS, kind, torch.empty(4, experts.size), empty(experts.size)),
        "dgrad": (dy[0], weight[1], GROUPS, kind, None, empty(cols)),
        "wgrad": (dy[1], x[1], GROUPS, kind, None, torch.empty(4, experts.size, cols).unbind(), True),
    }
    return grouped_matmul, arguments[kind]


def adamw(dtype, remainder, moments, offset=0):
    def flat(dtype):
        return torch.empty(4096 + offset, dtype=dtype)[offset:]

    moment = Moment(flat(moments), flat(moments) if moments == torch.uint8 else None)
    rest, settings = flat(torch.int16) if remainder else None, Settings(1, 0.9, 0.9, 1, 0, False)
    return gpu.adamw.step, ([Update(flat(dtype), rest, flat(dtype), moment, moment, ONE, settings)], ONE, ONE)


def of_many(name, x=ALIGNED, measures=False, **options):
    """Per-tensor scales are delayed ones, unless it `measures`."""
    block, rule = BLOCKS.get(name, (kernels.PER_TENSOR, ScaleRule()))
    copies = operand(name, x.shape), operand(name, (x.shape[1], kernels.aligned(len(x))))
    amax = reference.block_amax(x, block, True, True) if None in block else (None, None)
    job = CastJob(x, rule, *copies, *amax, ONE if name == "tensor" and not measures else None, **options)
    if measures:
        return gpu.multi_cast.amax_launches([job.measurement])[0], ()
    return gpu.multi_cast.cast_launches([job])[0], ()


def everywhere():
    """Each kernel, and each instruction that differs between GPUs."""
    bf16, bias = empty(256), torch.empty(256)
    yield "amax aligned", gpu.amax, (ALIGNED, PARTS)
    yield "delayed cast aligned", *delayed(ALIGNED)
    yield "current cast single", *current(torch.empty(1, 1))
    yield "transpose aligned", gpu.transpose, (empty(512, E4M3),)
    history = torch.empty(1024, 96)
    yield "update aligned", gpu.update_scales, (history, history[0], 448.0, ScaleRule(1), False)
    yield "statistics aligned", gpu.statistics, (ALIGNED, COUNTS)
    yield "block statistics 1x32 aligned", gpu.fp8_statistics, (ALIGNED, operand("1x32"), COUNTS)
    yield "block amax row aligned", gpu.block_amax, (ALIGNED, kernels.PER_ROW, True, True)
    yield "block cast 1x32 aligned", *in_blocks("1x32", ALIGNED)
    yield "block decode aligned", decoded, (operand("1x32"), BF16, 512)
    yield "block swizzle", swizzled_scales, (operand("1x32"),)
    yield "fp8 gemm fprop aligned", matmul, (operand("1x128"), operand("128x128"), bias, bf16)
    yield "bf16 gemm aligned", matmul, (operand("1x32"), operand("32x32"), bias, bf16)
    yield "norm statistics aligned", ensure_statistics, (norm(4096),)
    yield "norm cast aligned", *delayed(norm(4096), columnwise=False)
    yield "norm backward aligned", *norm_backward(4096)
    yield "norm backward aligned, long rows", *norm_backward(16384)
    yield "activation aligned", gpu.materialize, (kernels.Activated(ALIGNED, "gelu", False),)
    yield "activation gradient cast aligned", *delayed(gradient())
    yield "partial sums", gpu.add_up, (empty(512, torch.float32), BF16)
    heads, angles = torch.empty(64, 2, 6144, dtype=BF16), torch.empty(64, 1, 1, 128)
    yield "rotary aligned", rotary.unpack, (heads, Packing(4, 128, True, False), angles, angles)
    yield "dropout aligned", dropout.dropout, (heads, heads, torch.tensor(1), 0, 100, 1.1)
    logits, target, line = empty(32064), torch.empty(256, dtype=torch.int64), torch.empty(256)
    yield "loss statistics aligned", cross_entropy.row_statistics, (logits, target, 0, True)
    arguments = logits, target, 0, line, line, -100, 0.9, 0.1
    yield "loss gradient aligned", cross_entropy.logits_gradient, arguments
    packed = empty(528, torch.uint8)
    yield "block pack aligned", partial_exchange.pack_partial, (ALIGNED, packed, BLOCKS["1x128"][1])
    yield "block sum aligned", partial_exchange.sum_partials, (packed, ALIGNED[:128], 0, 2)
    yield "block amax of groups aligned", gpu.group_amax, (ALIGNED, GROUPS, kernels.PER_TENSOR, True, False)
    yield "activation cast of groups 1x128 aligned", *in_groups("1x128", swiglu())
    yield "sums of groups", gpu.group_column_sums, (ALIGNED, GROUPS, BF16)
    yield "fp8 gemm of groups fprop aligned", *grouped_gemm("fprop")
    yield "fp8 gemm of groups wgrad aligned", *grouped_gemm("wgrad")
    yield "adamw aligned, fp8 moments", *adamw(BF16, True, torch.uint8)
    yield "many amax aligned", *of_many("tensor", measures=True)
    yield "many casts aligned", *of_many("tensor")


def on_hopper():
    """The tiles with the most registers, and the unaligned paths, which need more still."""
    yield "amax stepped", gpu.amax, (STEPPED, PARTS)
    yield "delayed cast stepped", *delayed(STEPPED)
    stochastic = ScaleRule(stochastic=True)
    yield "stochastic cast aligned", gpu.cast, (ALIGNED, E5M2, ONE, None, stochastic, True, True, ONE, None)
    yield "current cast aligned fp32", *current(empty(512, torch.float32))
    yield "statistics stepped", gpu.statistics, (STEPPED, COUNTS)
    copy = QuantizedMatrix(empty(35, E4M3, 17), ONE)
    yield "statistics of fp8 ragged", gpu.fp8_statistics, (RAGGED, copy, COUNTS)
    for name in ("row", "1x128", "128x128"):
        yield f"block cast {name} aligned", *in_blocks(name, ALIGNED)
    yield "block cast whole rows aligned", *whole_rows(empty(4096))
    yield "activation cast whole rows aligned", *whole_rows(kernels.Activated(empty(28672), "silu", True))
    yield "block cast 1x128 ragged", *in_blocks("1x128", RAGGED)
    fp32, e5m2 = empty(256, torch.float32), operand("1x128", dtype=E5M2)
    yield "fp8 gemm wgrad aligned", matmul, (e5m2, operand("1x128"), None, fp32, True)
    for name in ("tensor", "row"):
        pair = operand(name, dtype=E5M2), operand(name)
        yield f"fp8 gemm wgrad {name} aligned", matmul, (*pair, None, fp32, True)
    ragged = operand("1x128", (17, 35)), operand("1x128", (19, 35))
    yield "fp8 gemm ragged", matmul, (*ragged, torch.empty(19), torch.empty(17, 19), True)
    fine = QuantizedMatrix(e5m2.data, torch.empty(256, 128), kernels.Block(1, 4))
    yield "fp32 gemm", matmul, (fine, operand("tensor"), None, fp32)
    yield "norm cast aligned, long rows", *delayed(norm(16384), columnwise=False)
    yield "norm cast aligned, RMSNorm", *delayed(rms_norm(), columnwise=False)
    yield "norm cast aligned, of a sum", *delayed(rms_norm(terms=2), columnwise=False)
    yield "norm cast ragged", *delayed(norm(5001), columnwise=False)
    yield "norm cast 1x128 aligned", *in_blocks("1x128", norm(4096, rms=True), columnwise=False)
    yield "norm cast aligned, measured", *delayed(norm(4096, measured=True))
    yield "norm backward aligned, one row a tile", *norm_backward(8192)
    target = torch.empty(256, dtype=torch.int64)
    yield "loss statistics ragged", cross_entropy.row_statistics, (empty(50257), target, 0, False)
    yield "norm backward ragged", *norm_backward(5001)
    yield "activation cast 1x128 aligned", *in_blocks("1x128", kernels.Activated(ALIGNED, "silu", True))
    yield "activation gradient amax aligned", gpu.amax, (gradient(function="srelu", gated=False), PARTS)
    plain, geglu = kernels.ActivationGradient(ALIGNED, empty(1024), "silu", True), gradient(function="gelu")
    yield "activation gradient cast 1x128 aligned", *in_blocks("1x128", plain)
    yield "activation gradient cast 1x128 aligned, GeGLU with bias sums", *in_blocks("1x128", geglu)
    yield "activation gradient cast 1x32 aligned, from fp8", *in_blocks("1x32", gradient(fp8=True))
    yield "activation gradient cast ragged, from fp8", *delayed(gradient(21, "qgelu", fp8=True))
    yield "block cast of groups tensor aligned", *in_groups("tensor", ALIGNED)
    yield "activation gradient cast of groups 1x128 aligned", *in_groups("1x128", swiglu(backward=True))
    yield "fp8 gemm of groups wgrad tensor aligned", *grouped_gemm("wgrad", "tensor", "tensor")
    transposed = ALIGNED.t(), ALIGNED.t(), GROUPS, "wgrad", None, empty(512, rows=4 * 512)
    yield "bf16 gemm of groups wgrad aligned", plain_matmul, transposed
    yield "adamw aligned", *adamw(torch.float32, False, torch.float32)
    yield "adamw aligned, leanest", *adamw(BF16, False, torch.uint8)
    yield "adamw at any address", *adamw(BF16, True, BF16, offset=1)
    for name in ("row", "128x128", "1x32"):
        yield f"many casts {name} aligned", *of_many(name)
    yield "many casts 128x128 ragged", *of_many("128x128", RAGGED)
    yield "many casts aligned, transposed fp32", *of_many("row", empty(512, torch.float32).t(), dtype=BF16)


def launches(arch):
    yield from everywhere()
    if arch == 90:
        yield from on_hopper()


def machine_code(cubin):
    """The instructions, and those of the shortest loop around a tensor core's."""
    command = [triton.knobs.nvidia.nvdisasm.path, "-c", cubin]
    text = subprocess.check_output(command, text=True, stderr=subprocess.DEVNULL)
    code, labels, loops = [], {}, []
    for label, instruction in re.findall(r"^(\.L\w+):|/\*\w{4,}\*/\s+(?:@\S+ )?(.*?);", text, re.MULTILINE):
        if label:
            labels[label] = len(code)
        elif not instruction.startswith("NOP"):
            code.append(instruction.split()[0])
            if (jump := re.match(r"BRA.*(\.L\w+)", instruction)) and jump[1] in labels:
                loops.append(code[labels[jump[1]] :])
    return code, min((loop for loop in loops if any("MMA" in name for name in loop)), key=len, default=[])


def describe(compiled, disassemble=False):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(compiled.asm["cubin"])
        cubin.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name]
        usage = dict(re.findall(r"(REG|STACK|LOCAL):(\d+)", subprocess.check_output(command, text=True)))
        code, loop = machine_code(cubin.name) if disassemble else ([], [])
    ptx = compiled.asm["ptx"]

    def widths(kind):
        accesses = re.findall(rf"\b{kind}\.global\S*?(?:\.v(\d))?\.[a-z](\d+)\s", ptx)
        return [int(lanes or 1) * int(bits) // 8 for lanes, bits in accesses]

    return {
        "kernel": compiled.name,
        "registers": int(usage["REG"]),
        "warps": compiled.metadata.num_warps,
        "spilled_bytes": int(usage["STACK"]) + int(usage["LOCAL"]),
        "shared_bytes": compiled.metadata.shared,
        "tensor_core_ops": sorted(set(re.findall(r"\b(?:wgmma\.mma_async|tcgen05\.mma|mma\.sync)\S*", ptx))),
        "async_copies": [int(size, 0) for size in re.findall(r"cp\.async\.c[ag]\S*.*?\], (\w+)[,;]", ptx)],
        "tma_loads": ptx.count("cp.async.bulk.tensor"),
        "maximum_keeps_nan": bool(re.search(r"max\S*\.NaN", ptx)),
        "flushes_subnormals": ".ftz" in SIGMOID.sub("", ptx),
        "loads": widths("ld"),
        "stores": widths("st"),
        "fp8_conversions": sorted(set(re.findall(r"cvt\.\S*e[45]m[23]x2\.f\S*", ptx))),
        "approximate_divisions": len(re.findall(r"div\.(full|approx)|rcp\.approx", SIGMOID.sub("", ptx))),
        "sigmoids": len(SIGMOID.findall(ptx)),
        "shared_byte_accesses": len(re.findall(r"\b(?:ld|st)\.shared\S*?(?<!\.v\d)\.[bu]8\s", ptx)),
        # Each thread's, whether they run or not.
        "instructions": len(code),
        "loop_instructions": len(loop),
        "loop_small_copies": sum(name.startswith("LDG") and name != "LDGDEPBAR" for name in loop),
    }


def main(arch):
    target = GPUTarget("cuda", arch, 32)
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: -1, get_current_stream=lambda _: 0, get_current_target=lambda: target
        )
    )
    run, compiled = triton.JITFunction.run, []

    def compile_only(kernel, *args, warmup, **kwargs):
        compiled.append(run(kernel, *args, warmup=True, **kwargs))

    report = {}
    with (
        mock.patch.object(triton.JITFunction, "run", compile_only),
        mock.patch.object(devices, "platform", lambda device: devices.Platform(divmod(arch, 10), (13, 0))),
        mock.patch.object(gpu.producers.norm_gradients, "add_up_into"),
    ):
        for name, launcher, args in launches(arch):
            if not name.startswith(sys.argv[2] if len(sys.argv) > 2 else ""):
                continue
            launcher(*args)
            if name == "adamw aligned, fp8 moments":
                report["adamw's count"] = describe(compiled[-2])
            report[name] = describe(compiled.pop(), arch == 90 and name.startswith(COUNTED))
    print(json.dumps(report))


if __name__ == "__main__":
    main(int(sys.argv[1]))
