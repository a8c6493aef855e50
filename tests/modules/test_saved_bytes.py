from pathlib import Path

import pytest


@pytest.mark.parametrize("name", ["delayed", "blockwise"])
def test_a_llama_layer_saves_less_than_bf16(monkeypatch, name):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    import saved_bytes

    monkeypatch.setattr(saved_bytes, "SHAPE", saved_bytes.SHAPE._replace(hidden=256, ffn=896))
    layer, mlp = saved_bytes.plain()
    # Bytes for each hidden feature: 2 for each of norm input and output, and 7 for each of the MLP's four.
    assert mlp == 32 * 256 + 4
    # The least that a plain layer can save. On a CPU, attention's layout costs it one more copy.
    layer = min(layer, 39 * 256)
    default, with_option = (saved_bytes.ours(name, option) for option in (False, True))
    assert default[0] <= 0.75 * layer and default[1] <= 0.65 * mlp and with_option[0] <= 0.6 * layer
