"""The trials of the grouped GEMMs, at the shape of DeepSeek-V3's first expert layer."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

import distfp8_kernels as kernels
from distfp8.bench.trials import ADA_GEMMS, BLOCK_GEMMS, E4M3, GEMMS, Sizes, Trial
from distfp8_kernels import Block, Groups, devices
from distfp8_kernels.gpu.runtime.tuning import ALWAYS

KINDS = "fprop", "dgrad", "wgrad"
# The blocks of the tokens and of the weights, by the name of their tile.
BLOCKS = {
    "grouped gemm": (kernels.PER_TENSOR, kernels.PER_TENSOR),
    "grouped block gemm": (kernels.BLOCK_1X128, kernels.BLOCK_128X128),
}
# Results in bf16 may round the other way.
ERROR = 5e-3


def uneven_counts(experts: int, tokens: int) -> list[int]:
    """As a router gives them: `tokens` on average, and no multiples of a tile."""
    return [tokens + (2 * i + 1 - experts) * (tokens // (4 * experts) | 1) for i in range(experts)]


def grouped_operands(
    blocks: tuple[Block, Block], groups: Groups, inputs: int, outputs: int, rule: kernels.ScaleRule
) -> dict[str, Any]:
    """The pair for each kind of GEMM."""

    def copies(groups: Groups, cols: int, block: Block) -> Any:
        x = torch.randn(groups.rows, cols, dtype=torch.bfloat16, device=groups.device)
        return kernels.cast_groups(x, groups, E4M3, block, rule=rule, columnwise=True)

    x, dy = copies(groups, inputs, blocks[0]), copies(groups, outputs, blocks[0])
    weight = copies(Groups.equal(len(groups), outputs, groups.device), inputs, blocks[1])
    return {"fprop": (x[0], weight[0]), "dgrad": (dy[0], weight[1]), "wgrad": (dy[1], x[1])}


def work(sizes: Sizes, tokens: int) -> int:
    """The FLOP of an expert's GEMM, which is what the limits count."""
    return 2 * tokens * sizes.expert_inputs * sizes.expert_outputs


def _gemm(
    blocks: tuple[Block, Block], kind: str, device: str, sizes: Sizes, tokens: int, on_host: bool = True
) -> Callable[[], object]:
    counts, rows = uneven_counts(sizes.experts, tokens), sizes.experts * tokens
    groups = (
        Groups(counts, rows, device)
        if on_host
        else Groups.unchecked(torch.tensor(counts, device=device), rows)
    )
    pairs = grouped_operands(blocks, groups, sizes.expert_inputs, sizes.expert_outputs, kernels.PLAIN_RULE)
    a, b = pairs[kind]
    return partial(kernels.gemm, a, b, torch.bfloat16)


def tile_trial(job: str, device: str, sizes: Sizes) -> Trial:
    """With counts on the device, only our kernel can run."""
    has_tma = devices.platform(torch.empty(0, device=device).device).capability >= (9, 0)
    tiles = ADA_GEMMS if not has_tma else BLOCK_GEMMS if "block" in job else GEMMS
    return Trial(
        job, tiles, _gemm(BLOCKS[job], "fprop", device, sizes, sizes.short_sum, on_host=False), ERROR
    )


def route_trials(job: str, device: str, sizes: Sizes) -> Iterator[Callable[[int], Trial]]:
    """For each limit: its trial at a number of tokens for each expert. Ours is the first candidate."""

    def trial(tuning: str, blocks: tuple[Block, Block], kind: str, tokens: int) -> Trial:
        return Trial(tuning, (ALWAYS, 0), _gemm(blocks, kind, device, sizes, tokens), ERROR)

    if job == "grouped gemm":
        yield partial(trial, f"{job} beats torch up to", (kernels.PER_ROW, kernels.PER_ROW), "fprop")
    for kind in KINDS:
        yield partial(trial, f"{job} {kind} beats a loop up to", BLOCKS[job], kind)
