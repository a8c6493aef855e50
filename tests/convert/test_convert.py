import copy
import io
import pickle
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn

import distfp8
import oracle
from distfp8.recipe import DelayedScaling, Float8RowwiseScaling
from layers import scales, tolerance, uneven
from recipes import MAIN


def mlp():
    return nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 8))


def train_step(model, x):
    model(x).square().sum().backward()
    distfp8.update_scales(model)


@pytest.mark.parametrize("name", MAIN)
def test_follows_the_oracle(device, name):
    layer, expected = nn.Linear(40, 24, device=device), MAIN[name][1]()
    assert distfp8.convert(layer, MAIN[name][0]) is layer
    for size in (1, 3, 2):
        x, dy = (size * uneven(2, 9, 40)).to(device).requires_grad_(), uneven(2, 9, 24).to(device)
        y = layer(x)
        results = (y, *torch.autograd.grad(y, (x, layer.weight), dy))
        distfp8.update_scales(layer)
        for ours, theirs in zip(results, expected.step(x, layer.weight, layer.bias, dy), strict=True):
            oracle.assert_close(ours, theirs, tolerance(device))


@pytest.mark.parametrize("fp8_all_gather", [False, True])
def test_keeps_what_the_user_holds(fp8_all_gather):
    model = nn.ModuleDict({"embed": nn.Embedding(8, 32), "body": mlp(), "head": nn.Linear(32, 8, bias=False)})
    model.head.weight = model.embed.weight
    first, calls = model.body[0], []
    first.weight.mine = True
    first.register_forward_hook(lambda *_: calls.append(1))
    parameters, state = list(model.parameters()), copy.deepcopy(model.state_dict())
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        distfp8.convert(model, filter_fn=lambda _, path: path != "body.2", fp8_all_gather=fp8_all_gather)
        model.body(torch.randn(3, 16)).sum().backward()
    assert [" tied " in str(warning.message) for warning in caught] == [True, False] * fp8_all_gather
    assert all(a is b for a, b in zip(parameters, model.parameters(), strict=True))
    assert model.head.weight is model.embed.weight and calls == [1] and first.weight.mine
    assert (first.name, model.head.name, type(model.body[2])) == ("body.0", "head", nn.Linear)
    assert isinstance(first, nn.Linear) and type(first.weight.grad) is torch.Tensor
    ours = model.state_dict()
    assert list(ours) == list(state)
    assert all(type(ours[key]) is torch.Tensor and torch.equal(ours[key], state[key]) for key in state)


class Dense(nn.Linear):
    def reset_parameters(self):
        nn.init.ones_(self.weight)


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


def test_subclasses():
    model = nn.ModuleList([Dense(4, 4, bias=False), Doubled(4, 4), nn.MultiheadAttention(4, 1)])
    with pytest.warns(UserWarning) as caught:
        distfp8.convert(model)
    assert "1, because they have a forward" in str(caught[0].message) and "2.out_proj" in str(
        caught[1].message
    )
    dense, x = pickle.loads(pickle.dumps(model[0])), torch.randn(3, 4)
    dense.reset_parameters()
    oracle.assert_close(dense(x), oracle.Current(oracle.E4M3)(x) @ torch.ones(4, 4).double())
    assert isinstance(dense, Dense) and type(model[1]) is Doubled


def test_bad_arguments_change_nothing():
    model = mlp()
    with pytest.raises(TypeError, match="recipe must be"):
        distfp8.convert(model, "rowwise")
    with pytest.warns(UserWarning, match="no linear layer"):
        distfp8.convert(model, filter_fn=lambda *_: False)
    assert type(model[0]) is nn.Linear


def test_autocast_may_override_the_recipe():
    layer, x = distfp8.convert(nn.Linear(16, 8), Float8RowwiseScaling()), uneven(5, 16)
    own = layer(x)
    with distfp8.autocast():
        assert torch.equal(layer(x), own)
    with distfp8.autocast(enabled=False):
        oracle.assert_close(layer(x), x @ layer.weight.T + layer.bias)
    with distfp8.autocast(recipe=MAIN["current"][0]):
        oracle.assert_close(layer(x), MAIN["current"][1]().step(x, layer.weight, layer.bias, own)[0])


def test_scales_wait_for_their_own_models_update():
    first, second = (distfp8.convert(mlp(), DelayedScaling()) for _ in range(2))
    for model in (first, second):
        model(torch.randn(4, 16)).sum().backward()
    distfp8.update_scales(first)
    for key in ("scaling_fwd", "scaling_bwd"):
        assert first[0].fp8_meta[key].scale[0] != 1 and second[0].fp8_meta[key].scale[0] == 1


def test_a_forgotten_update_is_reported():
    model = distfp8.convert(mlp(), DelayedScaling())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.0)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for _ in range(6):
            train_step(model, torch.randn(4, 16))
            optimizer.step()
    with pytest.warns(UserWarning, match="update_scales"):
        for _ in range(4):
            model(torch.randn(4, 16))
            optimizer.step()


def test_state_survives_saving_and_copying():
    model, x = distfp8.convert(mlp(), DelayedScaling()), torch.randn(4, 16)
    model.load_state_dict(mlp().state_dict(), strict=True)
    train_step(model, x)
    torch.save(model.state_dict(), file := io.BytesIO())
    loaded = distfp8.convert(mlp(), DelayedScaling())
    loaded.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    others = (loaded, copy.deepcopy(model), pickle.loads(pickle.dumps(model)))
    for each in (*others, model):
        train_step(each, 3 * x)
    for other in others:
        assert torch.equal(other(x), model(x)) and torch.equal(scales(other[2]), scales(model[2]))


def test_safetensors():
    safetensors = pytest.importorskip("safetensors.torch")
    model, loaded = (distfp8.convert(mlp(), DelayedScaling(), fp8_all_gather=True) for _ in range(2))
    with pytest.warns(UserWarning, match="no effect"):
        train_step(model, torch.randn(4, 16))
    loaded.load_state_dict(safetensors.load(safetensors.save(model.state_dict())))
    assert torch.equal(scales(loaded[0]), scales(model[0])) and torch.equal(loaded[0].weight, model[0].weight)


def test_on_the_meta_device():
    with torch.device("meta"):
        model = distfp8.convert(mlp(), DelayedScaling())
    model.to_empty(device="cpu")
    torch.manual_seed(1)
    for layer in model[::2]:
        layer.reset_parameters()
    torch.manual_seed(1)
    expected, x = distfp8.convert(mlp(), DelayedScaling()), torch.randn(4, 16)
    for each in (model, expected):
        train_step(each, x)
    assert torch.equal(model(x), expected(x))


def test_a_hugging_face_llama():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4}
    plain = transformers.LlamaForCausalLM(
        transformers.LlamaConfig(vocab_size=50, tie_word_embeddings=True, **sizes)
    )
    model, ids = distfp8.convert(copy.deepcopy(plain)), torch.randint(50, (2, 12))
    model.gradient_checkpointing_enable()
    for each in (plain, model):
        each(ids, labels=ids).loss.backward()
    assert model.model.layers[1].mlp.up_proj.name == "model.layers.1.mlp.up_proj"
    assert list(model.state_dict()) == list(plain.state_dict())
    for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
        assert not torch.equal(ours.grad, theirs.grad)
        oracle.assert_close(ours.grad, theirs.grad, 0.2)


@pytest.mark.parametrize(
    ("kind", "sizes", "message"),
    [
        (
            "gpt2",
            {"n_embd": 32, "n_layer": 2, "n_head": 2, "vocab_size": 5000},
            r"100% .*transformer\.h\.\*\.mlp\.c_fc\.weight \(Conv1D\)",
        ),
        ("qwen3_moe", {"num_experts": 8, "moe_intermediate_size": 32}, None),
        ("llama", {"intermediate_size": 32, "vocab_size": 5000}, None),
    ],
)
def test_a_large_share_that_is_left_out_is_named(kind, sizes, message):
    transformers = pytest.importorskip("transformers")
    small = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.AutoConfig.for_model(kind, **{"vocab_size": 50} | small | sizes)
    model = transformers.AutoModelForCausalLM.from_config(config)
    with pytest.warns(UserWarning, match=message) if message else warnings.catch_warnings(action="error"):
        distfp8.convert(model, filter_fn=lambda module, _: kind != "gpt2" or isinstance(module, nn.Linear))


def _under_ddp(name):
    alone = distfp8.convert(mlp(), MAIN[name][0])
    model = nn.parallel.DistributedDataParallel(copy.deepcopy(alone))
    for x in torch.randn(2, 2, 5, 16)[:, dist.get_rank()]:
        for each in (alone, model):
            each.zero_grad()
            train_step(each, x)
        for ours, local in zip(model.parameters(), alone.parameters(), strict=True):
            dist.all_reduce(local.grad)
            oracle.assert_close(ours.grad, local.grad / 2)


@pytest.mark.parametrize("name", ["delayed", "rowwise"])
def test_ddp(ranks, name):
    ranks(2).run(_under_ddp, name)
