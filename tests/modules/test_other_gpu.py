"""A layer on cuda:1, while cuda:0 is current: its state and its launches follow its tensors."""

import contextlib
import sys
import warnings
from types import SimpleNamespace

import pytest
import torch
from torch.utils._pytree import tree_leaves
from triton._C.libtriton import native_specialize_impl
from triton.backends.nvidia.compiler import CUDABackend

import distfp8
from distfp8 import recipe as recipes
from distfp8_kernels import backend, gpu
from distfp8_kernels.gpu.runtime import launcher

RECIPES = {
    "delayed": recipes.DelayedScaling(warm_start=True),
    "mixed": recipes.MixedScaling("delayed", "current", 100.0),
    "rowwise": recipes.Float8RowwiseScaling(high_precision_wgrad=True),
    "blockwise": recipes.Float8BlockScaling(),
    "mxfp8": recipes.MXFP8BlockScaling(),
}


def _steps(recipe, device):
    torch.manual_seed(0)
    options = {"fuse_wgrad_accumulation": True, "fuse_qkv_params": True, "params_dtype": torch.bfloat16}
    layer = distfp8.TransformerLayer(128, 128, 2, 1, attention_dropout=0.0, device=device, **options)
    for parameter in layer.parameters():
        parameter.main_grad = torch.zeros(parameter.shape, device=device)
    x = torch.randn(32, 4, 128, dtype=torch.bfloat16, device=device, requires_grad=True)
    angles = torch.randn(32, 1, 1, 64, device=device)
    for is_first in (True, False):
        with distfp8.autocast(recipe=RECIPES[recipe]), warnings.catch_warnings(action="ignore"):
            y = layer(x, is_first_microbatch=is_first, rotary_pos_emb=angles)
        y.sum().backward()
    return [y.detach(), x.grad, *(parameter.main_grad for parameter in layer.parameters())]


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("recipe", RECIPES)
def test_the_current_device_changes_no_bit(recipe):
    with torch.cuda.device(1):
        expected = _steps(recipe, "cuda:1")
    with torch.cuda.device(0):
        before = torch.cuda.memory_stats(0).get("allocation.all.allocated", 0)
        assert all(map(torch.equal, _steps(recipe, "cuda:1"), expected))
        assert torch.cuda.memory_stats(0).get("allocation.all.allocated", 0) == before
        assert torch.cuda.current_device() == 0


@pytest.mark.parametrize("recipe", RECIPES)
def test_every_argument_of_a_launch_is_on_the_layers_device(monkeypatch, recipe):
    """Here "meta" is the other device."""
    devices = set()

    def note(kernel, programs, args, fixed):
        assert args[0].is_meta
        devices.update(leaf.device.type for leaf in tree_leaves(args) if isinstance(leaf, torch.Tensor))

    for name, module in list(sys.modules.items()):
        if name.startswith("distfp8_kernels.gpu.") and hasattr(module, "launch"):
            monkeypatch.setattr(module, "launch", note)
    # cuBLAS checks the devices itself, and "meta" has no version with `out`.
    monkeypatch.setattr(gpu.gemms.cublas, "route", lambda *_: None)
    monkeypatch.setattr(backend, "_backend", lambda choice, device: gpu)
    assert all(result.is_meta for result in _steps(recipe, "meta")) and devices == {"meta"}


@pytest.mark.parametrize("direct", [False, True])
def test_a_launch_takes_the_device_and_the_stream_of_its_tensor(monkeypatch, direct):
    current, launches = [0], []

    @contextlib.contextmanager
    def on_device(index):
        current.append(index)
        yield
        current.pop()

    class Kernel:
        """Like Triton, it loads a function on the current device and takes that device's stream."""

        fn, params = None, ()

        def __getitem__(self, grid):
            def first_launch(*args, **options):
                compiled = SimpleNamespace(run=self.run, function=current[-1], packed_metadata=())
                self.run(*grid, 1, 1, current[-1], compiled.function)
                return compiled

            return first_launch

        def run(self, x, y, z, stream, function, *others):
            launches.append((current[-1], stream, function))

    active = SimpleNamespace(get_current_device=lambda: current[-1], get_current_stream=lambda index: index)
    patches = {"INTERPRETED": False, "DIRECT": direct, "READY": {}, "driver": SimpleNamespace(active=active)}
    patches |= {"native_specialize_impl": native_specialize_impl, "CUDABackend": CUDABackend}
    for name, value in patches.items():
        monkeypatch.setattr(launcher, name, value, raising=False)
    monkeypatch.setattr(torch.cuda, "device", on_device)
    kernel, order = Kernel(), [1, 0, 1, 0]
    for index in order:
        x = torch.empty(4)
        x.get_device = lambda index=index: index
        launcher.launch(kernel, 1, (x,), launcher.constants())
    assert launches == [(index, index, index) for index in order]
    assert current == [0] and len(launcher.READY) == 2 * direct
