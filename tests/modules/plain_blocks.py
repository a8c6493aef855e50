"""The modules from their definitions, in float64. `linear` stands for each GEMM, and may be an FP8 one."""

import math

import torch
import torch.nn.functional as F

FUNCTIONS = {
    "gelu": lambda x: x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
    "qgelu": lambda x: x / (1 + torch.exp(-1.702 * x)),
    "relu": lambda x: x.clamp(min=0),
    "srelu": lambda x: x.clamp(min=0) ** 2,
    "silu": lambda x: x / (1 + torch.exp(-x)),
}
GATES = {
    "geglu": FUNCTIONS["gelu"],
    "qgeglu": FUNCTIONS["qgelu"],
    "reglu": FUNCTIONS["relu"],
    "sreglu": FUNCTIONS["srelu"],
    "swiglu": FUNCTIONS["silu"],
    "glu": torch.sigmoid,
}


def activate(x, name):
    return FUNCTIONS[name](x) if name in FUNCTIONS else GATES[name](x.chunk(2, -1)[0]) * x.chunk(2, -1)[1]


def norm(x, p, prefix, zero_centered=False):
    bias = p.get(prefix + "bias")
    x = x if bias is None else x - x.mean(-1, keepdim=True)
    y = x / (x.square().mean(-1, keepdim=True) + 1e-5).sqrt() * (p[prefix + "weight"] + zero_centered)
    return y if bias is None else y + bias


def linear(x, p, prefix):
    return F.linear(x, p[prefix + "weight"], p.get(prefix + "bias"))


def mlp(x, p, prefix="", activation="gelu", zero_centered=False):
    hidden = linear(norm(x, p, prefix + "layer_norm_", zero_centered), p, prefix + "fc1_")
    return linear(activate(hidden, activation), p, prefix + "fc2_")


def _turn(x, angles):
    half = angles.shape[-1] // 2
    turned = torch.complex(x[..., :half], x[..., half : 2 * half]) * torch.exp(
        1j * angles[:, 0, 0, :half].double()
    )
    return torch.cat((turned.real, turned.imag, x[..., 2 * half :]), -1)


def attend(x, p, prefix, heads, groups, hidden, angles, interleaved):
    """`x` is [sequence, batch, features], and `hidden` broadcasts to [batch, heads, query, key]."""
    if prefix + "weight" not in p:
        q, k, v = (linear(x, p, f"{prefix}{name}_") for name in ("query", "key", "value"))
    elif interleaved:
        mixed = linear(x, p, prefix).unflatten(-1, (groups, heads // groups + 2, -1))
        q, k, v = (part.flatten(2) for part in (mixed[:, :, :, :-2], mixed[:, :, :, -2], mixed[:, :, :, -1]))
    else:
        mixed = linear(x, p, prefix).unflatten(-1, (heads + 2 * groups, -1))
        q, k, v = (part.flatten(2) for part in mixed.split([heads, groups, groups], 2))
    q, k, v = (
        t.unflatten(-1, (n, -1)).permute(1, 2, 0, 3) for t, n in ((q, heads), (k, groups), (v, groups))
    )
    if angles is not None:
        q, k = _turn(q, angles[: len(x)]), _turn(k, angles[: len(x)])
    k, v = (t.repeat_interleave(heads // groups, 1) for t in (k, v))
    scores = (q @ k.mT / math.sqrt(q.shape[-1])).masked_fill(hidden, -math.inf)
    return linear((scores.softmax(-1) @ v).permute(2, 0, 1, 3).flatten(2), p, "self_attention.proj.")


def layer(x, p, heads, options, hidden, angles=None):
    centered, post = options.get("zero_centered_gamma", False), options.get("output_layernorm")
    after_norm = options.get("apply_residual_connection_post_layernorm")
    prefix = "self_attention.qkv." if post else "self_attention.layernorm_qkv."
    normed = x if post else norm(x, p, prefix + "layer_norm_", centered)
    groups, interleaved = options.get("num_gqa_groups", heads), options.get("qkv_weight_interleaved", True)
    h = (normed if after_norm else x) + attend(normed, p, prefix, heads, groups, hidden, angles, interleaved)
    source = x if options.get("parallel_attention_mlp") else h
    mixed = mlp(source, p, "layernorm_mlp.", options.get("activation", "gelu"), centered)
    y = (norm(h, p, "layernorm_mlp.layer_norm_", centered) if after_norm else h) + mixed
    return norm(y, p, "layernorm.", centered) if post else y


def shaken(module):
    """With no parameter left at 0 or 1, where a mistake would not show."""
    with torch.no_grad():
        for parameter in module.parameters():
            parameter.add_(torch.randn_like(parameter) * (0.3 if parameter.dim() == 1 else 0.1))
    return module


def results(function, x, parameters, dy=None):
    """The output and all gradients. Without `dy`, a fixed one is used."""
    x = x.detach().requires_grad_()
    y = function(x)
    dy = torch.arange(y.numel()).view(y.shape).cos() if dy is None else dy
    return [y.detach(), *torch.autograd.grad(y, [x, *parameters], dy.to(y))]


def expected(function, x, module):
    p = {name: value.detach().cpu().double().requires_grad_() for name, value in module.named_parameters()}
    return results(lambda x: function(x, p), x.cpu().double(), p.values())
