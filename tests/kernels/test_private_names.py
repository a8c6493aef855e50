"""Each private name in `distfp8_kernels._compat` still means what the kernels take it to mean."""

import os

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.nn.functional import ScalingType

from distfp8_kernels import _compat, environment

E4M3 = torch.float8_e4m3fn


def test_the_environment_is_the_live_one(monkeypatch):
    monkeypatch.setenv("DISTFP8_TUNING", "a file")
    assert os.fsdecode(environment.tuning_variable()) == "a file"
    monkeypatch.delenv("DISTFP8_TUNING")
    assert not environment.tuning_variable()


def test_scaled_mm_multiplies_by_its_scales_and_fills_out():
    a, b = (torch.randint(-8, 8, (lines, 32)).float() for lines in (3, 16))
    scales, out = (torch.tensor([0.5]), torch.tensor([3.0])), torch.empty(3, 16)
    options = {"out_dtype": torch.float32, "use_fast_accum": False, "out": out}
    with torch.autocast("cpu"):
        result = _compat.scaled_mm(a.to(E4M3), b.to(E4M3).t(), *scales, **options)
    assert result is out and torch.equal(out, 1.5 * a @ b.t())


def test_scaled_mm_v2_takes_its_arguments_in_our_order():
    names = [argument.name for argument in torch.ops.aten._scaled_mm_v2.out._schema.arguments]
    operands = [f"{part}_{side}" for side in "ab" for part in ("scale", "recipe", "swizzle")]
    assert names[2:10] == [*operands, "bias", "out_dtype"] and names[-1] == "out"


def test_scaled_mm_v2_reads_scales_of_1x128_blocks_column_by_column():
    def product(strides):
        a, b = (torch.empty(32, 256, dtype=E4M3, device="cuda:0") for _ in range(2))
        scales = (
            [torch.empty_strided((32, 2), strides, device="cuda:0")],
            [ScalingType.BlockWise1x128.value],
            [],
        )
        return _compat.scaled_mm_v2(a, b.t(), *scales, *scales, None, torch.bfloat16, out=None)

    with FakeTensorMode():
        result = product((1, 32))
        assert (result.shape, result.dtype) == ((32, 32), torch.bfloat16)
        with pytest.raises((RuntimeError, ValueError)):
            product((2, 1))


def test_scaled_grouped_mm_takes_row_scales_and_a_stack_of_weights():
    with FakeTensorMode():
        a, b = (torch.empty(shape, dtype=E4M3, device="cuda:0") for shape in ((5, 32), (2, 16, 32)))
        scales = torch.empty(5, device="cuda:0"), torch.empty(2, 16, device="cuda:0")
        ends = torch.empty(2, dtype=torch.int32, device="cuda:0")
        result = _compat.scaled_grouped_mm(a, b.transpose(1, 2), *scales, ends, False)
        assert (result.shape, result.dtype) == ((5, 16), torch.bfloat16)


def test_foreach_zero_clears_even_nan():
    tensors = [torch.full((2,), torch.nan), torch.ones(3)]
    _compat.foreach_zero_(tensors)
    assert not torch.cat(tensors).any()
