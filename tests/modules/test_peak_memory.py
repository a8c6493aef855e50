from pathlib import Path

import pytest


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
