"""Lets `save_pretrained` write a model some of whose weights exist only in FP8."""

from torch import nn

from distfp8.loops.pretrained import save_without_scales


def save_decoded(model: nn.Module) -> None:
    save_without_scales(model)
