from pathlib import Path

import oracle
from distfp8 import cli
from distfp8.bench import experts, linears


def test_an_expert_mlp_keeps_less_than_bf16(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    import expert_costs

    for row in expert_costs.saved(("delayed", "blockwise")):
        assert 0.3 < row["delayed"] < row["blockwise"] <= 0.65


def test_the_benchmarks_contenders_compute_the_same():
    shape = experts.Shape(3, 96, 32, 16)
    mlp, (x, _) = experts.ExpertMLP(shape, "cpu"), experts.input_and_gradient((96,), (32, 32), "cpu")
    routing = experts.routed(shape, "cpu")
    # Plain PyTorch rounds to bf16 three times where we round once.
    oracle.assert_close(mlp(x, *routing), experts.PlainExpertMLP(mlp)(x, *routing), 1e-2)


def test_the_bench_command(triton_backend, monkeypatch, capsys):
    monkeypatch.setattr(linears, "RECIPES", {"delayed": linears.RECIPES["delayed"]})
    assert cli.main(["bench", "--experts", "--toy"]) == 0
    model, recipe, *figures = capsys.readouterr().out.splitlines()[-1].strip("| ").split(" | ")
    assert (model, recipe, len(figures)) == ("toy", "delayed", 4) and min(
        float(x.replace(",", "")) for x in figures
    ) > 0
    assert (
        cli.main(["bench", "--experts", "train.seq_len=8"]) == 2
        and "takes no config" in capsys.readouterr().err
    )
