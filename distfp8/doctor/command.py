"""The arguments of `distfp8 doctor`, and what it prints."""

import argparse
import importlib.metadata
import importlib.util
import os
import platform
import sys

import torch
import torch.distributed as dist

import distfp8
import distfp8_kernels as kernels
from distfp8.doctor.checks import CHECKS
from distfp8.doctor.comparison import fault_of
from distfp8.doctor.recipes import routes
from distfp8_kernels import reference
from distfp8_kernels.backend import backend_for

_PACKAGES = ("torch", "triton", "numpy", "megatron-core", "tensorboard")
_VARIABLES = ("DISTFP8_BACKEND", "DISTFP8_TUNING", "TRITON_INTERPRET")
_ROUTE_NOTE = (
    "This is for bf16 layers of any shape. A wgrad that adds into main_grad may take the Triton GEMM."
)


def _device(text: str) -> torch.device:
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0)]
    name = {"auto": [*gpus, "cpu"][0], "cuda": "cuda:0"}.get(text.lower(), text.lower())
    if name not in ("cpu", *gpus):
        raise argparse.ArgumentTypeError(f"torch sees no device {text!r}, only {', '.join(['cpu', *gpus])}")
    return torch.device(name)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--device",
        type=_device,
        default="auto",
        help="cpu or cuda:N (default: the first GPU, if there is one)",
    )


def _version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


def _described(device: torch.device) -> str:
    if device.type == "cpu":
        unused = torch.version.cuda and not torch.cuda.is_available()
        return f"cpu ({platform.machine()})" + (
            "; torch is built for CUDA, but sees no GPU" if unused else ""
        )
    gpu = torch.cuda.get_device_properties(device)
    size = f"{gpu.total_memory / 2**30:.0f} GiB"
    return f"{device} of {torch.cuda.device_count()}: {gpu.name}, sm_{gpu.major}{gpu.minor}, {size}"


def _machine(device: torch.device) -> list[list[str]]:
    rows = [["distfp8", f"{distfp8.__version__}, in {os.path.dirname(distfp8.__file__)}"]]
    rows.append(["python", platform.python_version()])
    rows += [[package, _version(package)] for package in _PACKAGES]
    rows.append(["CUDA", torch.version.cuda or "not in this build of torch"])
    if device.type == "cuda" and dist.is_available() and dist.is_nccl_available():
        rows.append(["NCCL", ".".join(map(str, torch.cuda.nccl.version()))])
    rows += [[name, os.environ[name]] for name in _VARIABLES if name in os.environ]
    supported, reason = kernels.fp8_support(device)
    return [*rows, ["device", _described(device)], ["FP8 units", "yes" if supported else f"no: {reason}"]]


def _print_table(rows: list[list[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())


def _print_recipes(device: torch.device) -> bool:
    """Returns whether the Triton kernels are what will run."""
    try:
        on_triton = backend_for(torch.empty(0, device=device)) is not reference
    except RuntimeError as error:
        print(f"No recipe will run. {error}")
        return False
    _print_table(routes(device, on_triton))
    if on_triton:
        from distfp8_kernels.gpu.runtime.launcher import launch_path

        print(_ROUTE_NOTE, f"Kernel launches: {launch_path()}.", sep="\n")
    return on_triton


def _interpreter_obstacle() -> str | None:
    if importlib.util.find_spec("triton") is None:
        return "triton is not installed, and a CPU does not need it"
    # Triton reads this when it is imported.
    if "triton" not in sys.modules:
        os.environ["TRITON_INTERPRET"] = "1"
    return (
        None if os.environ.get("TRITON_INTERPRET") == "1" else "triton was imported without its interpreter"
    )


def _check(backend: str, device: torch.device) -> int:
    if backend == "triton":
        from distfp8_kernels.gpu.runtime import tuning, tuning_file

        try:
            tuning.loaded_file(device)
        except tuning_file.TuningError as error:
            print(f"distfp8 doctor: {error}", file=sys.stderr)
            return 1
    failures = 0
    for check in CHECKS:
        fault = fault_of(check, backend, device)
        failures += fault is not None
        print(f"  FAILED  {check.name}: {fault}" if fault else f"  ok      {check.name}", flush=True)
    print(f"{failures} of {len(CHECKS)} checks FAILED." if failures else f"All {len(CHECKS)} checks passed.")
    return int(failures > 0)


def run(args: argparse.Namespace) -> int:
    device = args.device
    _print_table(_machine(device))
    print()
    try:
        on_triton = _print_recipes(device)
    except ValueError as error:
        print(f"distfp8 doctor: {error}", file=sys.stderr)
        return 1
    print()
    if device.type == "cuda":
        subject = "the Triton kernels and the GEMMs" if on_triton else "the emulation in PyTorch"
        print(f"Checking {subject} on {device} against the reference on the CPU:", flush=True)
        return _check("triton" if on_triton else "reference", device)
    if obstacle := _interpreter_obstacle():
        print(f"No kernel was checked: {obstacle}.")
        return 0
    print("Checking the Triton kernels under Triton's interpreter. That says nothing of a GPU:", flush=True)
    return _check("triton", device)
