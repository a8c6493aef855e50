import functools
from pathlib import Path

import pytest

from distfp8.optim import AdamW


@pytest.mark.parametrize("name", ["delayed", "rowwise", "blockwise"])
def test_a_llama_layer_peaks_below_bf16_even_with_cached_weights(monkeypatch, name):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    from peak_memory import peak_bytes

    plain, ours, cached = (
        peak_bytes(None, 16384),
        peak_bytes(name, 16384),
        peak_bytes(name, 16384, caches=True),
    )
    # 218 million weights and their gradients, and the 38 bytes that are saved for each hidden feature.
    assert plain > 4 * 218e6 + 38 * 4096 * 16384
    assert ours < cached <= plain


def test_with_the_optimizer_eight_layers_peak_below_two_thirds_of_mixed_precision(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    from peak_memory import peak_bytes

    plain = peak_bytes(None, 4096, 8, adamw={})
    assert plain > 16 * 8 * 218e6
    assert peak_bytes("blockwise", 4096, 8, adamw={"moments": "fp8"}) <= 0.65 * plain


@pytest.mark.filterwarnings("ignore:.*MXFP8 is emulated")
@pytest.mark.parametrize("name", ["delayed", "rowwise", "blockwise", "mxfp8"])
def test_bytes_of_training_state(monkeypatch, name):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    from state_bytes import bytes_a_parameter

    exact = functools.partial(AdamW, moments="fp8")
    leanest = functools.partial(exact, master_weights=False, fp8_weights="rowwise")
    assert 10 < bytes_a_parameter(name, exact) <= 10.2 and 7 < bytes_a_parameter(name, leanest) <= 7.2
