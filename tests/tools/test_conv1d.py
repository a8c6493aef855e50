"""GPT-2's linear layer, against an `nn.Linear` with the transposed weight."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import distfp8
import oracle
from layers import uneven
from recipes import MAIN

transformers = pytest.importorskip("transformers")
Conv1D = pytest.importorskip("transformers.pytorch_utils").Conv1D
pytestmark = pytest.mark.filterwarnings("error:convert")


def pair(name, device="cpu"):
    ours, linear = Conv1D(24, 40), nn.Linear(40, 24)
    ours.load_state_dict({"weight": linear.weight.t(), "bias": linear.bias})
    return [distfp8.convert(each.to(device), MAIN[name][0]) for each in (ours, linear)]


def assert_same_step(ours, linear, device="cpu"):
    x, dy, results = uneven(2, 9, 40).to(device), uneven(2, 9, 24).to(device), []
    for layer in (ours, linear):
        layer.zero_grad()
        y = layer(own := x.clone().requires_grad_())
        y.backward(dy)
        distfp8.update_scales(layer)
        gradients = [
            p.grad.full_tensor() if hasattr(p, "device_mesh") else p.grad for p in layer.parameters()
        ]
        results.append([y, own.grad, gradients[0].t() if layer is ours else gradients[0], gradients[1]])
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize("name", ["delayed", "rowwise", "blockwise"])
def test_has_the_bits_of_a_linear_layer(device, name):
    ours, linear = pair(name, device)
    for _ in range(1 + (name == "delayed")):
        assert_same_step(ours, linear, device)


def test_copied_and_compiled():
    ours, linear = pair("delayed")
    assert_same_step(ours, linear)
    ours = pickle.loads(pickle.dumps(copy.deepcopy(ours)))
    ours.compile(backend="aot_eager", fullgraph=True)
    assert_same_step(ours, linear)
    assert repr(ours) == "ConvertedConv1D(nf=24, nx=40, recipe=DelayedScaling)"


def _under_fsdp():
    ours, linear = pair("delayed")
    with pytest.warns(UserWarning, match="Conv1D .* gathered in high precision"):
        distfp8.convert(ours, MAIN["delayed"][0], fp8_all_gather=True)
    fully_shard(ours, mesh=init_device_mesh("cpu", (2,)), reshard_after_forward=True)
    for _ in range(2):
        assert_same_step(ours, linear)


def test_fsdp(ranks):
    ranks(2).run(_under_fsdp)


def gpt2():
    dropouts = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0)
    config = transformers.GPT2Config(n_embd=32, n_layer=1, n_head=2, vocab_size=50, **dropouts)
    return transformers.GPT2LMHeadModel(config)


def test_gpt2():
    plain, ids = gpt2(), torch.randint(50, (2, 12))
    model = distfp8.convert(copy.deepcopy(plain))
    assert distfp8.coverage(model).share == 1 and list(model.state_dict()) == list(plain.state_dict())
    for each in (plain, model):
        each(ids, labels=ids).loss.backward()
    for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
        assert not torch.equal(ours.grad, theirs.grad)
        oracle.assert_close(ours.grad, theirs.grad, 0.2)


@pytest.mark.parametrize(
    ("filter_fn", "left_out"),
    [
        (lambda m, _: m.in_features != 128, ["mlp.c_proj"]),
        (lambda m, _: m.out_features != 128, ["mlp.c_fc"]),
        (lambda m, _: m.weight.shape[0] != 96 and m.weight.requires_grad, ["attn.c_attn"]),
        (lambda m, _: m.bias is None or len(m.bias) == m.out_features, []),
    ],
)
def test_filters_see_a_linear_layer(filter_fn, left_out):
    model = distfp8.convert(gpt2(), filter_fn=filter_fn)
    assert [row.name for row in distfp8.coverage(model).left_out] == [
        f"transformer.h.*.{n}" for n in left_out
    ]
    layer = model.transformer.h[0].mlp.c_fc
    assert layer.weight is layer._parameters["weight"] and not hasattr(layer, "in_features")


def test_what_cannot_be_converted_is_named():
    model = gpt2()
    model.transformer.h[0].mlp.c_fc.__class__ = type("Mine", (Conv1D,), {"forward": lambda self, x: x})
    with pytest.warns(UserWarning) as caught:
        distfp8.convert(model, filter_fn=lambda _, path: {"lm_head": True}[path])
    first, second = (str(warning.message) for warning in caught)
    assert "filter_fn raised KeyError" in first and "c_fc, because they have a forward" in second
