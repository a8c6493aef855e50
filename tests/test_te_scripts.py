"""A script for Transformer Engine runs once its import is changed."""

import importlib
import re
from pathlib import Path

import pytest
import torch

import distfp8 as te
from distfp8 import recipe
from distfp8.te_arguments import ARGUMENTS


def test_arguments_that_ask_for_nothing():
    x, hints = torch.randn(16, 2, 32), {"seq_length": 16, "micro_batch_size": 2}
    linear = te.Linear(
        32, 32, ub_overlap_rs=False, ub_name="qkv", save_original_input=False, symmetric_ar_type=None
    )
    layer = te.TransformerLayer(
        32, 64, 4, ub_tp_comm_overlap=False, ub_bulk_wgrad=True, softmax_type="vanilla", **hints
    )
    delayed = recipe.DelayedScaling(margin=0, interval=1, override_linear_precision=(False, False, False))
    assert delayed == recipe.DelayedScaling() == te.fp8.get_default_fp8_recipe() and not delayed.nvfp4()
    with te.fp8.fp8_autocast(fp8_recipe=delayed):
        x = linear(x, fp8_output=False, fp8_grad=False)
        x = te.LayerNormLinear(32, 32, ub_overlap_ag=False)(x, None, fp8_output=False)
        x = te.distributed.checkpoint(te.LayerNormMLP(32, 64, activation_params=None, **hints), x)
        x = te.MultiheadAttention(32, 4, **hints)(x, core_attention_bias_type="no_bias", fast_zero_fill=True)
        x = layer(x, attention_mask=None, encoder_output=None, inference_params=None)
    x.sum().backward()
    core = te.DotProductAttention(1, 8, softcap=0.0, name="core")
    assert core(*HEADS, softcap=None, bf16_backward=False, score_mod=None).shape == (2, 1, 8)
    assert not te.fp8.check_nvfp4_support()[0]
    assert linear.weight.grad.isfinite().all()
    assert te.fp8.check_fp8_support() == te.is_fp8_available(return_reason=True)
    assert importlib.import_module("distfp8.distributed").checkpoint is te.checkpoint


HEADS = [torch.ones(2, 1, 1, 8)] * 3


@pytest.mark.parametrize(
    ("run", "message"),
    [
        (lambda: te.Linear(8, 8, ub_overlap_rs=True), "ub_overlap_rs only as False.*set_tp_communication"),
        (lambda: te.Linear(8, 8)(torch.ones(8), fp8_output=True), "fp8_output"),
        (lambda: te.LayerNormLinear(8, 8)(torch.ones(8), fp8_grad=True), "fp8_grad"),
        (lambda: te.LayerNormMLP(8, 8, activation_params={"limit": 7}), "activation_params"),
        (lambda: te.TransformerLayer(8, 8, 1, ub_tp_comm_overlap=True), "ub_tp_comm_overlap"),
        (
            lambda: te.TransformerLayer(8, 8, 1)(torch.ones(2, 1, 8), inference_params=object()),
            "inference_params",
        ),
        (lambda: te.MultiheadAttention(8, 1, softmax_type="learnable"), "softmax_type"),
        (
            lambda: te.DotProductAttention(1, 8)(*HEADS, core_attention_bias=torch.ones(2)),
            "core_attention_bias",
        ),
        (lambda: te.DotProductAttention(1, 8, softcap=50.0), "softcap only as 0.0"),
        (lambda: recipe.DelayedScaling(interval=2), "interval only as 1"),
        (lambda: recipe.MXFP8BlockScaling(backward_override="dequantized"), "backward_override"),
    ],
)
def test_other_values_are_refused_by_name(run, message):
    with pytest.raises(ValueError, match=message):
        run()


def test_a_misspelled_argument_is_still_an_error():
    with pytest.raises(TypeError, match="Linear got an unexpected keyword argument 'bais'"):
        te.Linear(8, 8, bais=False)


def test_the_manual_has_the_table():
    page = (Path(__file__).parents[1] / "docs" / "migrating.md").read_text()
    section = page.split("### Arguments that ask for nothing")[1].split("\n### ")[0]
    listed = {
        name: values
        for names, values in re.findall(r"^\| (`.*?) \| (.*?) \|", section, re.MULTILINE)
        for name in re.findall(r"`(\w+)`", names)
    }
    written = {
        name: "Any" if harmless is None else ", ".join(f"`{value!r}`" for value in harmless).replace("'", '"')
        for name, (harmless, _) in ARGUMENTS.items()
    }
    assert listed == written
