"""Features that change precision under the rowwise, block and MX recipes."""

import pytest
import torch

import block_oracle
import distfp8
from debugging import debugging
from distfp8 import debug
from distfp8.recipe import (
    DelayedScaling,
)
from layers import Sharding, step, tolerance, uneven
from oracle import E4M3, E5M2
from probes import Trace
from ranks import grid
from recipes import BLOCKED, EVERY, MX

GEMMS = ["fprop", "dgrad", "wgrad"]
OPERANDS = ["activation", "weight", "gradient"]
UNSHARDED = Sharding(None, False, None)
pytestmark = pytest.mark.filterwarnings("ignore:.*MXFP8 is emulated")


def operands(tokens, width):
    """Power-of-two scales round alike in any block, until values underflow. So each operand has an outlier
    that wipes out its blocks, and that meets only zeros in the GEMMs.
    """
    x, weight, dy = (uneven(rows, width) for rows in (tokens, width, tokens))
    weight[:, 0] = dy[33] = x[:, 1] = dy[:, 1] = weight[2] = x[34] = 0
    x[33, 0] = weight[1, 1] = dy[34, 2] = 1e5
    return x, weight, dy


def _check(log_dir, recipe, expected, sharding=UNSHARDED, tokens=70, width=45, device="cpu", **features):
    x, weight, dy = (tensor.to(device) for tensor in operands(tokens, width))
    with debugging(log_dir, **features):
        results = expected.step(x, weight, None, dy)
        sharding.check(sharding.layer(weight), x, dy, recipe, results, tolerance(device))


def _oracle_of(name, plain=()):
    layer = BLOCKED[name][1]()
    layer.blocks = [(None, None) if g in plain else pair for g, pair in zip(GEMMS, layer.blocks, strict=True)]
    return layer


@pytest.mark.parametrize("gemm", GEMMS)
@pytest.mark.parametrize("name", BLOCKED)
def test_a_disabled_gemm_leaves_the_others_alone(tmp_path, name, gemm):
    _check(tmp_path, BLOCKED[name][0], _oracle_of(name, [gemm]), DisableFP8GEMM={"gemms": gemm})


def test_mx_fake_quant_rounds_along_each_gemms_sum(tmp_path, device):
    fake = {"gemms": GEMMS, "tensors": OPERANDS, "quant_format": "MXFP8E4M3"}
    _check(tmp_path, DelayedScaling(), _oracle_of("mxfp8"), device=device, FakeQuant=fake)


def test_mx_fake_quant_of_results(tmp_path):
    layer, x, dy = distfp8.Linear(45, 70), uneven(37, 45), uneven(37, 70)
    # Rows of very different sizes underflow if blocks run down a column.
    x[0], dy[0], dy[:, 0] = x[0] * 1e10, dy[0] * 1e10, dy[:, 0] * 1e10
    exact = step(layer, x, dy, None)
    fake = {"gemms": GEMMS, "tensors": ["output", "dgrad", "wgrad"], "quant_format": "MXFP8E5M2"}
    with debugging(tmp_path, FakeQuant=fake):
        for result, before in zip(step(layer, x, dy, None), exact, strict=True):
            assert torch.equal(result.double(), block_oracle.round_trip(before, MX, E5M2, e8m0=True))


def _fake_sharded(log_dir, mode, tokens):
    sharding = Sharding(mode, True, grid(2)[0])
    for gemms in (GEMMS, ["wgrad"]):
        expected = _oracle_of("mxfp8", set(GEMMS) - set(gemms))
        fake = {"gemms": gemms, "tensors": OPERANDS, "quant_format": "MXFP8E4M3"}
        _check(log_dir, None, expected, sharding, tokens, 64, FakeQuant=fake)


@pytest.mark.parametrize("tokens", [64, 70])
@pytest.mark.parametrize("mode", ["column", "row"])
def test_mx_fake_quant_is_the_same_when_sharded(ranks, tmp_path, mode, tokens):
    ranks(2).run(_fake_sharded, tmp_path, mode, tokens)


@debug.register_feature
class Requantizing:
    def modify_tensor(self, config, layer_name, tensor, default_quantizer):
        return (distfp8.MXFP8Quantizer(E4M3) if config["own"] else default_quantizer)(tensor)


@pytest.mark.parametrize("name", BLOCKED)
def test_the_default_quantizer_casts_for_its_gemm(tmp_path, name):
    gemms = GEMMS[: 2 if "plain" in name else 3]
    feature = {"gemms": gemms, "tensors": OPERANDS, "own": False}
    _check(tmp_path, BLOCKED[name][0], _oracle_of(name), Requantizing=feature)


def test_a_users_block_quantizer_gives_each_gemm_its_copy(tmp_path):
    _check(tmp_path, DelayedScaling(), _oracle_of("mxfp8"), Requantizing={"tensors": OPERANDS, "own": True})


def _default_gathered(log_dir, name):
    sharding, feature = Sharding("column", True, grid(2)[0]), {"tensors": OPERANDS, "own": False}
    with Trace() as trace:
        _check(log_dir, EVERY[name][0], EVERY[name][1](), sharding, 64, 64, Requantizing=feature)
    return {call.dtype for call in trace.gathers() if call.numel == 64 * 64}


@pytest.mark.parametrize("name", ["current", "rowwise", "mxfp8"])
def test_what_the_default_quantizer_made_is_gathered_in_fp8(ranks, tmp_path, name):
    assert ranks(2).run(_default_gathered, tmp_path, name)[0] == {torch.uint8}
