"""AdamW, one parameter at a time. Each operation is rounded to fp32 as the kernel's is."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from distfp8_kernels import optimizer_formats as formats
from distfp8_kernels.optimizer_formats import Moment, Update


def _upper_bits(words: Tensor, count: int) -> Tensor:
    return (words >> (32 - count)).bitwise_and_(2**count - 1)


def random_words(size: int, step: int, device: torch.device) -> Tensor:
    """A hash of the step and the place alone, so that replicas and a resumed run round alike."""
    key = (step * formats.STEP_KEY + 2**31) % 2**32 - 2**31
    words = torch.arange(size, device=device).to(torch.int32).add_(key)
    for count, multiplier in zip((16, 17), formats.HASH, strict=True):
        words.bitwise_xor_(_upper_bits(words, count)).mul_(multiplier)
    return words


def _store_moment(moment: Moment, x: Tensor, random: Tensor | int, is_positive: Tensor | None) -> None:
    if moment.exponents is not None:
        x, exponents = formats.encode_moment(x, random, is_positive)
        moment.exponents.copy_(exponents)  # type: ignore[arg-type]
    elif moment.values.dtype == torch.bfloat16:
        x = formats.round_to_bf16(x, random)
    moment.values.view(-1).copy_(x)


def _step(update: Update, grad_scale: Tensor | None) -> None:
    lr, beta1, beta2, eps, weight_decay, maximize = update.settings
    count, weight = int(update.step.add_(1)), update.weight.view(-1)
    factor = (-1.0 if maximize else 1.0) / (1.0 if grad_scale is None else float(grad_scale))
    gradient = update.gradient.view(-1).float()
    gradient = gradient if factor == 1 else gradient * factor
    first = formats.decode_moment(update.first, True) * beta1 + gradient * (1 - beta1)
    second = formats.decode_moment(update.second, False) * beta2 + gradient * (1 - beta2) * gradient
    # torch's fp32 root is not always the nearest.
    divisor = second.double().sqrt_().float().mul_(1 / math.sqrt(1 - beta2**count)).add_(eps)
    remainder = None if update.remainder is None else update.remainder.view(-1)
    master = weight.float() if remainder is None else formats.join_master(weight, remainder)
    if update.half is not None:
        half = update.half.view(-1)
        master = torch.where(master.half() == half, master, half)
    master = master * (1 - lr * weight_decay) - first * (lr / (1 - beta1**count)) / divisor

    rounds_weight = weight.dtype == torch.bfloat16 and remainder is None
    rounds_moments = update.first.values.dtype != torch.float32
    words = random_words(len(weight) * (rounds_weight or rounds_moments), count, weight.device)
    randoms = [_upper_bits(words * key, 16) for key in formats.MOMENT_KEYS]
    _store_moment(update.first, first, randoms[0], None)
    _store_moment(update.second, second, randoms[1], (second != 0) | (first != 0))
    if update.half is not None:
        update.half.view(-1).copy_(master)
    if remainder is not None:
        master, rest = formats.split_master(master)
        remainder.copy_(rest)
    weight.copy_(formats.round_to_bf16(master, _upper_bits(words, 16)) if rounds_weight else master)


def step(updates: Sequence[Update], grad_scale: Tensor | None, found_inf: Tensor | None) -> None:
    if found_inf is None or not found_inf:
        for update in updates:
            _step(update, grad_scale)
