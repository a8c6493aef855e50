from pathlib import Path

import pytest
import torch

# Backward computes the SwiGLU output again, and a row of its gradient is too long to cast in one read.
# cuBLAS has no MXFP8 GEMM that adds into its output.
LIMITS = {
    ("rowwise, bf16 wgrad", "whole step"): 1.2,
    ("rowwise, bf16 wgrad", "later microbatch, into main_grad"): 1.17,
    ("mxfp8", "later microbatch, into main_grad"): 1.2,
}


@pytest.fixture
def traffic(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    import traffic

    return traffic


def test_a_llama_layer_moves_little_more_than_its_recipe_needs(traffic):
    rows = traffic.measure()
    assert len(rows) == 14
    assert [
        row for row in rows if not 1 <= row["Ratio"] <= LIMITS.get((row["Recipe"], row["Pass"]), 1.1)
    ] == []


def test_nothing_is_copied_around_attention(traffic):
    names = [name for name, _ in traffic.observed("delayed", later_microbatch=True)]
    plain = [name for name in names if not name.endswith("_kernel") and not name.startswith("_scaled_")]
    assert plain == ["add", "add"] and names.count("_rotary_kernel") == 2


def test_reads_and_writes_are_counted(traffic):
    x, total, line = torch.ones(8, 4), torch.ones(8, 4), torch.ones(4)
    with traffic.Traffic() as seen:
        x.t().contiguous()
        total.add_(x)
        total.copy_(line.expand(8, 4))
        torch.zeros_like(x)
    assert [size for _, size in seen.kernels] == [256, 384, 144, 128]
