"""Grouped GEMMs against the oracle, one expert at a time, and the route that each takes."""

import contextlib
import math
from dataclasses import replace
from unittest import mock

import pytest
import torch

import distfp8_kernels as kernels
import oracle
import probes
from distfp8_kernels import Groups
from group_checks import COUNTS, FEW, cast, groups_of, parts, poisoned, round_trips, values  # noqa: F401
from oracle import E4M3, E5M2

pytestmark = [pytest.mark.usefixtures("poisoned"), pytest.mark.filterwarnings("ignore:.*MXFP8 is emulated")]
BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
KINDS = "fprop", "dgrad", "wgrad"
# The casts of the input, the weight and the gradient.
RECIPES = {
    "tensor": ("tensor",) * 3,
    "row": ("row",) * 3,
    "block": ("1x128", "128x128", "1x128"),
    "mx": ("1x32", "32x32", "1x32"),
    "mixed": ("128x128", "row", "tensor"),
    "fine": ("2x4", "column", "1x32"),
}


class Layer:
    """For each kind of GEMM: its operands, and what they decode to for each expert."""

    def __init__(self, recipe, counts, outputs, inputs, device, unused=None, gradient=E5M2):
        self.groups, self.device = groups_of(counts, device, unused), device
        self.outputs, self.inputs, self.count, self.unused = outputs, inputs, len(counts), unused or 0
        sizes = [outputs] * len(counts)
        self.x, self.dy = (values(counts, cols, device, unused) for cols in (inputs, outputs))
        self.weight = values(sizes, inputs, device)
        tensors = (
            (self.x, self.groups, counts, E4M3),
            (self.weight, Groups.equal(len(counts), outputs, device), sizes, E4M3),
            (self.dy, self.groups, counts, gradient),
        )
        if recipe is None:
            x, weight, dy = (
                [
                    (
                        tensor.transpose(0, axis),
                        [part.double().transpose(0, axis) for part in parts(tensor, rows)],
                    )
                    for axis in (0, 1)
                ]
                for tensor, _, rows, _ in tensors
            )
        else:
            x, weight, dy = (
                self._copies(name, *tensor) for name, tensor in zip(RECIPES[recipe], tensors, strict=True)
            )
        self.operands = {"fprop": (x[0], weight[0]), "dgrad": (dy[0], weight[1]), "wgrad": (dy[1], x[1])}

    def _copies(self, name, tensor, groups, counts, fp8):
        # The casts have their own tests, and the interpreter is slow.
        with mock.patch.dict("os.environ", {"DISTFP8_BACKEND": "reference"} if self.device == "cpu" else {}):
            copies = cast(tensor, groups, name, fp8)
        return [(copy, round_trips(tensor, counts, name, fp8, axis)) for axis, copy in enumerate(copies)]

    def run(self, kind, dtype=FP32, **options):
        (a, _), (b, _) = self.operands[kind]
        if isinstance(a, torch.Tensor):
            return kernels.grouped_mm(a, b, self.groups, kind, dtype, **options)
        return kernels.gemm(a, b, dtype, **options)

    def check(self, kind, result, bias=None, before=0):
        (_, lefts), (_, rights) = self.operands[kind]
        products = [left @ right.T for left, right in zip(lefts, rights, strict=True)]
        if bias is not None:
            products = [product + line.cpu() for product, line in zip(products, bias, strict=True)]
        if kind != "wgrad":
            products.append(torch.zeros(self.unused, result.shape[1]))
        # Tensor cores keep about 14 bits while they accumulate.
        tolerance = max(1e-6 if self.device == "cpu" else 1e-3, torch.finfo(result.dtype).eps)
        for actual, expected in zip(result.split([len(p) for p in products]), products, strict=True):
            # An empty expert and nobody's rows must be exact.
            oracle.assert_close(actual, expected + before, tolerance if expected.any() else 0)

    def check_all(self, dtype=FP32):
        bias = torch.randn(self.count, self.outputs, device=self.device)
        self.check("fprop", self.run("fprop", dtype, bias=bias), bias)
        for kind in KINDS[1:]:
            result = self.run(kind, dtype)
            assert result.dtype == dtype and result.is_contiguous()
            self.check(kind, result)


def on_hopper(device):
    """A GPU takes its own routes."""
    return probes.gemms_of((9, 0)) if device == "cpu" else contextlib.nullcontext()


@contextlib.contextmanager
def tuned(device, ending, value):
    from distfp8_kernels.gpu.runtime.tuning import tunings

    table = tunings(torch.empty(0, device=device).device)
    with mock.patch.dict(table, {name: value for name in table if name.endswith(ending)}):
        yield


@pytest.mark.parametrize("recipe", ["tensor", "row", "block", "mx", None])
def test_each_expert_is_multiplied_as_if_alone(device, recipe):
    Layer(recipe, COUNTS, 32, 144 if recipe == "block" else 48, device).check_all()


@pytest.mark.parametrize("recipe", ["tensor", "block", "mx", "mixed", "fine", None])
def test_odd_sizes_with_counts_on_the_device(device, recipe):
    Layer(recipe, FEW, 19, 21, device, unused=70).check_all(FP16 if recipe in ("mx", None) else FP32)


@pytest.mark.parametrize("recipe", ["tensor", "row", "block", "mixed"])
def test_hoppers_tiles_with_steps_that_are_cut_short(device, recipe):
    with on_hopper(device):
        Layer(recipe, [130, 0, 17], 144, 32, device, unused=3).check_all()


@pytest.mark.parametrize("recipe", ["tensor", "block"])
def test_an_experts_nan_stays_its_own(device, recipe):
    with on_hopper(device):
        layer = Layer(recipe, [17, 5], 16, 16, device)
        for (a, _), (b, _) in layer.operands.values():
            for copy in a, b:
                copy.split()[1].data.view(torch.uint8).fill_(oracle.NAN_BYTE)
        for kind in KINDS:
            assert layer.run(kind)[:16].isfinite().all()


@pytest.mark.parametrize(
    ("counts", "outputs", "inputs"), [([0, 0], 16, 16), ([2, 1], 0, 16), ([2, 1], 16, 0)], ids=str
)
@pytest.mark.parametrize("recipe", ["block", None])
def test_empty_matrices(device, recipe, counts, outputs, inputs):
    Layer(recipe, counts, outputs, inputs, device).check_all()


@pytest.mark.parametrize("recipe", ["tensor", "block", None])
def test_wgrad_goes_to_each_experts_own_buffer(device, recipe):
    layer = Layer(recipe, [17, 0, 3], 16, 32, device)
    whole = torch.ones(48, 32, device=device)
    assert layer.run("wgrad", out=whole, accumulate=True) is whole
    layer.check("wgrad", whole, before=1)
    apart = [torch.ones(16, 32, device=device) for _ in range(3)]
    unaligned = [torch.ones(16 * 32 + i, device=device)[i:].view(16, 32) for i in range(3)]
    for out in apart, unaligned, [torch.ones(32, 16, device=device).t(), *map(torch.clone, apart[1:])]:
        layer.run("wgrad", out=out, accumulate=True)
        layer.check("wgrad", torch.cat(out), before=1)
    layer.run("wgrad", out=[part.fill_(math.nan) for part in apart])
    layer.check("wgrad", torch.cat(apart))


def test_high_precision_takes_any_floats_and_ignores_autocast(device):
    layer = Layer(None, [3, 2], 8, 8, device)
    for a, b, dtype in (FP32, BF16, FP32), (torch.float64,) * 3:
        with torch.autocast(device):
            result = kernels.grouped_mm(layer.x.to(a), layer.weight.to(b), layer.groups, "fprop", dtype)
        assert result.dtype == dtype
        layer.check("fprop", result)


@pytest.fixture
def torchs(device):
    """The calls of torch's two grouped GEMMs, on Hopper."""
    if kernels.backend_for(torch.empty(0, device=device)) is kernels.reference:
        pytest.skip("the reference has one route")
    if device == "cuda" and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("these are Hopper's routes")
    with on_hopper(device):
        calls = mock.Mock(
            scaled=mock.Mock(wraps=torch._scaled_grouped_mm),
            plain=mock.Mock(wraps=torch.nn.functional.grouped_mm),
        )
        with (
            mock.patch.object(torch, "_scaled_grouped_mm", calls.scaled),
            mock.patch.object(torch.nn.functional, "grouped_mm", calls.plain),
        ):
            yield calls


@pytest.mark.parametrize(
    ("recipe", "counts", "outputs", "unused", "taken"),
    [
        ("row", [0, 1, 17], 32, None, KINDS[:2]),
        ("row", [1, 17], 24, None, ()),
        ("row", [1, 17], 32, 2, ()),
        (None, [1, 17], 24, None, KINDS),
        (None, [0, 17], 24, None, KINDS[:2]),
        (None, [1, 17], 20, None, ()),
    ],
    ids=str,
)
def test_torchs_gemm_runs_where_it_fits(device, torchs, recipe, counts, outputs, unused, taken):
    layer = Layer(recipe, counts, outputs, 16, device, unused, gradient=E4M3)
    for kind in KINDS:
        torchs.reset_mock()
        result = layer.run(kind, BF16)
        layer.check(kind, result)
        assert len(torchs.mock_calls) == (kind in taken)
        # The caller of a layer could not change a view in place.
        assert result._base is None or kind == "wgrad"


def test_a_tuning_replaces_torchs_gemm(device, torchs):
    layer = Layer("row", [1, 17], 16, 16, device)
    with tuned(device, "beats torch up to", 2 * 9 * 16 * 16):
        layer.check("fprop", layer.run("fprop", BF16))
    assert not torchs.mock_calls


@pytest.mark.parametrize("recipe", ["tensor", "block"])
def test_a_tuning_chooses_a_loop_of_cublas_calls(device, torchs, recipe):
    layer, out = Layer(recipe, [5, 0, 17], 32, 16, device, gradient=E4M3), torch.ones(96, 16, device=device)
    with (
        tuned(device, "beats a loop up to", 0),
        mock.patch.object(torch, "_scaled_mm", wraps=torch._scaled_mm) as calls,
    ):
        layer.check_all()
        layer.check("wgrad", layer.run("wgrad", out=out, accumulate=True), before=1)
        Layer(recipe, [5], 16, 16, device, unused=1).check_all()
    assert calls.call_count == (6 if recipe == "tensor" else 0)


def _step(x, weight, dy, groups, names, out):
    experts = Groups.equal(len(groups), dy.shape[1], x.device)
    x, weight, dy = (
        cast(tensor, rows, name, E4M3)
        for tensor, rows, name in zip((x, weight, dy), (groups, experts, groups), names, strict=True)
    )
    kernels.gemm(x[0], weight[0], BF16)
    kernels.gemm(dy[0], weight[1], BF16)
    kernels.gemm(dy[1], x[1], FP32, out=out, accumulate=True)


@pytest.mark.interpreter
@pytest.mark.parametrize(("recipe", "expected"), [("block", 6), ("tensor", 12), ("row", 12), ("mx", 12)])
def test_launches_do_not_depend_on_the_experts(triton_backend, recipe, expected):
    for count in 2, 64:
        x, weight, groups = (
            torch.ones(3 * count, 32),
            torch.ones(32 * count, 32),
            groups_of([3] * count, "cpu"),
        )
        arguments = x, weight, x, groups, RECIPES[recipe], torch.zeros(count, 32, 32).unbind()
        # The first step makes the tables.
        for _ in range(2):
            with probes.launches() as trace:
                _step(*arguments)
        assert len(trace.work) == expected, trace.work


@pytest.mark.gpu
@pytest.mark.parametrize("recipe", ["tensor", "row", "block", "mx"])
@pytest.mark.parametrize("where", ["cpu", "cuda"])
def test_nothing_waits_for_the_device(recipe, where):
    x, weight = (torch.ones(rows, 32, dtype=BF16, device="cuda") for rows in (318, 128))
    counts, out = torch.tensor(COUNTS, device=where), torch.zeros(4, 32, 32, device="cuda").unbind()
    torch.cuda.set_sync_debug_mode("error")
    try:
        groups = Groups(counts, 318, "cuda")
        _step(x, weight, x, groups, RECIPES[recipe], out)
        cast(x, groups, RECIPES[recipe][0], E4M3)[1].dequantize()
        kernels.grouped_mm(x, weight, groups, "fprop", BF16)
        kernels.group_column_sums(x, groups, FP32)
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_misfits_raise():
    layer = Layer("block", [1, 2], 16, 32, "cpu")
    ((x, _), (weight, _)), ((dy, _), (x_columns, _)) = layer.operands["fprop"], layer.operands["wgrad"]
    for message, a, b, options in [
        ("without groups", x, replace(weight, groups=None), {}),
        ("cannot contract", x, x, {}),
        ("cannot contract", dy, weight, {}),
        ("cannot contract", dy, replace(x_columns, groups=Groups([2, 1], 3, "cpu")), {}),
        ("fill 256 columns", dy, replace(x_columns, data=x_columns.data[:, :128]), {}),
        ("scales of", replace(x, scale_inv=x.scale_inv[:2]), weight, {}),
        (r"takes \(2, 16\)", x, weight, {"bias": torch.ones(16)}),
        ("to accumulate into", dy, x_columns, {"accumulate": True}),
        ("each of the 2 groups", dy, x_columns, {"out": [torch.ones(16, 32)]}),
        ("out must be", dy, x_columns, {"out": [torch.ones(16, 32), torch.ones(16, 32).half()]}),
    ]:
        with pytest.raises(ValueError, match=message):
            kernels.gemm(a, b, FP32, **options)
    with pytest.raises(ValueError, match="dgrad cannot contract"):
        kernels.grouped_mm(layer.x, layer.weight, layer.groups, "dgrad", FP32)
