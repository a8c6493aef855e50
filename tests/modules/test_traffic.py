from pathlib import Path

import pytest
import torch

from probes import gemms_of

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


@pytest.fixture
def our_epilogue(monkeypatch):
    """Our GEMM adds into `main_grad` at any number of tokens."""
    from distfp8_kernels.gpu.runtime.tuning import tunings

    with gemms_of((9, 0)):
        for job in ("gemm", "block gemm"):
            monkeypatch.setitem(tunings(torch.device("meta")), f"{job} accumulates up to", 2**31)


def test_a_llama_layer_moves_little_more_than_its_recipe_needs(traffic, our_epilogue):
    rows = traffic.measure()
    assert len(rows) == 14
    assert [
        row for row in rows if not 1 <= row["Ratio"] <= LIMITS.get((row["Recipe"], row["Pass"]), 1.1)
    ] == []


def test_leaving_main_grad_to_cublas_costs_8_bytes_a_weight(traffic, request):
    by_cublas = sum(size for _, size in traffic.observed("delayed", later_microbatch=True))
    request.getfixturevalue("our_epilogue")
    ours = sum(size for _, size in traffic.observed("delayed", later_microbatch=True))
    assert by_cublas - ours == 8 * 4096 * (6144 + 4096 + 3 * 14336)


def test_nothing_is_copied_around_attention(traffic, our_epilogue):
    names = [name for name, _ in traffic.observed("delayed", later_microbatch=True)]
    plain = [name for name in names if not name.endswith("_kernel") and not name.startswith("_scaled_")]
    assert plain == ["add"] and names.count("_rotary_kernel") == 2


def test_reads_and_writes_are_counted(traffic):
    x, total, line = torch.ones(8, 4), torch.ones(8, 4), torch.ones(4)
    with traffic.Traffic() as seen:
        x.t().contiguous()
        total.add_(x)
        total.copy_(line.expand(8, 4))
        torch.zeros_like(x)
    assert [size for _, size in seen.kernels] == [256, 384, 144, 128]
