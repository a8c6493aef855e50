"""GEMMs with block scales against the oracle, and the route that each takes on each GPU."""

import itertools
import math
import warnings
from dataclasses import replace
from unittest import mock

import pytest
import torch

import block_oracle
import distfp8_kernels as kernels
import oracle
import probes
from distfp8_kernels import Block
from kernel_checks import BLOCKS
from oracle import E4M3, E5M2

pytestmark = pytest.mark.filterwarnings("ignore:.*MXFP8 is emulated")

OPERANDS = {
    **BLOCKS,
    "tensor": (kernels.PER_TENSOR, kernels.PLAIN_RULE),
    "2x4": (Block(2, 4), kernels.PLAIN_RULE),
}
RECIPE_PAIRS = [
    ("row", "row"),
    ("row", "tensor"),
    ("1x128", "128x128"),
    ("1x128", "1x128"),
    ("128x128", "1x128"),
    ("1x32", "1x32"),
    ("1x32", "32x32"),
]
ADA, HOPPER, BLACKWELL = (8, 9), (9, 0), (10, 0)
BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


def operand(name, lines, depth, fp8, device, transposed=False):
    """A cast of values whose size differs from block to block, and what it decodes to."""
    block, rule = OPERANDS[name]
    line_sizes, depth_sizes = (
        2 ** torch.rand(-(-n // 16)).mul(6).repeat_interleave(16)[:n] for n in (lines, depth)
    )
    x = torch.randn(lines, depth) * line_sizes[:, None] * depth_sizes / 64
    source = (x.t() if transposed else x).to(device)
    copies = kernels.cast_blocks(source, fp8, block, rule=rule, rowwise=not transposed, columnwise=transposed)
    return copies[transposed], block_oracle.round_trip(x, block, fp8, **rule._asdict())


def tolerance(dtype, device):
    # Tensor cores keep about 14 bits while they accumulate.
    return max(1e-6 if device == "cpu" else 1e-3, torch.finfo(dtype).eps)


def check_pair(pair, shape, dtype, device, fp8=(E5M2, E4M3), transposed=False):
    rows, depth, cols = shape
    a, left = operand(pair[0], rows, depth, fp8[0], device, transposed)
    b, right = operand(pair[1], cols, depth, fp8[1], device)
    bias, product = torch.randn(cols, device=device).to(dtype), left @ right.T
    result = kernels.gemm(a, b, dtype, bias=bias, fast_accum=True)
    assert result.dtype == dtype and result.is_contiguous()
    oracle.assert_close(result, product + bias.double().cpu(), tolerance(dtype, device))
    # Gathered scales have the other strides than a cast's own.
    a, b = (replace(m, scale_inv=other_strides(m.scale_inv)) for m in (a, b))
    out = torch.full((rows, cols), math.nan, dtype=dtype, device=device)
    assert kernels.gemm(a, b, dtype, out=out).data_ptr() == out.data_ptr()
    oracle.assert_close(out, product, tolerance(dtype, device))


def other_strides(scales):
    raw = scales.view(torch.uint8) if scales.itemsize == 1 else scales
    return (raw.t().contiguous().t() if raw.is_contiguous() else raw.contiguous()).view(scales.dtype)


@pytest.mark.parametrize(
    ("pair", "dtype"), [*zip(RECIPE_PAIRS, [BF16, FP32, BF16, FP32, FP16, BF16, FP16], strict=True)], ids=str
)
def test_whole_blocks(device, pair, dtype):
    check_pair(pair, (128, 256, 256), dtype, device, (E4M3 if dtype == BF16 else E5M2, E4M3))


@pytest.mark.parametrize(
    ("pair", "shape"),
    [
        *((pair, (131, 150, 133)) for pair in RECIPE_PAIRS[::2]),
        *((pair, (1, 1, 1)) for pair in RECIPE_PAIRS),
        *itertools.product(RECIPE_PAIRS[::2], [(0, 16, 16), (16, 0, 16), (16, 16, 0)]),
    ],
    ids=str,
)
def test_any_shape_with_a_padded_operand(device, pair, shape):
    check_pair(pair, shape, FP32, device, transposed=True)


# Each kind of operand is twice on the left and twice on the right, and also meets itself.
KINDS = list(OPERANDS)
OTHER_PAIRS = [(kind, KINDS[place - shift]) for place, kind in enumerate(KINDS) for shift in (0, 2, 4)]


@pytest.mark.parametrize("pair", [pair for pair in OTHER_PAIRS if pair not in RECIPE_PAIRS], ids=" by ".join)
def test_any_other_pair(device, pair):
    rows, depth, cols = 35, 140, 33
    (a, left), (b, right) = (
        operand(pair[0], rows, depth, E5M2, device),
        operand(pair[1], cols, depth, E5M2, device),
    )
    out = torch.full((cols, rows), math.nan, device=device).t()
    oracle.assert_close(kernels.gemm(a, b, FP32, out=out), left @ right.T, tolerance(FP32, device))


@pytest.mark.parametrize("pair", RECIPE_PAIRS[::2], ids=" by ".join)
def test_a_nan_reaches_its_own_row_and_column_only(device, pair):
    a, b = (operand(name, 128, 256, E4M3, device)[0] for name in pair)
    a.data.view(torch.uint8)[127, 200] = b.data.view(torch.uint8)[5, 3] = oracle.NAN_BYTE
    expected = torch.zeros(128, 128, dtype=torch.bool)
    expected[127], expected[:, 5] = True, True
    assert torch.equal(kernels.gemm(a, b, BF16).isnan().cpu(), expected)


@pytest.mark.parametrize("pair", [("1x128", "1x128"), ("1x32", "1x32")], ids=" by ".join)
def test_accumulation_into_more_tiles_than_a_group(device, pair):
    (a, left), (b, right) = operand(pair[0], 2100, 16, E4M3, device), operand(pair[1], 130, 16, E4M3, device)
    before = torch.randn(2100, 130)
    after = kernels.gemm(a, b, FP32, out=before.to(device, copy=True), accumulate=True)
    oracle.assert_close(after, before + left @ right.T, tolerance(FP32, device))


def check_accumulation(pair, shape, dtype, device):
    rows, depth, cols = shape
    a, left = operand(pair[0], rows, depth, E5M2, device, transposed=True)
    b, right = operand(pair[1], cols, depth, E4M3, device, transposed=True)
    if pair[0] == "tensor":
        a, b = (replace(m, scale_inv=m.scale_inv.view(1)) for m in (a, b))
    bias, product = torch.randn(cols, device=device), left @ right.T
    # Most of the product cancels, which shows if it was rounded before the sum.
    before = (product * -0.9).to(dtype)
    frame = torch.full((rows + 1, cols + 16), 7.0, dtype=dtype, device=device)
    out = frame[:rows, :cols].copy_(before)
    assert kernels.gemm(a, b, dtype, bias=bias, out=out, accumulate=True) is out
    limit = max(10 * tolerance(FP32, device), torch.finfo(dtype).eps)
    oracle.assert_close(out, before.double() + product + bias.double().cpu(), limit)
    assert (frame[rows] == 7).all() and (frame[:, cols:] == 7).all()


WGRAD_PAIRS = [("tensor", "tensor"), ("row", "row"), ("1x128", "1x128"), ("1x32", "1x32")]


@pytest.mark.parametrize("dtype", [FP32, BF16])
@pytest.mark.parametrize("pair", WGRAD_PAIRS, ids=" by ".join)
def test_accumulation(device, pair, dtype):
    check_accumulation(pair, (131, 150, 133) if dtype == FP32 else (80, 256, 48), dtype, device)


@pytest.mark.parametrize("shape", [(16, 0, 16), (0, 16, 16)], ids=str)
def test_accumulation_of_nothing(device, shape):
    check_accumulation(("row", "row"), shape, FP32, device)


@pytest.mark.interpreter
@pytest.mark.parametrize("pair", [*WGRAD_PAIRS[:3], ("1x128", "128x128")], ids=" by ".join)
def test_accumulation_with_hoppers_tiles(triton_backend, pair):
    with probes.gemms_of(HOPPER):
        check_accumulation(pair, (131, 150, 133), FP32, "cpu")


@pytest.mark.interpreter
@pytest.mark.parametrize(
    ("capability", "name", "up_to", "work"),
    [
        *((HOPPER, name, 256, ["_gemm_kernel"]) for name, _ in WGRAD_PAIRS[:3]),
        *((HOPPER, name, 255, ["_scaled_mm", "add_"]) for name, _ in WGRAD_PAIRS[:3]),
        (BLACKWELL, "1x32", 256, ["_swizzle_kernel"] * 2 + ["_scaled_mm", "add_"]),
        (BLACKWELL, "1x128", 0, ["_gemm_kernel"]),
    ],
    ids=str,
)
def test_the_tunings_choose_who_accumulates(triton_backend, monkeypatch, capability, name, up_to, work):
    from distfp8_kernels.gpu.runtime.tuning import tunings

    a, out = operand(name, 32, 256, E4M3, "cpu")[0], torch.zeros(32, 32)
    with probes.gemms_of(capability):
        for job in ("gemm", "block gemm"):
            monkeypatch.setitem(tunings(out.device), f"{job} accumulates up to", up_to)
        with probes.launches() as trace:
            kernels.gemm(a, a, FP32, out=out, accumulate=True)
        check_accumulation((name, name), (32, 256, 32), BF16, "cpu")
    assert trace.work == work


@pytest.mark.interpreter
@pytest.mark.parametrize(
    ("capability", "pair", "shape", "dtype"),
    [
        *((HOPPER, pair, (256, 640, 256), BF16) for pair in RECIPE_PAIRS[:5]),
        *((HOPPER, pair, (128, depth, 128), BF16) for pair in RECIPE_PAIRS[2:5] for depth in (125, 512)),
        *((HOPPER, pair, (130, 150, 144), BF16) for pair in RECIPE_PAIRS[2:5]),
        *((HOPPER, pair, (17, 35, 133), FP32) for pair in RECIPE_PAIRS[:5]),
        (HOPPER, ("row", "row"), (1, 35, 16), FP16),
        *((ADA, ("tensor", "row"), (17, 35, cols), BF16) for cols in (32, 133)),
        (BLACKWELL, ("1x32", "1x32"), (256, 1152, 128), BF16),
        (BLACKWELL, ("1x32", "32x32"), (131, 140, 133), FP32),
        (BLACKWELL, ("32x32", "1x32"), (1, 1, 1), FP16),
    ],
    ids=str,
)
def test_cublas_gets_the_layouts_it_reads(triton_backend, monkeypatch, capability, pair, shape, dtype):
    from distfp8_kernels.gpu.gemms import routes

    monkeypatch.delattr(routes, "matmul")
    with probes.gemms_of(capability):
        left = E4M3 if "1x128" in pair else E5M2
        check_pair(pair, shape, dtype, "cpu", (left, E4M3), transposed=True)


def test_cublas_gets_no_odd_scale_address_or_row_stride(device, monkeypatch):
    (a, left), (b, right) = (operand("tensor", lines, 32, E4M3, device) for lines in (1, 16))
    a, b = (replace(m, scale_inv=m.scale_inv.flatten().repeat(2)[1:]) for m in (a, b))
    spy = mock.Mock(wraps=torch._scaled_mm)
    monkeypatch.setattr(torch, "_scaled_mm", spy)
    out = torch.empty(16, 1, device=device).t()
    oracle.assert_close(kernels.gemm(a, b, FP32, out=out), left @ right.T, tolerance(FP32, device))
    assert not any("out" in call.kwargs for call in spy.call_args_list)


@pytest.mark.interpreter
def test_blocks_of_128_in_e5m2_take_our_gemm(triton_backend):
    with probes.gemms_of(HOPPER):
        check_pair(("1x128", "128x128"), (16, 128, 128), BF16, "cpu")


@pytest.mark.interpreter
def test_our_gemm_takes_a_shape_that_cublas_turns_down(triton_backend, monkeypatch):
    from distfp8_kernels.gpu.runtime.tuning import tunings

    def answer(status):
        text = f"CUDA error: CUBLAS_STATUS_{status} when calling `cublasLtMatmulAlgoGetHeuristic(...)`"
        monkeypatch.setattr(torch, "_scaled_mm", mock.Mock(side_effect=RuntimeError(text)))

    with probes.gemms_of(HOPPER):
        monkeypatch.setitem(tunings(torch.device("cpu")), "gemm accumulates up to", 0)
        answer("NOT_SUPPORTED")
        for check in (check_pair, check_accumulation):
            with pytest.warns(UserWarning, match="cuBLAS has no FP8 kernel"):
                check(("row", "row"), (3, 32, 16), BF16, "cpu")
        answer("EXECUTION_FAILED")
        with pytest.raises(RuntimeError, match="EXECUTION_FAILED"):
            check_pair(("row", "row"), (3, 32, 16), BF16, "cpu")


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:cuBLAS has no")
def test_few_rows_with_a_long_sum():
    """cuBLAS is known to turn this down on an H100."""
    check_pair(("row", "row"), (127, 9216, 3072), BF16, "cuda", (E4M3, E4M3))


CUBLAS, OURS = ["_scaled_mm"], ["_gemm_kernel"]


@pytest.mark.interpreter
@pytest.mark.parametrize(
    ("platform", "pair", "dtype", "work"),
    [
        *(((HOPPER, (12, 9)), pair, BF16, CUBLAS) for pair in [RECIPE_PAIRS[0], *RECIPE_PAIRS[2:5]]),
        ((HOPPER, (12, 9)), ("row", "tensor"), BF16, ["copy_", *CUBLAS]),
        ((HOPPER, (12, 9)), ("128x128", "128x128"), BF16, OURS),
        ((HOPPER, (12, 9)), ("1x128", "128x128"), FP16, OURS),
        ((HOPPER, (12, 9)), ("1x32", "1x32"), BF16, ["_decode_kernel"] * 2 + OURS),
        ((HOPPER, (12, 8)), ("1x128", "128x128"), BF16, OURS),
        ((HOPPER, (12, 8)), ("row", "row"), BF16, CUBLAS),
        ((HOPPER, (12, 8)), ("row", "row"), FP32, OURS),
        ((ADA, (13, 0)), ("1x128", "128x128"), BF16, OURS),
        ((BLACKWELL, (13, 0)), ("1x128", "128x128"), BF16, OURS),
        ((BLACKWELL, (13, 0)), ("1x32", "32x32"), BF16, ["_swizzle_kernel"] * 2 + CUBLAS),
    ],
    ids=str,
)
def test_what_a_gemm_launches(triton_backend, platform, pair, dtype, work):
    x = torch.ones(512, 512)
    with probes.gemms_of(*platform), probes.launches() as trace:
        casts = [
            kernels.cast_blocks(x, E4M3, OPERANDS[n][0], rule=OPERANDS[n][1], columnwise=True) for n in pair
        ]
        trace.work.clear()
        kernels.gemm(casts[0][0], casts[1][1], dtype)
    assert trace.work == work


def test_emulated_mxfp8_is_mentioned_once(monkeypatch):
    monkeypatch.setattr(kernels, "_told_of_emulation", False)
    mx, blocks = (operand(name, 4, 32, E4M3, "cpu")[0] for name in ("1x32", "1x128"))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        kernels.gemm(blocks, blocks, FP32)
        with probes.gemms_of(BLACKWELL):
            assert kernels.mxfp8_support() == (True, "")
            kernels.gemm(mx, mx, FP32)
        assert not caught
        kernels.gemm(mx, mx, FP32)
        kernels.gemm(mx, mx, FP32)
    assert len(caught) == 1 and "Blackwell" in str(caught[0].message)


@pytest.mark.parametrize(
    ("capability", "cuda", "why"), [(HOPPER, (13, 0), "sm_90"), (BLACKWELL, (12, 6), "12.8")]
)
def test_mxfp8_support_says_what_is_missing(capability, cuda, why):
    with probes.gemms_of(capability, cuda):
        supported, reason = kernels.mxfp8_support()
    assert not supported and why in reason


def test_shapes_that_do_not_fit_are_refused(device):
    a, b = (operand("1x128", 4, depth, E4M3, device)[0] for depth in (256, 128))
    with pytest.raises(ValueError, match="cannot contract"):
        kernels.gemm(a, b, FP32)
    with pytest.raises(ValueError, match="out"):
        kernels.gemm(a, a, FP32, out=torch.empty(4, 3, device=device))
    with pytest.raises(ValueError, match="bias"):
        kernels.gemm(a, a, FP32, bias=torch.empty(3, device=device))
    for out in (None, torch.empty(4, 4, dtype=BF16, device=device)):
        with pytest.raises(ValueError, match="to accumulate into"):
            kernels.gemm(a, a, FP32, out=out, accumulate=True)
    with pytest.raises(RuntimeError):
        kernels.gemm(a, replace(a, scale_inv=a.scale_inv[:3]), FP32)
