"""What a producer launches, which back end computes it, and what it refuses."""

import pytest
import torch
from torch._subclasses import FakeTensorMode

import distfp8_kernels as kernels
import oracle
import probes
from distfp8_kernels import Activated, ActivationGradient, Normalized
from kernel_checks import BLOCKS, as_bytes


def norm(x, weight=None, **given):
    weight = x.new_ones(x.shape[1]) if weight is None else weight
    return Normalized(x, weight, weight, 1e-5, False, False, x.dtype, **given)


def producers(x=None):
    x = torch.ones(8, 256, dtype=torch.bfloat16) if x is None else x
    ones = torch.ones(len(x), device=x.device)
    return {
        "norm": norm(x),
        "measured norm": norm(x, mean=ones, rstd=ones),
        "activation": Activated(x, "silu", True),
        "gradient": ActivationGradient(x[:, : x.shape[1] // 2], x, "silu", True, sums_columns=True),
    }


@pytest.mark.parametrize("columnwise", [False, True])
@pytest.mark.parametrize("name", ["delayed", "current", "1x128", "1x32", "32x32"])
def test_a_cast_launches_nothing_else(triton_backend, name, columnwise):
    scale = torch.ones(1)
    for kind, x in producers().items():
        with probes.launches() as trace:
            if name in BLOCKS:
                kernels.cast_blocks(
                    x, oracle.E4M3, BLOCKS[name][0], rule=BLOCKS[name][1], columnwise=columnwise
                )
            else:
                scaling = {"scale": scale} if name == "delayed" else {"amax": kernels.amax(x)}
                kernels.cast(x, oracle.E4M3, columnwise=columnwise, record_amax=scale, **scaling)
        expected = ["_block_cast_kernel" if name in BLOCKS else "_cast_kernel"]
        if name == "current":
            expected.insert(0, "_amax_kernel")
        elif kind == "norm" and (columnwise or name == "32x32"):
            expected.insert(0, "_norm_statistics_kernel")
        assert trace.work == expected and x.value is None, kind


def test_launches_in_high_precision(triton_backend):
    made = producers()
    with probes.launches() as trace:
        dy = kernels.materialize(made["norm"])
        kernels.norm_backward(dy, made["norm"])
        kernels.column_sums(made["gradient"], None)
    assert trace.work == [
        *["_materialize_kernel", "_norm_backward_kernel", "_partial_sums_kernel"],
        *["_materialize_kernel", "_partial_sums_kernel"],
    ]


@pytest.mark.parametrize(("name", "columnwise"), [("row", False), ("row", True), ("1x128", False)])
@pytest.mark.parametrize("kind", producers())
def test_a_block_cast_keeps_the_values_if_asked(device, kind, name, columnwise):
    x = torch.randn(9, 320, device=device).bfloat16()
    made, plain = producers(x)[kind], kernels.materialize(producers(x)[kind])
    made.keeps_value = True
    copy, expected = (
        kernels.cast_blocks(source, oracle.E4M3, BLOCKS[name][0], columnwise=columnwise)[0]
        for source in (made, plain)
    )
    assert torch.equal(made.value, plain)
    assert torch.equal(as_bytes(copy), as_bytes(expected)) and torch.equal(copy.scale_inv, expected.scale_inv)


def test_a_materialized_producer_is_read_back(device):
    x = Activated(torch.ones(2, 4, device=device), "relu", False)
    kernels.materialize(x).fill_(5)
    assert kernels.amax(x).max() == 5


def test_float64_works_on_a_cpu_only(device):
    x = torch.randn(3, 8, dtype=torch.float64, device=device)
    if device != "cpu":
        with pytest.raises(TypeError, match="not float64"):
            kernels.materialize(norm(x))
        return
    y = kernels.materialize(made := norm(x))
    torch.testing.assert_close(y, torch.layer_norm(x, (8,)) + 1, rtol=1e-12, atol=1e-12)
    assert kernels.norm_backward(y, made)[0].dtype == torch.float64
    gradient = ActivationGradient(x, x, "relu", False, sums_columns=True)
    assert torch.equal(kernels.column_sums(gradient, None), x.relu().sum(0))
    with pytest.raises(TypeError, match="float64"):
        kernels.amax(made)


def test_float64_never_falls_back_on_a_gpu(monkeypatch):
    monkeypatch.delenv("DISTFP8_BACKEND", raising=False)
    with FakeTensorMode():
        x, weight = torch.empty(3, 8, device="cuda"), torch.empty(8, dtype=torch.float64, device="cuda")
        for use in (kernels.materialize, kernels.amax, lambda made: kernels.norm_backward(x, made)):
            with pytest.raises(TypeError, match="not float64"):
                use(norm(x, weight))


X, INTEGERS = torch.ones(2, 6), torch.ones(2, 6, dtype=torch.int32)


@pytest.mark.parametrize(
    ("error", "message", "call"),
    [
        (TypeError, "input must be .* not torch.int32", lambda: norm(INTEGERS)),
        (TypeError, "weight must be .* not torch.int32", lambda: norm(X, INTEGERS[0])),
        (TypeError, "int32", lambda: Activated(INTEGERS, "relu", False)),
        (TypeError, "int32", lambda: ActivationGradient(X, INTEGERS, "relu", False)),
        (TypeError, "int32", lambda: kernels.norm_backward(INTEGERS, norm(X))),
        (ValueError, r"weight must be \(6,\)", lambda: norm(X, torch.ones(5))),
        (ValueError, "on cpu, not .* on meta", lambda: norm(X, torch.ones(6, device="meta"))),
        (ValueError, "both of mean and rstd", lambda: norm(X, rstd=torch.ones(2))),
        (ValueError, r"dy must be \(2, 6\)", lambda: kernels.norm_backward(X[:1], norm(X))),
        (ValueError, "even number", lambda: Activated(X[:, :5], "relu", True)),
        (ValueError, "one of", lambda: Activated(X, "tanh", False)),
        (ValueError, r"must be \(2, 12\)", lambda: ActivationGradient(X, X, "relu", True)),
        (ValueError, "1x32", lambda: ActivationGradient(X, kernels.QuantizedMatrix(X, X), "relu", False)),
    ],
)
def test_bad_operands_are_refused(error, message, call):
    with pytest.raises(error, match=message):
        call()
