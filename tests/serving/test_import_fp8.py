"""`import_fp8` and `matching_recipe`."""

import json

import numpy as np
import pytest
import torch

import distfp8
from distfp8.recipe import Float8BlockScaling, Float8CurrentScaling, Float8RowwiseScaling
from served_files import E4M3, config_of, read_folder
from served_models import FORMATS, IDS, RECIPES, build, converted

transformers = pytest.importorskip("transformers")
safetensors = pytest.importorskip("safetensors.torch")
pytestmark = pytest.mark.filterwarnings("ignore:transformers silently misreads")


def export_again(tmp_path, format, dtype=torch.float32):
    model = distfp8.import_fp8(tmp_path / "first", dtype)
    converted(model, distfp8.matching_recipe(tmp_path / "first"))
    report = distfp8.export_fp8(model, tmp_path / "second", format)
    first, second = (read_folder(tmp_path / name)[0] for name in ("first", "second"))
    assert first.keys() == second.keys() == report.as_trained
    return model, [(weight, second[key]) for key, weight in first.items()]


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(
    ("kind", "size", "dtype"), [("llama", 192, torch.bfloat16), ("mixtral", 128, torch.float32)]
)
def test_the_weights_cast_back_to_the_same_bytes_and_train_on(tmp_path, format, kind, size, dtype):
    model = converted(build(kind, intermediate_size=size, tie_word_embeddings=True))
    model.generation_config.max_new_tokens = 3
    distfp8.export_fp8(model, tmp_path / "first", format, max_shard_bytes=40_000)
    assert distfp8.matching_recipe(tmp_path / "first") == RECIPES[format][1]
    model, pairs = export_again(tmp_path, format, dtype)
    for first, second in pairs:
        assert np.array_equal(first.codes, second.codes)
        # A scale comes back from the largest decoded weight, which has been rounded to `dtype`.
        np.testing.assert_allclose(first.scales, second.scales, rtol=2**-8 if dtype.itemsize == 2 else 2**-22)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert (model.dtype, model.generation_config.max_new_tokens) == (dtype, 3)
    optimizer, losses = torch.optim.SGD(model.train().parameters(), 0.1), []
    for _ in range(2):
        losses.append(model(IDS, labels=IDS).loss)
        losses[-1].backward()
        optimizer.step()
    assert losses[1] < losses[0]


@pytest.mark.parametrize("format", FORMATS)
def test_power_of_two_scales_come_back_with_the_same_values(tmp_path, format):
    distfp8.export_fp8(
        converted(build(intermediate_size=192), RECIPES[format][0]), tmp_path / "first", format
    )
    assert distfp8.matching_recipe(tmp_path / "first") == RECIPES[format][0]
    for first, second in export_again(tmp_path, format)[1]:
        assert np.array_equal(first.values, second.values)
        # An amax that was rounded down to 224 now fits under twice the scale.
        same = first.spread == second.spread
        assert np.array_equal(first.codes[same], second.codes[same])
        assert same.all() or np.abs(E4M3[first.codes[~same]]).max() == 224


def test_short_blocks_decode_exactly(tmp_path):
    distfp8.export_fp8(converted(build(intermediate_size=192)), tmp_path)
    state, (weights, others) = distfp8.import_fp8(tmp_path).state_dict(), read_folder(tmp_path)
    expected = others | {key: weight.values for key, weight in weights.items()}
    assert state.keys() == expected.keys()
    assert all(np.array_equal(tensor, expected[key]) for key, tensor in state.items())


@pytest.mark.parametrize(
    ("preset", "recipe"),
    [
        ("FP8", Float8CurrentScaling()),
        ("FP8_DYNAMIC", Float8RowwiseScaling(use_power_2_scales=False)),
        ("FP8_BLOCK", Float8BlockScaling(use_f32_scales=True)),
    ],
)
def test_a_checkpoint_that_compressed_tensors_wrote(tmp_path, preset, recipe):
    library = pytest.importorskip("compressed_tensors")
    model = build(hidden_size=128)
    config = library.QuantizationConfig(config_groups={preset: ["Linear"]}, ignore=["lm_head"])
    library.quantization.apply_quantization_config(model, config)
    for layer in model.modules():
        if hasattr(layer, "weight_scale"):
            rows, columns = (*layer.weight_scale.shape, 1)[:2]
            blocks = layer.weight.view(rows, len(layer.weight) // rows, columns, -1)
            layer.weight_scale.data.copy_((blocks.abs().amax((1, 3)) / 448).view_as(layer.weight_scale))
    compressor = library.ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(tmp_path)
    compressor.update_config(tmp_path)

    assert distfp8.matching_recipe(tmp_path) == recipe
    key = "model.layers.0.mlp.up_proj.weight"
    cast = recipe.plan().fprop.right.quantizer.cast(
        distfp8.import_fp8(tmp_path).state_dict()[key], True, False
    )[0]
    stored = safetensors.load_file(tmp_path / "model.safetensors")[key]
    assert torch.equal(cast.data.view(torch.uint8), stored.view(torch.uint8))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda config, _: config.pop("quantization_config"), "in neither FP8 format"),
        (lambda config, _: config["quantization_config"].update(weight_block_size=[1, 32]), "plain FP8"),
        (lambda _, state: state.pop("model.layers.0.mlp.up_proj.weight_scale_inv"), "lacks the scales of"),
        (lambda _, state: state.pop("model.norm.weight"), "lacks model.norm.weight"),
        (
            lambda _, state: state.update({"model.layers.0.mlp.up_proj.weight_scale_inv": torch.ones(3)}),
            "but has",
        ),
    ],
)
def test_a_bad_checkpoint_is_a_clear_error(tmp_path, damage, message):
    distfp8.export_fp8(converted(build()), tmp_path / "good")
    config, state = (
        config_of(tmp_path / "good"),
        safetensors.load_file(tmp_path / "good" / "model.safetensors"),
    )
    damage(config, state)
    (tmp_path / "config.json").write_text(json.dumps(config))
    safetensors.save_file(state, tmp_path / "model.safetensors")
    with pytest.raises(distfp8.CheckpointError, match=f"cannot import checkpoint .*{message}"):
        distfp8.import_fp8(tmp_path)


def test_an_option_that_would_do_nothing_is_refused(tmp_path):
    with pytest.raises(TypeError, match="takes no revision"):
        distfp8.import_fp8(tmp_path, revision="main")
