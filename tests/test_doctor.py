"""`distfp8 doctor`, and GPUs that cannot run FP8. tests/test_install.py has its run from a wheel."""

import re
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import distfp8
import distfp8_kernels
from distfp8 import cli
from distfp8.doctor import command, comparison
from distfp8.doctor.checks import CHECKS
from distfp8.doctor.comparison import Check, Inputs
from distfp8.doctor.recipes import RECIPES, routes
from distfp8_kernels import backend, devices
from probes import gemms_of, launches

CPU, GPU = torch.device("cpu"), torch.device("cuda:0")


@pytest.mark.interpreter
@pytest.mark.filterwarnings("ignore:.*MXFP8 is emulated")
def test_every_triton_kernel_is_launched(triton_backend):
    sources = "".join(path.read_text() for path in Path(distfp8_kernels.__file__).parent.rglob("*.py"))
    jitted = set(re.findall(r"@triton\.jit(?:\([^)]*\))?\s+def (\w+)", sources))
    # The others are device functions, which kernels call.
    kernels = {
        name for name in jitted if name.endswith("kernel") or re.search(rf"launch\(\s*{name}\b", sources)
    }
    with launches() as trace:
        for check in CHECKS:
            check.compute(Inputs(CPU))
    assert len(kernels) > 15 and kernels - set(trace.work) == set()


def flip_a_bit(arguments):
    fp8 = [x for x in tree_leaves(arguments) if isinstance(x, torch.Tensor) and x.itemsize == 1]
    fp8[0].view(torch.uint8)[-1, -1] ^= 1


def refuse_to_compile(arguments):
    raise RuntimeError("out of\nshared memory")


@pytest.mark.interpreter
@pytest.mark.parametrize(
    ("sabotage", "fault"),
    [(flip_a_bit, "1 of 10,080 values differ"), (refuse_to_compile, "RuntimeError: out of shared memory")],
    ids=["wrong", "broken"],
)
def test_a_sabotaged_kernel_fails_its_check_and_the_command(
    triton_backend, monkeypatch, capsys, sabotage, fault
):
    from triton.runtime.interpreter import InterpretedFunction

    run = InterpretedFunction.run

    def sabotaged(kernel, *args, **kwargs):
        run(kernel, *args, **kwargs)
        if kernel.fn.__name__ == "_cast_kernel":
            sabotage(args)

    monkeypatch.setattr(InterpretedFunction, "run", sabotaged)
    monkeypatch.setattr(
        command, "CHECKS", [c for c in CHECKS if c.name in ("cast with amax", "scale update")]
    )
    assert cli.main(["doctor", "--device", "cpu"]) == 1
    *before, failed, passed, total = capsys.readouterr().out.splitlines()
    assert "Kernel launches: Triton's interpreter." in before
    assert failed.startswith("  FAILED  cast with amax: ") and fault in failed
    assert (passed, total) == ("  ok      scale update", "1 of 2 checks FAILED.")


@pytest.mark.interpreter
def test_a_kernel_that_runs_only_at_its_first_launch_is_found(triton_backend, monkeypatch):
    from triton.runtime.interpreter import InterpretedFunction

    run, kept = InterpretedFunction.run, []

    def first_only(kernel, history, scale, *args, **kwargs):
        if not kept:
            run(kernel, history, scale, *args, **kwargs)
            kept.extend((history, scale))
        # As in memory that the allocator hands out again.
        history.copy_(kept[0]), scale.copy_(kept[1])

    monkeypatch.setattr(InterpretedFunction, "run", first_only)
    monkeypatch.setattr(comparison, "CHECKED_TWICE", ("cpu",))
    (check,) = (check for check in CHECKS if check.name == "scale update")
    assert comparison.fault_of(check, "triton", CPU).startswith("on the second run, in result 1 of 2")


@pytest.mark.parametrize("result", [None, [], SimpleNamespace(data=torch.ones(1)), torch.ones(0)], ids=str)
def test_a_check_with_no_tensors_to_compare_fails(result):
    fault = comparison.fault_of(Check("empty", lambda inputs: result), "reference", CPU)
    assert fault == "the check returned no tensors to compare"


@pytest.mark.gpu
def test_all_checks_pass_on_the_gpu(capsys):
    assert cli.main(["doctor"]) == 0, capsys.readouterr().out


@pytest.mark.interpreter
@pytest.mark.parametrize(
    ("gpu", "cuda", "expected"),
    [
        ((8, 9), (12, 8), ["cuBLAS", "cuBLAS", "cuBLAS", "Triton", "emulated in bf16"]),
        ((9, 0), (12, 8), ["cuBLAS", "cuBLAS", "cuBLAS", "Triton", "emulated in bf16"]),
        ((9, 0), (13, 0), ["cuBLAS", "cuBLAS", "cuBLAS", "cuBLAS", "emulated in bf16"]),
        ((10, 0), (13, 0), ["cuBLAS", "cuBLAS", "cuBLAS", "Triton", "cuBLAS"]),
    ],
)
def test_what_each_recipe_runs_on(triton_backend, gpu, cuda, expected):
    with gemms_of(gpu, cuda):
        _, *rows = routes(CPU, on_triton=True)
    assert [row[2:] for row in rows] == [[route] * 3 for route in expected]
    assert rows[3][:2] == ["Float8BlockScaling", "Triton 1x128 cast, 128x128 cast"]


def test_a_device_that_is_not_there_is_refused(capsys):
    with pytest.raises(SystemExit, match="2"):
        cli.main(["doctor", "--device", "cuda:99"])
    assert "torch sees no device 'cuda:99', only cpu" in capsys.readouterr().err


@pytest.fixture
def a100(monkeypatch):
    """Its tensors have shapes and a device, but no values."""
    monkeypatch.delenv("DISTFP8_BACKEND", raising=False)
    properties = SimpleNamespace(name="NVIDIA A100", major=8, minor=0, total_memory=80 * 2**30)
    cuda = SimpleNamespace(
        is_available=lambda: True,
        device_count=lambda: 1,
        get_device_capability=lambda device=None: (8, 0),
        get_device_name=lambda device=None: properties.name,
        get_device_properties=lambda device=None: properties,
    )
    # Only our own questions get these answers. torch would go on to start CUDA.
    told = mock.Mock(wraps=torch, cuda=cuda, version=SimpleNamespace(cuda="12.8", hip=None))
    monkeypatch.setattr(backend, "torch", told)
    monkeypatch.setattr(devices, "torch", told)
    monkeypatch.setattr(command, "torch", told)
    monkeypatch.setattr(torch.distributed, "is_nccl_available", lambda: False)
    monkeypatch.setattr(distfp8_kernels, "_told_of_emulation", True)
    backend._backend.cache_clear()
    with FakeTensorMode(allow_non_fake_inputs=True):
        yield
    backend._backend.cache_clear()
    devices.platform.cache_clear()


def test_a_gpu_without_fp8_units_is_told_how_to_emulate(a100, monkeypatch, capsys):
    advice = r"NVIDIA A100 \(sm_80\) has no FP8 tensor cores.*Set DISTFP8_BACKEND=reference to emulate"
    with pytest.raises(RuntimeError, match=advice):
        distfp8_kernels.cast(torch.empty(4, 16, device=GPU), torch.float8_e4m3fn)
    monkeypatch.setattr(
        command, "fault_of", lambda check, *where: None if where == ("reference", GPU) else "?"
    )
    assert cli.main(["doctor"]) == 0
    assert re.search(
        f"No recipe will run. {advice}.*Checking the emulation", capsys.readouterr().out, re.DOTALL
    )
    monkeypatch.setenv("DISTFP8_BACKEND", "reference")
    assert cli.main(["doctor"]) == 0
    assert re.search("DelayedScaling( +PyTorch reference){4}", capsys.readouterr().out)


class Fp8Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        tensors = [leaf for leaf in tree_leaves((args, result)) if isinstance(leaf, torch.Tensor)]
        if func.namespace == "aten" and not func.is_view and any("float8" in str(x.dtype) for x in tensors):
            self.names.add(func.__name__.split(".")[0])
        return result


def test_the_emulation_needs_nothing_that_such_a_gpu_lacks(monkeypatch):
    """torch converts, copies and zeroes FP8 on any GPU, in software. Only its FP8 GEMM needs sm_89."""
    monkeypatch.setenv("DISTFP8_BACKEND", "reference")
    monkeypatch.setattr(distfp8_kernels, "_told_of_emulation", True)
    for kind in RECIPES:
        # Meta tensors refuse to mix with CPU ones, as CUDA tensors do, and autograd runs them without a GPU.
        layer = distfp8.LayerNormMLP(32, 64, activation="swiglu", device="meta")
        x = torch.empty(5, 32, device="meta", requires_grad=True)
        with Fp8Operations() as operations:
            with distfp8.autocast(recipe=kind()):
                y = layer(x)
            y.sum().backward()
        assert x.grad.shape == x.shape
        copies = {"_to_copy", "clone", "copy_", "t_copy"}
        assert {"_to_copy"} <= operations.names <= {*copies, "new_zeros", "_unsafe_view"}
