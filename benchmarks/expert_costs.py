"""What an expert MLP keeps for backward, and how its Python time grows with the experts.

python benchmarks/expert_costs.py
"""

import os
import warnings
from collections.abc import Iterator

import torch
from torch import nn

import distfp8
from distfp8.bench.experts import SHAPES, ExpertMLP, PlainExpertMLP, Shape, routed
from distfp8.bench.linears import RECIPES
from distfp8.bench.passes import both_passes, input_and_gradient
from distfp8.linear.steps import Activation
from harness.timing import Row, machine, race, table
from saved_bytes import saved_by

TIMED = ("delayed", "current", "rowwise", "blockwise")


def bytes_per_token(mlp: nn.Module, shape: Shape) -> float:
    """At two numbers of tokens, so that weights drop out."""
    found = []
    for tokens in (128, 256):
        x = input_and_gradient((tokens * shape.experts,), (shape.hidden, 1), "cpu")[0]
        counts, probs = torch.full((shape.experts,), tokens), x[:, 0].detach().clone().requires_grad_()
        found.append(saved_by(mlp, x, counts, probs))
    return (found[1] - found[0]) / (128 * shape.experts)


def saved(names: tuple[str, ...] = TIMED) -> Iterator[Row]:
    for model, (_, _, hidden, width) in SHAPES.items():
        # The same proportions in whole blocks.
        shape = Shape(2, 0, hidden // 2, width // 2) if width < 1024 else Shape(2, 0, hidden // 8, width // 8)
        plain = bytes_per_token(PlainExpertMLP(ExpertMLP(shape, "cpu")), shape)
        for saves_fp8 in (False, True):
            row: Row = {"model": model, "activation input in FP8": saves_fp8}
            for name in names:
                with distfp8.autocast(recipe=RECIPES[name]):
                    mlp = ExpertMLP(shape, "cpu", Activation("silu", True, saves_fp8))
                    row[name] = bytes_per_token(mlp, shape) / plain
            yield row


def python_time() -> Iterator[Row]:
    """The counts are on the host, which is the slower case."""
    from harness.stubbed_launches import stubbed_launches

    launched = []
    with stubbed_launches(lambda *_: launched.append(1)):
        for name in TIMED:
            runs, launches = {}, []
            for experts in (8, 64):
                shape = Shape(experts, 1024, 16, 16)
                x, dy = input_and_gradient((shape.tokens,), (16, 16), "cpu")
                run = both_passes(ExpertMLP(shape, "cpu"), x, dy, *routed(shape, "cpu"), recipe=RECIPES[name])
                run()
                launched.clear()
                run()
                runs[str(experts)] = run
                launches.append(len(launched))
            few, many = race(runs, "cpu", 20, 31).values()
            yield {
                "recipe": name,
                "us with 8": few * 1e6,
                "us with 64": many * 1e6,
                "ratio": many / few,
                "Triton launches": " and ".join(map(str, launches)),
            }


if __name__ == "__main__":
    os.environ["TRITON_INTERPRET"] = "0"
    warnings.filterwarnings("ignore", "MXFP8")
    torch.set_num_threads(1)
    print(
        table([machine("cpu")]), "Bytes kept for each token, against bf16:", table(list(saved())), sep="\n\n"
    )
    print("\nThe Triton path, with launches stubbed out:", table(list(python_time())), sep="\n\n")
