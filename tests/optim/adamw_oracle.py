"""AdamW in fp64, and the stored formats from their descriptions. Nothing here is the product's."""

import numpy as np
import torch


def step(weight, gradient, first, second, count, lr, betas, eps, weight_decay):
    weight, gradient, first, second = (each.double().cpu() for each in (weight, gradient, first, second))
    first = betas[0] * first + (1 - betas[0]) * gradient
    second = betas[1] * second + (1 - betas[1]) * gradient**2
    direction = first / (1 - betas[0] ** count) / ((second / (1 - betas[1] ** count)).sqrt() + eps)
    return weight * (1 - lr * weight_decay) - lr * direction, first, second


def master_of(parameter, state):
    if "master" in state:
        return state["master"].detach().cpu().clone()
    weight = parameter.detach().float().cpu().contiguous()
    if "remainder" not in state:
        return weight.clone()
    bits = weight.numpy().view(np.int32) + state["remainder"].cpu().numpy()
    return torch.from_numpy(np.array(bits).view(np.float32))


def spacing(values, mantissa_bits):
    """The distance between the two neighbours of each value."""
    return torch.exp2(values.abs().clamp_min(2.0**-126).log2().floor() - mantissa_bits)


def block_maximum(values, block=32):
    flat = values.abs().flatten()
    padded = torch.cat([flat, flat.new_zeros(-len(flat) % block)]).view(-1, block)
    return padded.amax(1).repeat_interleave(block)[: len(flat)].view(values.shape)
