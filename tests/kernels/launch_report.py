"""Runs the launchers through the real Triton with nothing compiled, and prints which kernels they chose."""

import collections
import functools
import itertools
import json
import sys
from pathlib import Path
from unittest import mock

import torch
import triton

import distfp8_kernels as kernels
from distfp8_kernels import devices, statistics_buffer
from distfp8_kernels.gpu.runtime import launcher
from kernel_checks import BLOCKS

sys.path.append(str(Path(__file__).parents[2] / "benchmarks"))
from harness.stubbed_launches import stubbed_launches

E4M3, BF16 = torch.float8_e4m3fn, torch.bfloat16
TOKENS = 4096, 1, 2, 16, 17, 127, 128, 129, 2048, 4097
ONE = torch.ones(1)


def exercise(x):
    """The kernels of a layer under every recipe, for `x` as its input."""
    gain, main_grad = x.new_empty(x.shape[1]), torch.empty(x.shape[1], x.shape[1])

    def sources():
        yield x
        yield kernels.Normalized(x, gain, gain, 1e-5, False, False, x.dtype)
        yield kernels.Activated(x, "silu", False)
        yield kernels.ActivationGradient(x, x, "gelu", False, sums_columns=True)

    for columnwise in (False, True):
        for source, options in itertools.product(sources(), ({}, {"scale": ONE, "record_amax": ONE})):
            kernels.cast(source, E4M3, columnwise=columnwise, **options)
        for block, rule in BLOCKS.values():
            for source in sources():
                kernels.cast_blocks(source, E4M3, block, rule=rule, columnwise=columnwise)
    _, norm, activated, gradient = sources()
    kernels.norm_backward(kernels.materialize(activated), norm)
    kernels.column_sums(gradient, None)
    kernels.statistics(x, statistics_buffer.blank(1, "cpu")[0])
    pairs = [kernels.cast(x, E4M3, columnwise=True)]
    for block, rule in (BLOCKS[name] for name in ("row", "1x128", "1x32")):
        pairs.append(kernels.cast_blocks(x, E4M3, block, rule=rule, columnwise=True))
    for rows, columns in pairs:
        kernels.transpose(rows)
        kernels.fp8_statistics(x, rows, statistics_buffer.blank(1, "cpu")[0])
        weight = kernels.cast_blocks(main_grad, E4M3, rows.block, rule=kernels.ScaleRule(e8m0=rows.is_mx()))[
            0
        ]
        kernels.gemm(rows, weight, BF16)
        kernels.gemm(columns, columns, torch.float32, out=main_grad, accumulate=True)


def exercise_experts(x, counts):
    """The same for experts, with counts on the host and on the device."""
    (rows, cols), probs = x.shape, torch.empty(len(x))
    weight, experts = x.new_empty(len(counts) * cols, cols), kernels.Groups.equal(len(counts), cols, "cpu")
    main_grads = torch.empty(len(counts), cols, cols).unbind()
    for groups in kernels.Groups(counts, rows, "cpu"), kernels.Groups.unchecked(torch.tensor(counts), rows):
        for block, rule in (kernels.PER_TENSOR, kernels.PLAIN_RULE), *BLOCKS.values():
            gradient = kernels.ActivationGradient(x, x, "silu", False, probs=probs)
            cast = functools.partial(kernels.cast_groups, dtype=E4M3, rule=rule, columnwise=True)
            # Square blocks are for weights.
            lines = block._replace(rows=block.rows and 1)
            cast(gradient, groups, block=lines)
            ours, weights = cast(x, groups, block=lines), cast(weight, experts, block=block)
            for copy in weights:
                kernels.gemm(ours[0], copy, torch.float16)
            kernels.gemm(ours[1], ours[1], torch.float32, out=main_grads, accumulate=True)
        kernels.grouped_mm(x, weight, groups, "fprop", torch.float32)
        kernels.grouped_mm(x.t(), x.t(), groups, "wgrad", torch.float32)
        kernels.group_column_sums(x, groups, None)


def compiled_after_the_first_token_count():
    # With CUDA 12.8, our GEMM takes the block scales at every token count.
    older = devices.Platform((9, 0), (12, 8))
    with stubbed_launches() as compiled, mock.patch.object(devices, "platform", lambda device: older):
        exercise(torch.empty(TOKENS[0], 256, dtype=BF16))
        exercise_experts(torch.empty(TOKENS[0], 256, dtype=BF16), [1024] * 4)
        first = len(compiled)
        for tokens in TOKENS:
            exercise(torch.empty(tokens, 256, dtype=BF16))
            for counts in [tokens, 0, 0, 0], [0, tokens // 3, 1, tokens - tokens // 3 - 1]:
                exercise_experts(torch.empty(tokens, 256, dtype=BF16), counts)
        return first, collections.Counter(kernel.name for kernel in compiled[first:])


def inputs():
    """Each differs from the first in something that Triton specializes on."""
    flat = torch.empty(2**14, dtype=BF16)
    yield flat.view(64, 256)
    yield flat.view(64, 256).half()
    yield flat[1 : 1 + 32 * 256].view(32, 256)
    yield flat.view(256, 64).t()
    yield flat.as_strided((32, 256), (257, 1))
    yield flat.as_strided((1, 256), (2**31, 1))
    yield flat.view(64, 256)[:, :255]
    yield flat.view(64, 256)[:, :1]


def described(value):
    if isinstance(value, tuple):
        return [described(item) for item in value]
    if type(value).__name__ in ("HookChain", "LazyDict"):
        # Triton passes its hooks, and what they would be told, even when there are none.
        return None
    if isinstance(value, torch.Tensor):
        return value.dtype, value.shape, value.stride(), value.storage_offset()
    return (described(value.base), value.block_shape) if hasattr(value, "block_shape") else value


def direct_launches_unlike_tritons():
    """Each launch that skipped Triton is made again through it, and must reach the driver alike."""
    calls, counts, launch = [], collections.Counter(), launcher.launch

    def both_ways(kernel, programs, args, fixed):
        known = len(launcher.READY)
        launch(kernel, programs, args, fixed)
        launcher.through_triton(kernel, programs, args, fixed)
        ours, tritons = map(described, calls)
        calls.clear()
        counts["direct"] += known == len(launcher.READY)
        counts["different"] += ours != tritons

    with stubbed_launches(lambda *call: calls.append(call)):
        modules = [
            module
            for name, module in sys.modules.items()
            if name.startswith("distfp8_kernels.gpu.") and hasattr(module, "launch")
        ]
        for module in modules:
            module.launch = both_ways
        for x in [*inputs(), *inputs()]:
            exercise(x)
        for _ in range(2):
            exercise_experts(torch.empty(64, 256, dtype=BF16), [47, 0, 17])
        for module in modules:
            module.launch = launch
    return counts


def launches_through_triton():
    """Of three alike: as a rule, on another release of Triton, and with a profiler's hook."""
    hooks, counts = triton.knobs.runtime.launch_enter_hook, []
    for direct, watching in ((True, []), (False, []), (True, [print])):
        with (
            stubbed_launches(),
            mock.patch.object(launcher, "DIRECT", direct),
            mock.patch.object(hooks, "calls", watching),
            mock.patch.object(
                triton.JITFunction, "run", autospec=True, side_effect=triton.JITFunction.run
            ) as run,
        ):
            for _ in range(3):
                kernels.amax(ONE[None])
            counts.append((run.call_count, launcher.launch_path()))
    return counts


if __name__ == "__main__":
    parts = compiled_after_the_first_token_count, direct_launches_unlike_tritons, launches_through_triton
    print(json.dumps({part.__name__: part() for part in parts}))
