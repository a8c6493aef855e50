"""What a converted Linear's forward and backward pass costs the host, beside eager torchao.

python benchmarks/host_cost.py
"""

import copy
import dataclasses
import logging
import os
from collections.abc import Callable, Iterator

from harness.timing import Row, race, table

os.environ["TRITON_INTERPRET"] = "0"

import torch
from torch import nn

import distfp8
from distfp8 import recipe
from harness.stubbed_launches import stubbed_launches

# Under torchao's names, where it has the recipe.
RECIPES = {
    "tensorwise": recipe.Float8CurrentScaling(),
    "rowwise": recipe.Float8RowwiseScaling(),
    "delayed": recipe.DelayedScaling(),
    "blockwise": recipe.Float8BlockScaling(),
}
# size: (calls in a round, rounds)
SIZES = {16: (50, 41), 1024: (1, 9)}


def _step(model: nn.Sequential, size: int, updates_scales: bool = False) -> Callable[[], None]:
    layer = model[0]
    x, dy = torch.randn(2, size, size, dtype=layer.weight.dtype)
    inputs = x.clone().requires_grad_(), layer.weight

    def run() -> None:
        torch.autograd.grad(layer(inputs[0]), inputs, dy)

    if updates_scales:
        run()
        distfp8.update_scales(model)
    return run


def _with_torchao(plain: nn.Sequential, name: str, emulate: bool) -> nn.Sequential:
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    config = dataclasses.replace(Float8LinearConfig.from_recipe_name(name), emulate=emulate)
    return convert_to_float8_training(copy.deepcopy(plain), config=config)


def beside_torchao() -> Iterator[Row]:
    """torchao's faster way on a CPU is its emulation, which like ours decodes FP8 and multiplies in fp32."""
    for size, (calls, rounds) in SIZES.items():
        plain = nn.Sequential(nn.Linear(size, size, bias=False))
        for name in ("tensorwise", "rowwise"):
            steps = {
                "fp32": _step(plain, size),
                "torchao": _step(_with_torchao(plain, name, emulate=True), size),
                "distfp8": _step(distfp8.convert(copy.deepcopy(plain), RECIPES[name]), size),
            }
            seconds = race(steps, "cpu", calls, rounds)
            yield {
                "M = K = N": size,
                "recipe": name,
                **{f"{who} us": time * 1e6 for who, time in seconds.items()},
                "against torchao": seconds["distfp8"] / seconds["torchao"],
            }


def triton_path() -> Iterator[Row]:
    """The scale update is left out: it is two launches a step for the whole model."""
    plain, launched = nn.Sequential(nn.Linear(128, 128, bias=False, dtype=torch.bfloat16)), []
    with stubbed_launches():
        steps = {
            name: _step(distfp8.convert(copy.deepcopy(plain), chosen), 128, chosen.delayed())
            for name, chosen in RECIPES.items()
        }
        smallest = _step(nn.Sequential(nn.Linear(1, 1, bias=False)), 1)
        seconds = race({"nn.Linear(1, 1)": smallest, **steps}, "cpu", *SIZES[16])
    with stubbed_launches(lambda *_: launched.append(1)):
        for name, run in steps.items():
            launched.clear()
            run()
            yield {
                "recipe": name,
                "Triton launches": len(launched),
                "us": seconds[name] * 1e6,
                "against nn.Linear(1, 1)": seconds[name] / seconds["nn.Linear(1, 1)"],
            }


def main() -> None:
    logging.disable(logging.WARNING)  # torchao lists the compiled extensions that it cannot load.
    torch.set_num_threads(1)
    print("On a CPU, in fp32, one thread:", table(list(beside_torchao())), sep="\n\n", end="\n\n")
    print("The Triton path, with launches and cuBLAS stubbed out:", table(list(triton_path())), sep="\n\n")


if __name__ == "__main__":
    main()
