"""`export_fp8` on models of transformers, read by our own decoder and by transformers."""

import copy

import numpy as np
import pytest
import torch

import distfp8
from distfp8.recipe import DelayedScaling, Float8RowwiseScaling
from served_files import assert_is_cast_of, config_of, read_file, read_folder
from served_models import FORMATS, IDS, RECIPES, build, converted, is_among, loaded, weights_multiplied

transformers = pytest.importorskip("transformers")
pytest.importorskip("compressed_tensors")
pytestmark = pytest.mark.filterwarnings("ignore:You passed `quantization_config`")
BLOCKS = {"fine-grained": (128, 128), "compressed-tensors": (1, 10**6)}


def saved(model, folder):
    """What `save_pretrained` stores, under its keys."""
    model.save_pretrained(folder)
    return read_file(folder / "model.safetensors")


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("kind", ["llama", "mixtral", "qwen2_moe"])
def test_both_decoders_get_the_same_cast_of_each_weight(tmp_path, kind, format):
    model = build(kind, tie_word_embeddings=kind == "llama")
    originals = saved(model, tmp_path / "plain")
    converted(model, DelayedScaling())(IDS)
    report = distfp8.export_fp8(model, tmp_path / "fp8", format, max_shard_bytes=40_000)

    weights, others = read_folder(tmp_path / "fp8")
    assert weights.keys() | others.keys() == originals.keys()
    assert (
        set(weights)
        == set(report.errors)
        == {key for key in originals if key.endswith(("proj.weight", "w1.weight", "w2.weight", "w3.weight"))}
    )
    assert all(np.array_equal(tensor, originals[key]) for key, tensor in others.items())
    for key, weight in weights.items():
        assert_is_cast_of(weight, originals[key], *BLOCKS[format])
        error = np.linalg.norm(weight.values - originals[key]) / np.linalg.norm(originals[key])
        assert report.errors[key] == pytest.approx(error, rel=1e-4)
        assert key in str(report)
    assert not report.as_trained
    assert "Rounded anew, because the recipe casts them in another way" in str(report)

    theirs = saved(loaded(tmp_path / "fp8"), tmp_path / "decoded")
    assert theirs.keys() == originals.keys()
    for key, tensor in theirs.items():
        assert np.array_equal(tensor, weights[key].values if key in weights else others[key]), key


@pytest.mark.parametrize(("size", "words"), [(192, "silently misreads"), (576, "refuses")])
def test_a_size_that_transformers_misreads(tmp_path, size, words):
    model = converted(build(intermediate_size=size))
    with pytest.warns(UserWarning, match=f'transformers {words} weights of {size}x64.*"compressed-tensors"'):
        report = distfp8.export_fp8(model, tmp_path / "blocks")
    assert words in str(report)
    key = "model.layers.0.mlp.down_proj.weight"
    weight = read_folder(tmp_path / "blocks")[0][key]
    assert_is_cast_of(weight, model.state_dict()[key].numpy(), 128, 128)
    # If this fails, transformers has been mended, and the warning can go.
    if size == 192:
        assert not np.array_equal(loaded(tmp_path / "blocks").state_dict()[key], weight.values)
    else:
        with pytest.raises(RuntimeError):
            loaded(tmp_path / "blocks")
    assert "transformers" not in str(distfp8.export_fp8(model, tmp_path / "rows", "compressed-tensors").notes)
    values = read_folder(tmp_path / "rows")[0][key].values
    assert np.array_equal(loaded(tmp_path / "rows").state_dict()[key], values)


@pytest.mark.filterwarnings("ignore:transformers silently")
@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(("size", "rule"), [(256, 0), (256, 1), (192, 0)])
def test_the_report_says_which_weights_have_the_bytes_of_training(tmp_path, format, size, rule):
    model = converted(build("mixtral", intermediate_size=size), RECIPES[format][rule])
    with weights_multiplied() as seen, torch.autocast("cpu"):
        model(IDS)
    report = distfp8.export_fp8(model, tmp_path, format)
    weights = read_folder(tmp_path)[0]
    assert all(is_among(weights[key], seen) for key in report.as_trained)
    # Training takes gate and up as one matrix, in which a block holds rows of both.
    split = {key for key in weights if key.endswith(("w1.weight", "w3.weight"))}
    assert weights.keys() - report.as_trained == (split if (format, size) == ("fine-grained", 192) else set())


def test_the_report_names_the_format_of_the_recipe(tmp_path):
    report = distfp8.export_fp8(converted(build(), Float8RowwiseScaling()), tmp_path)
    assert '"compressed-tensors" has its blocks' in str(report)


def test_transformers_generates_from_a_compressed_bf16_model(tmp_path):
    model = converted(build(tie_word_embeddings=True).bfloat16(), Float8RowwiseScaling())
    model.generation_config.max_new_tokens = 3
    tokenizers = pytest.importorskip("tokenizers")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0, "b": 1}, "a"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words)
    distfp8.export_fp8(torch.compile(model), tmp_path, "compressed-tensors", tokenizer=tokenizer)
    assert transformers.AutoTokenizer.from_pretrained(tmp_path)("b").input_ids == [1]
    served = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert served.dtype == torch.bfloat16
    assert served.lm_head.weight is served.model.embed_tokens.weight
    layer, weight = (
        served.model.layers[0].mlp.up_proj,
        read_folder(tmp_path)[0]["model.layers.0.mlp.up_proj.weight"],
    )
    assert np.array_equal(layer.weight.detach().view(torch.uint8), weight.codes)
    assert np.array_equal(layer.weight_scale.detach().float(), weight.scales)
    assert served.generate(IDS).shape == (2, 11)


@pytest.mark.parametrize(
    ("kind", "kept", "reason"),
    [
        ("llama", "lm_head", "heads and routers"),
        ("qwen2_moe", "model.layers.0.mlp.shared_expert_gate", "heads and routers"),
        ("gpt_oss", "model.layers.0.mlp.experts", "do not hold them as the weights of linear layers"),
    ],
)
def test_what_loaders_need_in_high_precision_stays_so(tmp_path, kind, kept, reason):
    model = distfp8.convert(build(kind))
    report = distfp8.export_fp8(model, tmp_path)
    assert any(reason in note and kept in note for note in report.notes)
    assert kept in config_of(tmp_path)["quantization_config"]["modules_to_not_convert"]
    for ours, theirs in zip(
        *(each.get_submodule(kept).parameters() for each in (model, loaded(tmp_path))), strict=True
    ):
        assert torch.equal(ours, theirs)


@pytest.mark.filterwarnings("ignore:convert leaves out")
def test_a_conv1d_stays_in_high_precision(tmp_path):
    config = transformers.GPT2Config(n_embd=16, n_layer=1, n_head=2, vocab_size=50, n_positions=8)
    model = distfp8.convert(transformers.GPT2LMHeadModel(config)).eval()
    with pytest.warns(UserWarning, match="No weight is stored in FP8"):
        report = distfp8.export_fp8(model, tmp_path)
    assert ("Conv1D" in str(report)) == hasattr(model.transformer.h[0].mlp.c_fc, "_linear_states")
    assert "lm_head.weight" in str(report)
    torch.testing.assert_close(
        type(model).from_pretrained(tmp_path).state_dict(), model.state_dict(), rtol=0, atol=0
    )


def test_weights_that_were_untied_are_both_stored(tmp_path):
    model = converted(build(tie_word_embeddings=True))
    model.lm_head.weight = torch.nn.Parameter(torch.randn(50, 64))
    distfp8.export_fp8(model, tmp_path)
    assert config_of(tmp_path)["tie_word_embeddings"] is False
    assert model.config.tie_word_embeddings
    assert torch.equal(loaded(tmp_path).lm_head.weight, model.lm_head.weight)


def test_weights_that_the_files_join_are_cast_as_one(tmp_path):
    from transformers.core_model_loading import Chunk, WeightConverter

    model = converted(build(), RECIPES["fine-grained"][0])
    parts = ["gate_proj.weight", "up_proj.weight"]
    model._weight_conversions = [WeightConverter("gate_up_proj.weight", parts, operations=[Chunk(0)])]
    report = distfp8.export_fp8(model, tmp_path)
    mlp, key = model.model.layers[0].mlp, "model.layers.0.mlp.gate_up_proj.weight"
    joined = torch.cat([mlp.gate_proj.weight, mlp.up_proj.weight]).detach().numpy()
    assert_is_cast_of(read_folder(tmp_path)[0][key], joined, 128, 128, power_of_two=True)
    assert key in report.as_trained


def with_adapter(recipe, size=1e-2, **options):
    peft = pytest.importorskip("peft")
    model = converted(build(), recipe)
    for parameter in model.parameters():
        parameter.data = parameter.data.bfloat16().float()
    model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules="all-linear", **options))
    for name, parameter in model.named_parameters():
        if parameter.requires_grad and "lora_A" not in name:
            parameter.data += size * torch.randn_like(parameter)
    return model


@pytest.mark.parametrize("format", FORMATS)
def test_an_export_with_an_adapter_is_the_model_that_was_trained(tmp_path, format):
    recipe = RECIPES[format][0]
    model = with_adapter(recipe, modules_to_save=["norm"])
    with weights_multiplied() as seen:
        trained = model(IDS).logits
    with pytest.warns(UserWarning, match="The adapter is stored beside"):
        report = distfp8.export_fp8(model, tmp_path, format)
    weights = read_folder(tmp_path)[0]
    assert len(weights) == 7 and report.as_trained == set(weights)
    assert all(is_among(weight, seen) for weight in weights.values())
    for served in (loaded(tmp_path), distfp8.import_fp8(tmp_path)):
        distfp8.convert(served, recipe, lambda _, path: path.endswith("base_layer"))
        assert torch.equal(served(IDS).logits, trained)


def test_merging_a_tiny_adapter_flips_the_ties_of_power_of_two_scales(tmp_path):
    def change(recipe, folder):
        model = with_adapter(recipe, size=1e-7)
        ends = copy.deepcopy(model).unload(), model.merge_and_unload()
        for index, each in enumerate(ends):
            distfp8.export_fp8(each, folder / str(index), "compressed-tensors")
        key = "model.layers.0.mlp.up_proj.weight"
        before, after = (read_folder(folder / index)[0][key].codes for index in "01")
        return (before != after).mean()

    powers, fp32 = RECIPES["compressed-tensors"]
    # One bf16 value in 16 is a tie, and half of those move against their rounding.
    assert change(powers, tmp_path / "powers") == pytest.approx(1 / 32, rel=0.2)
    assert change(fp32, tmp_path / "fp32") < 1 / 200


def test_an_adapter_that_is_merged_but_not_unloaded_is_refused(tmp_path):
    model = with_adapter(None)
    model.merge_adapter()
    with pytest.raises(distfp8.CheckpointError, match="merged"):
        distfp8.export_fp8(model, tmp_path)
