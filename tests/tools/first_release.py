"""Wrote objects_of_1f9a86c.pt.gz, with that commit's distfp8 on the path: python first_release.py"""

import gzip
import io
from pathlib import Path

import torch
from torch import nn

import distfp8
from distfp8 import ops, recipe

SAMPLE = Path(__file__).with_name("objects_of_1f9a86c.pt.gz")


def model():
    return nn.Sequential(
        distfp8.Linear(16, 16, parameters_split=("a", "b")),
        distfp8.LayerNormLinear(16, 16, fp8_all_gather=True),
        distfp8.TransformerLayer(16, 16, 2, hidden_dropout=0, attention_dropout=0),
        ops.Sequential(ops.Quantize(False, True), ops.RMSNorm(16), ops.Linear(16, 32), ops.SwiGLU()),
        distfp8.convert(nn.Linear(16, 16), recipe.MixedScaling("delayed", 100.0)),
    )


def step(trained, x):
    with distfp8.autocast():
        y = trained(x)
    trained.zero_grad()
    y.square().sum().backward()
    return [y.detach(), *(parameter.grad for parameter in trained.parameters())]


def saved(value):
    torch.save(value, file := io.BytesIO())
    return file.getvalue()


def main():
    torch.manual_seed(0)
    trained, x = model(), torch.randn(4, 2, 16)
    step(trained, x)
    recipes = [
        recipe.DelayedScaling(amax_history_len=2),
        recipe.Float8CurrentScaling(),
        recipe.Float8RowwiseScaling(),
        recipe.Float8BlockScaling(),
        recipe.MXFP8BlockScaling(enable_2d_quantization=True),
    ]
    states = [distfp8.RecipeState(each, mode="forward", num_quantizers=2) for each in recipes]
    quantizers = [quantizer for state in states for quantizer in state.make_quantizers()]
    objects = {
        "model": trained,
        "state_dict": trained.state_dict(),
        "states": states,
        "tensors": [q(x) for q in quantizers],
    }
    stored = {name: saved(value) for name, value in objects.items()}
    stored["decoded"] = [[q(values).dequantize() for values in (x, x.flip(0) * 3)] for q in quantizers]
    SAMPLE.write_bytes(gzip.compress(saved(stored | {"x": x, "next step": step(trained, x)})))


if __name__ == "__main__":
    main()
