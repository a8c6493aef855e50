"""`coverage`, and the layers that are too thin to gain. test_hugging_face_experts.py counts real models."""

import dataclasses

import pytest
import torch
from torch import nn

import distfp8
from distfp8.nn.module import Fp8Module
from distfp8.quantization.plan import Gemm
from distfp8.recipe import Float8CurrentScaling

pytestmark = pytest.mark.filterwarnings("error:convert")


def block():
    layers = {"up": nn.Linear(32, 128), "down": nn.Linear(128, 32), "gate": nn.Linear(32, 1)}
    return nn.ModuleDict(
        layers | {"mix": nn.Bilinear(4, 4, 4), "wide": nn.Linear(32, 8, dtype=torch.float64)}
    )


def converted(model):
    return [path for path, module in model.named_modules() if isinstance(module, Fp8Module)]


def test_the_table():
    model = nn.ModuleDict({"embed": nn.Embedding(64, 32), "blocks": nn.ModuleList([block(), block()])})
    model.head = nn.Linear(32, 64, bias=False)
    model.head.weight = model.embed.weight
    with pytest.warns(UserWarning, match="float64"):
        distfp8.convert(model, filter_fn=lambda _, path: path != "head", skip_thin=True)
    model.late = nn.Linear(32, 32)
    found = distfp8.coverage(model)
    assert float(found) == found.share == 16384 / (16384 + 2048 + 1024 + 512 + 128 + 64)
    assert str(found).splitlines() == [
        "81.27% of the GEMM work runs in FP8.",
        "",
        "Left out                        Layers     Work  Why",
        "head                                 1   10.16%  filter_fn returned False",
        "late                                 1    5.08%  convert has not seen them",
        "blocks.*.wide                        2    2.54%  their weight is torch.float64",
        "blocks.*.mix.weight (Bilinear)       2    0.63%  they belong to no linear layer",
        "blocks.*.gate                        2    0.32%  they are too thin to gain (skip_thin)",
    ]


class WithoutWgrad(Float8CurrentScaling):
    def plan(self, *args):
        return dataclasses.replace(super().plan(*args), wgrad=Gemm())


def test_recipes_and_layers_that_need_autocast():
    model = nn.Sequential(distfp8.convert(nn.Linear(8, 24), WithoutWgrad()), distfp8.LayerNormMLP(8, 12))
    found = distfp8.coverage(model)
    assert (found.share, found.needs_autocast) == (5 / 6, 0.5) and "recipe" in found.left_out[0].reason
    assert "50.00% that needs distfp8.autocast" in str(found)


@pytest.mark.parametrize(
    "experts",
    [lambda: distfp8.GroupedLinear(8, 4, 4), lambda: nn.ModuleList(distfp8.Linear(4, 4) for _ in range(8))],
)
def test_experts_count_by_their_active_share(experts):
    model = nn.ModuleDict({"router": nn.Linear(4, 8), "experts": experts()})
    with pytest.raises(ValueError, match="pass top_k"):
        distfp8.coverage(model)
    model.router.top_k = 2
    assert (distfp8.coverage(model).share, distfp8.coverage(model, top_k=6).share) == (0.5, 0.75)


def test_bad_arguments():
    with pytest.raises(TypeError, match=r"nn\.Module"):
        distfp8.coverage("gpt2")
    with pytest.raises(ValueError, match="positive"):
        distfp8.coverage(block(), top_k=0)
    with pytest.raises(ValueError, match="no weights"):
        distfp8.coverage(nn.ReLU())
    with pytest.raises(TypeError, match="skip_thin"):
        distfp8.convert(block(), skip_thin=16)


def test_thin_layers_are_named_unless_the_user_has_decided():
    def build():
        sizes = (4096, 4096), (4096, 128), (4096, 64), (1, 4096)
        return nn.Sequential(*(nn.Linear(*each, device="meta") for each in sizes))

    with pytest.warns(UserWarning, match="takes 2, 3, which are too thin"):
        assert converted(distfp8.convert(build())) == ["0", "1", "2", "3"]
    assert converted(distfp8.convert(build(), skip_thin=False)) == ["0", "1", "2", "3"]
    assert converted(distfp8.convert(build(), skip_thin=True)) == ["0", "1"]
    assert converted(distfp8.convert(build(), filter_fn=lambda _, path: path < "2")) == ["0", "1"]


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_peft_before_or_after(kind):
    peft, transformers = pytest.importorskip("peft"), pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.AutoConfig.for_model(kind, vocab_size=48, tie_word_embeddings=False, **sizes)

    def build(before=lambda model: model):
        torch.manual_seed(0)
        options = {"r": 32, "init_lora_weights": False, "fan_in_fan_out": kind == "gpt2"}
        lora = peft.LoraConfig(target_modules="all-linear", modules_to_save=["lm_head"], **options)
        return peft.get_peft_model(before(transformers.AutoModelForCausalLM.from_config(config)), lora).eval()

    first, second, ids = (
        build(distfp8.convert),
        distfp8.convert(build(), skip_thin=True),
        torch.arange(8)[None],
    )
    assert converted(first) == converted(second) and not any("lora" in path for path in converted(first))
    assert distfp8.coverage(first).share == distfp8.coverage(second).share < 1
    for model in (first, second):
        model(ids, labels=ids).loss.backward()
    gradients = [[p.grad for p in model.parameters() if p.requires_grad] for model in (first, second)]
    torch.testing.assert_close(*gradients, rtol=0, atol=0)
    with pytest.warns(UserWarning, match="lora_A.* too thin"):
        assert distfp8.coverage(distfp8.convert(build())).share == 1
