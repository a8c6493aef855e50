"""Tiny models to export, and a probe of what their GEMMs multiply by."""

import contextlib
from unittest import mock

import torch

import distfp8
from distfp8.linear import core
from distfp8.recipe import Float8BlockScaling, Float8RowwiseScaling
from distfp8_kernels import QuantizedMatrix

# With power-of-two scales, and with fp32 scales.
RECIPES = {
    "fine-grained": (Float8BlockScaling(), Float8BlockScaling(use_f32_scales=True)),
    "compressed-tensors": (Float8RowwiseScaling(), Float8RowwiseScaling(use_power_2_scales=False)),
}
FORMATS = list(RECIPES)
SMALL = {"hidden_size": 64, "intermediate_size": 256, "num_attention_heads": 2, "num_key_value_heads": 2}
SMALL |= {
    "num_hidden_layers": 1,
    "vocab_size": 50,
    "bos_token_id": 0,
    "eos_token_id": 1,
    "pad_token_id": None,
}
EXPERTS = {
    "mixtral": {"num_local_experts": 2, "num_experts_per_tok": 2},
    "qwen2_moe": {"num_experts": 2, "num_experts_per_tok": 2}
    | {"moe_intermediate_size": 128, "shared_expert_intermediate_size": 64},
    "gpt_oss": {"num_local_experts": 2, "num_experts_per_tok": 2, "head_dim": 32},
}
IDS = torch.arange(16).view(2, 8) * 7 % 50


def build(kind="llama", **changes):
    import transformers

    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SMALL | EXPERTS.get(kind, {}) | changes)
    return transformers.AutoModelForCausalLM.from_config(config)


def converted(model, recipe=None, **options):
    return distfp8.convert(model, recipe, lambda _, path: not path.endswith(("lm_head", "_gate")), **options)


def loaded(folder, **options):
    """By transformers alone, decoded."""
    import transformers

    from served_files import config_of

    is_blocks = config_of(folder)["quantization_config"]["quant_method"] == "fp8"
    kind = transformers.FineGrainedFP8Config if is_blocks else transformers.CompressedTensorsConfig
    model, found = transformers.AutoModelForCausalLM.from_pretrained(
        folder, quantization_config=kind(dequantize=True), output_loading_info=True, **options
    )
    assert not any(found.values()), found
    return model


@contextlib.contextmanager
def weights_multiplied():
    """The FP8 weight of each forward GEMM, and of each expert in it."""
    seen, multiply = [], core.multiply

    def record(gemm, x, weight, *args):
        if isinstance(weight, QuantizedMatrix):
            seen.extend(each.clone() for each in ([weight] if weight.groups is None else weight.split()))
        return multiply(gemm, x, weight, *args)

    with mock.patch.object(core, "multiply", record), torch.no_grad():
        yield seen


def is_among(weight, seen):
    """Whether a stored weight has the bytes and the scales of a matrix in `seen`, or of one half of it."""
    codes, spread = torch.tensor(weight.codes), torch.tensor(weight.spread)
    for matrix in seen:
        pair = matrix.data.view(torch.uint8), matrix.element_scale_inv().expand(matrix.shape)
        for data, scales in (pair, *zip(*(each.chunk(2) for each in pair), strict=True)):
            if torch.equal(data, codes) and torch.equal(scales, spread):
                return True
    return False
