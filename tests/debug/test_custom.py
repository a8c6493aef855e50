"""Features that users write."""

import pytest
import torch

import distfp8
import oracle
from debugging import debugging, logged, section
from distfp8 import debug
from distfp8.config_files import ConfigError
from distfp8.recipe import DelayedScaling, Float8CurrentScaling
from layers import Sharding, scales, step, uneven
from oracle import E4M3
from ranks import grid


@debug.register_feature
class Scaled:
    def modify_tensor_enabled(self, config, layer_name, iteration):
        return iteration >= config.get("after", 0), iteration + 1

    def modify_tensor(self, config, layer_name, gemm, tensor_name, tensor, default_quantizer):
        assert (config["gemm"], config["tensor"]) == (gemm, tensor_name) and "enabled" not in config
        quantizers = {
            "default": default_quantizer,
            "own": distfp8.Float8CurrentScalingQuantizer(E4M3),
            "no": None,
        }
        quantizer = quantizers[config.get("quantizer", "no")]
        return tensor * config["factor"] if quantizer is None else quantizer(tensor * config["factor"])


@debug.register_feature(namespace="mine")
class EverySecondStep:
    def fp8_gemm_enabled(self, config, layer_name, **kwargs):
        return kwargs["iteration"] % 2 == 0


def test_modify_tensor_from_a_step_on(tmp_path):
    layer, x, dy = distfp8.Linear(16, 8, bias=False), torch.randn(5, 16), torch.randn(5, 8)
    plain = step(layer, x, dy, None)
    with debugging(
        tmp_path,
        Scaled={"gemms": ["fprop", "wgrad"], "tensors": ["weight", "wgrad"], "factor": 2, "after": 1},
    ):
        for factor in (1, 2, 2):
            y, dx, wgrad = step(layer, x, dy, None, is_first_microbatch=True)
            assert all(map(torch.equal, (y, dx, wgrad), (plain[0] * factor, plain[1], plain[2] * factor)))
            debug.step()


def test_the_default_quantizer_is_the_layers_own_cast(tmp_path):
    runs = []
    for sections in (
        [],
        [
            section(
                Scaled={"tensors": ["activation", "weight", "gradient"], "factor": 1, "quantizer": "default"}
            )
        ],
    ):
        torch.manual_seed(0)
        layer = distfp8.Linear(16, 8)
        with debugging(tmp_path, *sections):
            results = [step(layer, torch.randn(5, 16), torch.randn(5, 8), DelayedScaling()) for _ in range(2)]
        runs.append((*results[1], scales(layer)))
    assert all(map(torch.equal, *runs))


def _gathered(log_dir, quantizer):
    sharding, weight, x = Sharding("column", True, grid(2)[0]), uneven(8, 16), uneven(6, 16)
    with debugging(
        log_dir, Scaled={"gemms": "fprop", "tensors": "activation", "factor": 3, "quantizer": quantizer}
    ):
        y = step(sharding.layer(weight), sharding.input(x), torch.ones(6, 4), Float8CurrentScaling())[0]
    cast = oracle.Current(E4M3)
    rounded = torch.cat([cast(part) for part in (3 * x).chunk(2 if quantizer == "own" else 1)])
    oracle.assert_close(y, sharding.output(rounded @ cast(weight).T))


@pytest.mark.parametrize("quantizer", ["default", "own"])
def test_gathered_bytes_are_never_decoded_with_another_ranks_scale(ranks, tmp_path, quantizer):
    ranks(2).run(_gathered, tmp_path, quantizer)


def test_fp8_gemm_enabled_in_another_namespace(tmp_path):
    layer, x, exact = distfp8.Linear(16, 8), torch.randn(5, 16), []
    with debugging(tmp_path, {**section(), "mine": {"EverySecondStep": {"enabled": True}}}):
        for _ in range(4):
            with distfp8.autocast():
                y = layer(x)
            exact.append(torch.equal(y, layer(x)))
            debug.step()
    assert exact == [False, True, False, True]


def test_feature_dirs(tmp_path):
    (tmp_path / "features" / "deep").mkdir(parents=True)
    (tmp_path / "features" / "deep" / "share.py").write_text(
        "from distfp8 import debug\n"
        "@debug.register_feature\n"
        "class ShareAbove:\n"
        "    def inspect_tensor(self, config, layer_name, tensor_name, tensor, rowwise_quantized_tensor):\n"
        "        assert tensor.shape == rowwise_quantized_tensor.shape == (1, 1, 4)\n"
        "        above = rowwise_quantized_tensor.dequantize() > config['threshold']\n"
        "        debug.log_scalar(layer_name, tensor_name, 'share_above', above.float().mean())\n"
    )
    layer, feature = distfp8.Linear(4, 4, name="fc"), {"tensors": "activation", "threshold": 2.5, "freq": 2}
    with debugging(tmp_path, ShareAbove=feature, options={"feature_dirs": tmp_path / "features"}):
        for _ in range(3):
            with distfp8.autocast():
                layer(torch.arange(4.0).view(1, 1, 4))
            debug.step()
    assert {key: record["value"] for key, record in logged(tmp_path).items()} == {
        (number, "fc", "activation", "share_above"): 0.25 for number in (0, 2)
    }


def test_mistakes_are_named(tmp_path):
    with pytest.raises(ConfigError, match="not a directory"):
        debug.initialize(feature_dirs=[tmp_path / "missing"])
    with pytest.raises(ValueError, match="defines none of"):
        debug.register_feature(type("Empty", (), {}))
    with pytest.raises(ValueError, match="built-in"):
        debug.register_feature(type("FakeQuant", (Scaled,), {}))
    debug.register_feature(type("Forgetful", (), {"modify_tensor": lambda self, config, layer_name: None}))
    with (
        debugging(tmp_path, Forgetful={}),
        pytest.raises(TypeError, match=r"Forgetful\.modify_tensor must return"),
    ):
        distfp8.Linear(4, 4)(torch.ones(1, 4))
