"""Tools that identify, rebuild or copy our parameters and layers."""

import copy
import gzip
import io
import pickle
from pathlib import Path

import pytest
import torch
from torch import nn

import distfp8
import first_release
from distfp8 import ops
from distfp8.recipe import DelayedScaling
from tool_models import assert_same, mlp, state_of, train_step

pytestmark = pytest.mark.filterwarnings("ignore:fp8_all_gather has no effect")


def test_a_gathered_weight_keeps_its_address():
    model = mlp()
    before = [parameter.data_ptr() for parameter in model.parameters()]
    distfp8.convert(model, fp8_all_gather=True)
    assert [parameter.data_ptr() for parameter in model.parameters()] == before


def test_a_gathered_weight_that_is_not_sharded_can_be_traced():
    model, x = distfp8.convert(mlp(), DelayedScaling(), fp8_all_gather=True), torch.randn(4, 64)
    train_step(model, torch.optim.SGD(model.parameters(), lr=0.1))
    with torch.no_grad():
        assert torch.equal(torch.export.export(model, (x,)).module()(x), model(x))
        assert torch.equal(torch.compile(model, backend="aot_eager")(x), model(x))


def _upcast(model):
    for parameter in model.parameters():
        parameter.data = parameter.data.double().float() * 2


def _from_vector(model):
    nn.utils.vector_to_parameters(2 * nn.utils.parameters_to_vector(model.parameters()), model.parameters())


def _in_place(model):
    for parameter in model.parameters():
        parameter.data *= 2


@pytest.mark.parametrize("write", [_upcast, _from_vector, _in_place])
def test_new_data_reaches_a_gathered_weight(write):
    plain, x = mlp().to(torch.bfloat16 if write is _upcast else torch.float32), torch.randn(4, 64)
    models = [distfp8.convert(copy.deepcopy(plain), fp8_all_gather=gathers) for gathers in (True, False)]
    for model in models:
        write(model)
    assert_same(models[0].state_dict(), models[1].state_dict())
    assert torch.equal(models[0](x), models[1](x))


def _saved_and_loaded(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, _saved_and_loaded])
def test_a_gathered_weight_is_copied_whole(duplicate):
    model = distfp8.convert(mlp(), fp8_all_gather=True)
    model[0].weight.mine, model[2].weight.requires_grad = 1, False
    other = duplicate(model)
    assert_same(other.state_dict(), model.state_dict())
    assert type(other[0].weight) is type(model[0].weight) and isinstance(other[0].weight, nn.Parameter)
    assert other[0].weight.mine == 1 and other[0].weight.data_ptr() != model[0].weight.data_ptr()
    assert other[0].weight.requires_grad and not other[2].weight.requires_grad


def test_a_model_that_the_first_release_pickled():
    stored = pickle.loads(Path(__file__).with_name("model_of_1f9a86c.pickle").read_bytes())
    assert torch.equal(stored["model"](stored["x"]), stored["y"])


@pytest.fixture
def stored():
    objects = torch.load(io.BytesIO(gzip.decompress(first_release.SAMPLE.read_bytes())))
    return {
        k: torch.load(io.BytesIO(v), weights_only=False) if type(v) is bytes else v
        for k, v in objects.items()
    }


def test_every_kind_of_layer_that_the_first_release_saved(stored):
    fresh = first_release.model()
    fresh.load_state_dict(stored["state_dict"])
    assert_same(stored["model"].state_dict(), stored["state_dict"])
    for model in (stored["model"], fresh):
        torch.testing.assert_close(first_release.step(model, stored["x"]), stored["next step"])


def test_its_tensors_still_know_their_quantizers(stored):
    quantizers = [quantizer for state in stored["states"] for quantizer in state.make_quantizers()]
    for tensor, quantizer, (first, second) in zip(
        stored["tensors"], quantizers, stored["decoded"], strict=True
    ):
        assert torch.equal(tensor.dequantize(), first) and torch.equal(quantizer(stored["x"]), first)
        assert torch.equal(tensor.quantize_(stored["x"].flip(0) * 3).dequantize(), second)


LAYERS = {
    "converted": lambda: distfp8.convert(nn.Linear(64, 64), DelayedScaling()),
    "gathered": lambda: distfp8.convert(nn.Linear(64, 64), DelayedScaling(), fp8_all_gather=True),
    "mlp": lambda: distfp8.LayerNormMLP(64, 32),
    "op": lambda: ops.BasicLinear(64, 64),
    "ops": lambda: ops.Linear(64, 64),
    "transformer": lambda: distfp8.TransformerLayer(64, 32, 2, hidden_dropout=0, attention_dropout=0),
    "quantize": lambda: ops.Quantize(backward=True),
}


def _step(layer, size):
    with distfp8.autocast():
        y = layer(size * torch.ones(4, 64).tril()[:, None].requires_grad_())
    (y + 0).square().sum().backward()
    return y.detach() + 0


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy])
@pytest.mark.parametrize("name", LAYERS)
def test_a_copy_never_disturbs_the_original(name, duplicate):
    layer = LAYERS[name]()
    _step(layer, 1)
    twin, before = copy.deepcopy(layer), state_of(layer)
    other = duplicate(layer)
    assert_same(other.state_dict(), before)
    _step(other, 100)
    del other
    assert_same(layer.state_dict(), before)
    assert torch.equal(_step(layer.float(), 2), _step(twin, 2))


def test_every_key_of_a_state_dict_is_an_attribute():
    model = nn.Sequential(distfp8.convert(mlp(), DelayedScaling()), distfp8.Linear(64, 64), ops.Quantize())
    train_step(model)
    for key, value in model.state_dict().items():
        path, _, name = key.rpartition(".")
        assert torch.equal(getattr(model.get_submodule(path), name), value)
