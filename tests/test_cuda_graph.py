"""Training steps in a CUDA graph. Without a GPU, a recording of the step is replayed instead."""

import contextlib

import pytest
import torch

import distfp8
from distfp8.recipe import DelayedScaling
from recipes import MAIN
from recorded_graph import RecordedGraph

RECIPES = {name: recipe for name, (recipe, _) in MAIN.items()}
RECIPES["warm start"] = DelayedScaling(warm_start=True, amax_history_len=2)


def captured(function, device):
    if device == "cpu":
        graph = RecordedGraph()
        with graph.capture():
            function()
        return graph
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        function()
    return graph


@contextlib.contextmanager
def side_stream(device):
    """torch wants the steps before a capture off the default stream."""
    if device == "cpu":
        yield
        return
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        yield
    torch.cuda.synchronize()


class Training:
    """A bf16 layer with fp32 master weights, two microbatches a step."""

    def __init__(self, recipe, device):
        torch.manual_seed(0)
        # A GPU's attention has a reproducible backward pass while there is one block of keys.
        hidden, length, batch = (32, 8, 2) if device == "cpu" else (256, 32, 4)
        options = {"normalization": "RMSNorm", "activation": "swiglu", "fuse_qkv_params": True}
        options |= {"fuse_wgrad_accumulation": True, "params_dtype": torch.bfloat16, "device": device}
        self.layer = distfp8.TransformerLayer(hidden, 2 * hidden, 2, 1, 1e-5, 0.1, 0.0, **options)
        self.recipe, self.angles = recipe, distfp8.RotaryPositionEmbedding(hidden // 2)(length).to(device)
        self.masters = [parameter.detach().float() for parameter in self.layer.parameters()]
        for parameter, master in zip(self.layer.parameters(), self.masters, strict=True):
            parameter.main_grad = master.grad = torch.zeros_like(master)
        self.optimizer = torch.optim.AdamW(self.masters, lr=0.01, fused=True, capturable=device == "cuda")
        self.inputs = torch.empty(2, length, batch, hidden, dtype=torch.bfloat16, device=device)
        self.losses = torch.zeros(2, device=device)

    def load(self, step):
        """Larger data each step, so that a scale that stood still would show."""
        torch.manual_seed(step)
        self.inputs.copy_(torch.randn(self.inputs.shape) * 2**step)

    def forward(self, x, is_first):
        with distfp8.autocast(recipe=self.recipe):
            return self.layer(x, is_first_microbatch=is_first, rotary_pos_emb=self.angles)

    def step(self):
        self.layer.zero_grad()
        for index, x in enumerate(self.inputs):
            loss = self.forward(x, index == 0).float().square().mean()
            loss.backward()
            self.losses[index] = loss.detach()
        for parameter in self.layer.parameters():
            if parameter.grad is not None:
                parameter.main_grad.copy_(parameter.grad)
        self.optimizer.step()
        for parameter, master in zip(self.layer.parameters(), self.masters, strict=True):
            parameter.data.copy_(master)

    def state(self):
        """With the delayed scales and their histories."""
        return [tensor.clone() for tensor in (self.losses, *self.masters, *self.layer.state_dict().values())]


def trained(recipe, device, steps, replays):
    """The model after each step. The first step is the warm-up."""
    training = Training(recipe, device)
    with side_stream(device):
        training.load(0)
        training.step()
    step = captured(training.step, device).replay if replays else training.step
    for index in range(1, steps):
        training.load(index)
        step()
        yield training


def _replays_are_eager_steps(recipe, device, steps):
    eager, replayed = (
        [each.state() for each in trained(recipe, device, steps, flag)] for flag in (False, True)
    )
    for ours, theirs in zip(replayed, eager, strict=True):
        assert all(map(torch.equal, ours, theirs)) and ours[0].isfinite().all()


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def place(request):
    return request.param


@pytest.mark.filterwarnings("ignore:MXFP8")
@pytest.mark.parametrize("name", RECIPES)
def test_replays_are_eager_steps(place, name):
    _replays_are_eager_steps(RECIPES[name], place, steps=4)


@pytest.mark.interpreter
def test_replayed_triton_launches_are_eager_steps(triton_backend):
    _replays_are_eager_steps(RECIPES["delayed"], "cpu", steps=2)
