"""Every choice that is a matter of speed alone: tile sizes, and which GEMM runs where several can.

Nothing is timed while training, so a GPU always makes the same choices and a resumed run has the same bits.
`distfp8 tune` times the candidates, and writes its winners to a file, which `DISTFP8_TUNING` names.
"""

import functools
import os
from typing import Any

import torch

from distfp8_kernels import devices, environment
from distfp8_kernels.gpu.runtime import tuning_file
from distfp8_kernels.gpu.runtime.tile_shapes import GemmTile, Tile

# What a cast reads: a tensor, or a producer that it computes on the way.
SOURCES = ("tensor", "norm", "activation", "gradient")
# By the job of a kernel that reads one. A tile grows where it would not hold a whole block.
_READERS = {
    "amax": Tile(32, 256, 8),
    "block amax": Tile(64, 128, 8),
    "cast": Tile(64, 128, 8),
    "cast and transpose": Tile(64, 128, 8),
    "row and column cast": Tile(64, 128, 8),
    "block cast": Tile(64, 128, 8),
    "small square cast": Tile(32, 128, 4),
    "large square cast": Tile(128, 128, 8),
    "values": Tile(32, 256, 8),
}

# A limit that nothing reaches.
ALWAYS = 2**62
_LOOP_LIMITS = [
    f"grouped {job} {kind} beats a loop up to"
    for job in ("gemm", "block gemm")
    for kind in ("fprop", "dgrad", "wgrad")
]

# From the compiler's output: 16-byte accesses, no spills, and at least two programs on an SM.
DEFAULTS: dict[str, Any] = {
    **{f"{job} of {source}": tile for job, tile in _READERS.items() for source in SOURCES},
    # Within 64 registers, an H100 runs all programs of an amax at once. Twice this takes 80, or spills.
    "amax of gradient": Tile(32, 128, 8),
    # Left to itself, it takes 130 registers under Triton 3.7.
    "large square cast of activation": Tile(128, 128, 8, 128),
    "transpose": Tile(64, 128, 8),
    # These take whole rows, so only a tile's area counts. All kernels that find a norm's statistics share
    # one, because it decides the order of the sums.
    "norm statistics": Tile(1, 8192, 4),
    "whole row cast": Tile(1, 8192, 8),
    "loss statistics": Tile(1, 4096, 8),
    "loss gradient": Tile(1, 4096, 8),
    # Two for each SM of an H100.
    "norm backward programs": 264,
    # Small enough for the 99 KiB of shared memory of sm_89.
    "gemm": GemmTile(64, 128, 4, 3),
    "block gemm": GemmTile(64, 128, 4, 3),
    "grouped gemm": GemmTile(64, 128, 4, 3),
    "grouped block gemm": GemmTile(64, 128, 4, 3),
    # The longest sum, in tokens, for which our GEMM adds into `main_grad`. Beyond it cuBLAS multiplies and
    # another pass adds, at a cost that does not grow with the tokens. Up to these limits ours would win even
    # at three quarters of cuBLAS's speed.
    "gemm accumulates up to": 8192,
    "block gemm accumulates up to": 4096,
    # In FLOP of an average expert's GEMM, for counts on the host. Beyond the first, torch's grouped GEMM runs
    # where it fits. Beyond the others, a loop calls cuBLAS for each expert.
    "grouped gemm beats torch up to": 0,
    **dict.fromkeys(_LOOP_LIMITS, ALWAYS),
}

# Our GEMMs are built around Hopper's accumulators, which are registers. The loop takes over where an expert's
# GEMM lasts about as long as the host needs to start it.
_BLACKWELL = {
    "gemm accumulates up to": 0,
    "block gemm accumulates up to": 0,
    **dict.fromkeys(_LOOP_LIMITS, 10**11),
    # With 64 sums in each thread, a wgrad that has a scale for each column spills.
    "grouped block gemm": GemmTile(128, 64, 8, 3),
}

# What differs from the defaults. None of this has been measured.
BY_CAPABILITY: dict[tuple[int, ...], dict[str, Any]] = {
    (9, 0): {
        # Two programs share an SM, so one multiplies while the other scales its sums or adds to its output.
        "gemm": GemmTile(128, 128, 4, 3, tma=True),
        "block gemm": GemmTile(128, 128, 4, 3, tma=True),
        "grouped gemm": GemmTile(128, 128, 4, 3, tma=True),
        "grouped block gemm": GemmTile(128, 128, 4, 3, tma=True),
    },
    (10, 0): _BLACKWELL,
    (10, 3): _BLACKWELL,
}

_TABLES = {capability: DEFAULTS | changes for capability, changes in BY_CAPABILITY.items()}


def _built_in(device: torch.device) -> dict[str, Any]:
    return _TABLES.get(devices.platform(device).capability, DEFAULTS)


@functools.cache
def _loaded(variable: bytes, device: torch.device) -> tuning_file.TuningFile:
    return tuning_file.read(os.fsdecode(variable), device, _built_in(device))


def loaded_file(device: torch.device) -> tuning_file.TuningFile | None:
    """A process reads it once, so that an edit cannot change a run midway."""
    variable = environment.tuning_variable()
    return _loaded(variable, device) if variable else None


def tunings(device: torch.device) -> dict[str, Any]:
    variable = environment.tuning_variable()
    return _loaded(variable, device).tunings if variable else _built_in(device)
