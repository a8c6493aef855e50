"""Which GEMM each recipe gets on each GPU, whatever the number of tokens."""

import pytest
import torch

import distfp8
import probes
from distfp8 import recipe

pytestmark = [pytest.mark.interpreter, pytest.mark.filterwarnings("ignore:.*MXFP8 is emulated")]

ADA, HOPPER, BLACKWELL = (8, 9), (9, 0), (10, 0)
CUBLAS, OURS, BF16 = "cuBLAS", "ours", "bf16"
GEMMS = {"_scaled_mm": CUBLAS, "_gemm_kernel": OURS, "mm": BF16, "addmm": BF16}
# name: the recipe, and its route on Ada, Hopper and Blackwell
RECIPES = {
    "delayed": (recipe.DelayedScaling(), CUBLAS, CUBLAS, CUBLAS),
    "current": (recipe.Float8CurrentScaling(), CUBLAS, CUBLAS, CUBLAS),
    "mixed": (recipe.MixedScaling("delayed", 16.0, "current"), CUBLAS, CUBLAS, CUBLAS),
    "rowwise": (recipe.Float8RowwiseScaling(), CUBLAS, CUBLAS, CUBLAS),
    "rowwise, bf16 wgrad": (recipe.Float8RowwiseScaling(high_precision_wgrad=True), CUBLAS, CUBLAS, CUBLAS),
    "blockwise": (recipe.Float8BlockScaling(), OURS, CUBLAS, OURS),
    "square activations": (
        recipe.Float8BlockScaling(x_block_scaling_dim=2, w_block_scaling_dim=1),
        OURS,
        CUBLAS,
        OURS,
    ),
    "mxfp8": (recipe.MXFP8BlockScaling(), OURS, OURS, CUBLAS),
}


def work_of(name, capability, tokens, features=(512, 512), main_grad=False):
    """What a Linear's forward and backward pass launches."""
    layer = distfp8.Linear(
        *features, bias=False, params_dtype=torch.bfloat16, fuse_wgrad_accumulation=main_grad
    )
    layer.weight.main_grad = torch.zeros(layer.weight.shape)
    x, dy = (torch.zeros(tokens, width, dtype=torch.bfloat16) for width in features)
    with probes.gemms_of(capability), probes.launches() as trace:
        with distfp8.autocast(recipe=RECIPES[name][0]):
            y = layer(x.requires_grad_())
        torch.autograd.grad(y, (x, layer.weight), dy, allow_unused=True)
    return trace.work


def routes(work):
    return [GEMMS[name] for name in work if name in GEMMS]


@pytest.mark.parametrize("capability", [ADA, HOPPER, BLACKWELL], ids=str)
@pytest.mark.parametrize("name", RECIPES)
def test_no_shape_changes_a_route(triton_backend, name, capability):
    route = RECIPES[name][1 + [ADA, HOPPER, BLACKWELL].index(capability)]
    expected = [route, route, BF16 if "bf16" in name else route]
    for tokens in (1, 17, 4096, 4098, 4112):
        assert routes(work_of(name, capability, tokens, (32, 48))) == expected, tokens
    assert routes(work_of(name, capability, 130, (150, 133))) == expected


@pytest.mark.parametrize("name", ["delayed", "rowwise", "blockwise", "square activations"])
def test_ragged_tokens_cost_no_launch(triton_backend, name):
    # Square blocks of a transposed copy need their rows of scales filled up, so only whole ones compare.
    ragged = (510, 496) if name == "square activations" else (510, 496, 130, 1)
    for tokens in ragged:
        assert work_of(name, HOPPER, tokens) == work_of(name, HOPPER, 512), tokens


@pytest.mark.parametrize(
    ("name", "limit"), [("delayed", 8192), ("current", 8192), ("rowwise", 8192), ("blockwise", 4096)]
)
def test_long_sums_leave_main_grad_to_cublas(triton_backend, name, limit):
    assert routes(work_of(name, HOPPER, limit, (32, 48), main_grad=True)) == [CUBLAS, CUBLAS, OURS]
    work = work_of(name, HOPPER, limit + 2, (32, 48), main_grad=True)
    assert routes(work) == [CUBLAS] * 3 and work.count("add_") == 1


def test_a_padded_output_has_the_right_values_and_can_be_changed_in_place(triton_backend, monkeypatch):
    layer, x = distfp8.Linear(150, 144), torch.randn(130, 150, requires_grad=True)

    def results():
        with distfp8.autocast(recipe=recipe.Float8BlockScaling()):
            y = layer(x).mul_(2)
        return y, *torch.autograd.grad(y.square().sum(), (x, layer.weight))

    with probes.gemms_of(HOPPER):
        padded = results()
    monkeypatch.setenv("DISTFP8_BACKEND", "reference")
    for actual, expected in zip(padded, results(), strict=True):
        assert actual.is_contiguous() and torch.dist(actual, expected) < 1e-3 * expected.norm()
