"""Frozen weights: at one byte each with `frozen_weights`, and with no copy for backward without it."""

import copy
from pathlib import Path

import pytest
import torch
from torch import nn

import block_oracle
import distfp8
import oracle
import recipes
from distfp8.loops.steps import TrainingSteps
from distfp8.recipe import DelayedScaling, Float8BlockScaling, Float8RowwiseScaling
from fp8_weight_helpers import CURRENT, all_bytes, assert_same, device_bytes, fp8_weights, run
from layers import step, uneven
from probes import kernel_calls, saved_tensors

peft, transformers = pytest.importorskip("peft"), pytest.importorskip("transformers")
pytestmark = pytest.mark.filterwarnings("error::UserWarning:distfp8", "ignore:.*MXFP8 is emulated")
TOKENS = torch.arange(24).view(2, 12) * 7 % 64


def _frozen(weight, recipe, **options):
    layer = nn.Linear(*reversed(weight.shape), bias=False, dtype=weight.dtype).requires_grad_(False)
    layer.weight.copy_(weight)
    return distfp8.convert(layer, recipe, **options)


@pytest.mark.parametrize("name", [*recipes.MAIN, *recipes.VARIANTS])
def test_at_most_1_05_bytes_under_every_recipe(name):
    layer = _frozen(torch.randn(256, 384).bfloat16(), recipes.EVERY[name][0], frozen_weights="fp8")
    assert 1 <= device_bytes(layer.weight) / layer.weight.numel() <= 1.05
    assert layer.weight.stored.host_values is None


@pytest.mark.parametrize("name", ["current", *recipes.BLOCKED])
def test_backward_casts_the_decoded_weight(name):
    (recipe, expected), weight = recipes.MAIN[name], uneven(136, 160) / 8
    layer, x, dy = _frozen(weight, recipe, frozen_weights="fp8"), uneven(20, 160), uneven(20, 136)
    with saved_tensors() as saved:
        y, dx, _ = step(layer, x, dy, recipe)
    assert not saved
    oracle.assert_close(y, expected().step(x, weight, None, dy)[0])
    if name in recipes.BLOCKED:
        weight = block_oracle.round_trip(weight, expected().blocks[0][1], oracle.E4M3, **expected().rule)
    oracle.assert_close(dx, expected().step(x, weight, None, dy)[1])


@pytest.mark.parametrize("name", recipes.MAIN)
def test_an_ordinary_frozen_weight_keeps_no_copy(name):
    (recipe, expected), weight = recipes.MAIN[name], uneven(136, 160) / 8
    layer, expected = _frozen(weight, recipe), expected()
    for size in (1, 3):
        x, dy = uneven(20, 160) * size, uneven(20, 136)
        with saved_tensors() as saved:
            found = step(layer, x, dy, recipe)
        # As nn.Linear does, it saves the weight's own memory.
        assert [tensor.data_ptr() for tensor in saved] == [layer.weight.data_ptr()]
        for actual, wanted in zip(found[:2], expected.step(x, weight, None, dy), strict=False):
            oracle.assert_close(actual, wanted)


def test_changing_an_ordinary_frozen_weight_between_the_passes_is_an_error():
    layer = _frozen(uneven(16, 16), CURRENT)
    y = layer(torch.randn(8, 16, requires_grad=True))
    layer.weight.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_only_is_first_microbatch_caches_a_frozen_weight():
    layer, x = _frozen(uneven(16, 16), CURRENT), torch.randn(8, 16, requires_grad=True)
    TrainingSteps(layer, 1).cache_weights(True)
    casts = []
    for is_first in (None, None, True, False):
        with kernel_calls() as calls:
            layer(x, is_first)
        casts.append(calls["cast"])
    assert casts == [2, 2, 2, 1]


def _model(kind, **sizes):
    torch.manual_seed(0)
    sizes = {"vocab_size": 64, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2} | sizes
    config = transformers.AutoConfig.for_model(kind, bos_token_id=0, eos_token_id=0, **sizes)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def _llama(**options):
    return _model("llama", intermediate_size=64, **options)


def _lora(model):
    torch.manual_seed(1)
    return peft.get_peft_model(
        model, peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
    )


def _two_steps(model):
    optimizer, found = torch.optim.AdamW(model.parameters(), lr=1e-2), []
    for _ in range(2):
        loss = model(input_ids=TOKENS, labels=TOKENS).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        found.append(loss.detach())
    return found + [parameter.detach() for parameter in model.parameters() if parameter.requires_grad]


def test_lora_trains_as_on_high_precision_weights_and_saves(tmp_path):
    ordinary = distfp8.convert(_lora(_llama()), skip_thin=True)
    model = _lora(_llama())
    before = list(model.parameters())
    distfp8.convert(model, skip_thin=True, frozen_weights="fp8")
    assert len(fp8_weights(model)) == 8 and all(
        a is b for a, b in zip(before, model.parameters(), strict=True)
    )
    converted_first = _lora(distfp8.convert(_llama().requires_grad_(False), frozen_weights="fp8"))
    expected = _two_steps(ordinary)
    assert_same(_two_steps(model), expected)
    assert_same(_two_steps(converted_first), expected)

    weights = all_bytes(model)
    for safe_merge in (False, True):
        with pytest.raises(RuntimeError, match="Merge an adapter into the high-precision model"):
            model.merge_adapter(safe_merge=safe_merge)
    assert_same(all_bytes(model), weights)
    model.save_pretrained(tmp_path)
    loaded = distfp8.convert(peft.PeftModel.from_pretrained(_llama(), tmp_path), skip_thin=True)
    assert_same([loaded(input_ids=TOKENS).logits], [model(input_ids=TOKENS).logits])


def test_lora_keeps_what_bf16_keeps(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    from frozen_weights import kept_for_backward

    plain = _lora(_llama().bfloat16())
    ordinary, in_fp8 = (
        kept_for_backward(distfp8.convert(copy.deepcopy(plain), skip_thin=True, frozen_weights=kind), TOKENS)
        for kind in (None, "fp8")
    )
    assert in_fp8 == kept_for_backward(plain, TOKENS) > 0
    # Two scales for each of the five layers whose input needs a gradient.
    assert ordinary == in_fp8 + 5 * 2 * 4


MOE = {"intermediate_size": 48, "num_local_experts": 4, "num_experts_per_tok": 2, "num_key_value_heads": 2}


@pytest.mark.parametrize(
    ("kind", "sizes", "count"),
    [
        ("mixtral", MOE, 7),
        ("gpt_oss", MOE | {"head_dim": 16}, 7),
        ("gpt2", {"tie_word_embeddings": False}, 5),
    ],
)
def test_experts_and_transposed_weights(kind, sizes, count, tmp_path):
    original, recipe, results = _model(kind, **sizes).requires_grad_(False), Float8BlockScaling(), []
    for frozen_weights in (None, "fp8"):
        model = distfp8.convert(copy.deepcopy(original), recipe, frozen_weights=frozen_weights)
        x = uneven(2, 12, 32).requires_grad_() if not results else results[0][2].detach().requires_grad_()
        logits = model(inputs_embeds=x).logits
        logits.square().sum().backward()
        results.append([logits, x.grad, x])
    assert len(fp8_weights(model)) == count
    assert_same(*results)

    model.save_pretrained(tmp_path / "pretrained")
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "pretrained")
    assert_same([distfp8.convert(loaded, recipe)(inputs_embeds=x).logits], [logits])
    distfp8.save_checkpoint(tmp_path / "checkpoint", model)
    for weight in fp8_weights(model):
        weight.zero_()
    distfp8.load_checkpoint(tmp_path / "checkpoint", model)
    assert_same([model(inputs_embeds=x).logits], [logits])


@pytest.mark.parametrize(
    ("format", "recipe"),
    [("fine-grained", Float8BlockScaling()), ("compressed-tensors", Float8RowwiseScaling())],
)
def test_an_export_has_the_values_that_the_model_runs_on(format, recipe, tmp_path):
    from safetensors.torch import load_file

    original = _llama().requires_grad_(False)
    model = distfp8.convert(copy.deepcopy(original), recipe, frozen_weights="fp8")
    report = distfp8.export_fp8(model, tmp_path / "out", format=format)
    key, stored = (
        "model.layers.0.mlp.up_proj.weight",
        load_file(next((tmp_path / "out").glob("*.safetensors"))),
    )
    block, suffix = ((128, 128), "_scale_inv") if format == "fine-grained" else ((1, None), "_scale")
    values = block_oracle.decode(stored[key].view(torch.uint8), stored[key + suffix], block, oracle.E4M3)
    expected = block_oracle.round_trip(original.get_parameter(key), block, oracle.E4M3, power_of_two=True)
    assert torch.equal(values, expected) and key in report.as_trained


def test_what_is_left_out_is_named():
    with pytest.warns(UserWarning, match="frozen_weights leaves out lm_head, because they are tied"):
        model = distfp8.convert(_llama(tie_word_embeddings=True).requires_grad_(False), frozen_weights="fp8")
    assert len(fp8_weights(model)) == 7 and model.lm_head.weight is model.model.embed_tokens.weight
    with pytest.warns(UserWarning, match="found no frozen weight"):
        assert not fp8_weights(distfp8.convert(nn.Linear(8, 8), frozen_weights="fp8"))
    with pytest.raises(ValueError, match="frozen_weights must be 'fp8' or None, not True"):
        distfp8.convert(nn.Linear(8, 8), frozen_weights=True)

    layer = nn.Linear(8, 8).requires_grad_(False)
    view = layer.weight[0]
    with pytest.warns(UserWarning, match="something else refers to them"):
        distfp8.convert(layer, frozen_weights="fp8")
    assert not fp8_weights(layer) and torch.equal(view, layer.weight[0])


def test_a_weight_that_is_unfrozen_gets_its_gradient_but_no_other_optimizer():
    weight, x = uneven(16, 32), uneven(8, 32)
    layer, ordinary = (
        _frozen(weight, CURRENT, frozen_weights=kind).requires_grad_() for kind in ("fp8", None)
    )
    assert_same(run(layer, x, CURRENT), run(ordinary, x, CURRENT))
    with pytest.raises(RuntimeError, match="SGD cannot train"):
        torch.optim.SGD(layer.parameters()).step()
    layer.load_state_dict(ordinary.state_dict())
    assert torch.equal(layer.weight.take_master(), weight)


def test_it_frees_what_quantized_model_init_kept_for_training():
    recipe = Float8RowwiseScaling()
    with distfp8.quantized_model_init(recipe=recipe):
        layer = distfp8.Linear(256, 256).requires_grad_(False)
    distfp8.convert(layer, recipe, frozen_weights="fp8")
    assert device_bytes(layer.weight) <= 1.05 * 256**2 and layer.weight.get_high_precision_init_val() is None


def test_a_teacher_under_delayed_scaling():
    weight, x = uneven(16, 32), uneven(8, 32)
    teacher = _frozen(weight, DelayedScaling(warm_start=True), frozen_weights="fp8")
    with torch.no_grad():
        oracle.assert_close(
            teacher(x), oracle.Current(oracle.E4M3)(x) @ oracle.Current(oracle.E4M3)(weight).T
        )
