"""Layers with FP8 weights beside ordinary ones, and an optimizer that may write them."""

import torch

import distfp8
from distfp8.quantization.weight import Float8Weight
from distfp8.recipe import Float8CurrentScaling

CURRENT = Float8CurrentScaling()


def pair(build, recipe, **options):
    """The same layer with FP8 weights and with ordinary ones."""
    torch.manual_seed(1)
    with distfp8.quantized_model_init(recipe=recipe, **options):
        layer = build()
    torch.manual_seed(1)
    return layer, build()


def run(layer, x, recipe, *args):
    """The output and all gradients. With no `recipe`, a converted layer follows its own."""
    x = x.detach().clone().requires_grad_()
    layer.zero_grad()
    with distfp8.autocast(recipe=recipe):
        y = layer(x, *args)
    y.backward(torch.linspace(-1, 2, y.numel()).cos().view(y.shape).to(y))
    return [y.detach(), x.grad, *(p.grad for p in layer.parameters() if p.requires_grad)]


def assert_same(ours, theirs):
    assert len(ours) == len(theirs)
    for index, (actual, expected) in enumerate(zip(ours, theirs, strict=True)):
        assert type(actual) is torch.Tensor and torch.equal(actual, expected), index


def fp8_weights(model):
    return [weight for weight in model.parameters() if isinstance(weight, Float8Weight)]


def parts(weight):
    """The tensors in which the weight's device holds it."""
    return [getattr(weight, name) for name in weight.__tensor_flatten__()[0]]


def device_bytes(weight):
    return sum(part.untyped_storage().nbytes() for part in parts(weight))


def all_bytes(model):
    return [part.float() for weight in fp8_weights(model) for part in parts(weight)]
