"""Makes the runs that a folder lacks, seed by seed, so that an interrupted command leaves whole pairs."""

import json
import os
import sys
import tempfile
import time
from concurrent.futures import FIRST_COMPLETED, Future, wait
from pathlib import Path

import torch.distributed as dist

from distfp8.train.data.corpus import Corpus
from distfp8.train.model.world import build_world, join_process_group
from distributed.two_ranks import process_pool
from harness.timing import Row
from loss_gaps import training
from loss_gaps.settings import config_of
from loss_gaps.variants import VARIANTS


def file_of(out: Path, name: str, seed: int) -> Path:
    return out / ("-".join([*name.replace(",", "").replace("=", "").split(), f"seed{seed}"]) + ".json")


def finished(out: Path, name: str, seeds: int) -> dict[int, Row]:
    files = {seed: file_of(out, name, seed) for seed in range(seeds)}
    return {seed: json.loads(file.read_text()) for seed, file in files.items() if file.exists()}


def _one_rank(out: Path, name: str, seed: int, settings: list[str], rank: int, store: str) -> None:
    config, variant, started = config_of(name, seed, settings, out), VARIANTS[name], time.process_time()
    for prefix in ("", "LOCAL_"):
        os.environ |= {f"{prefix}RANK": str(rank), f"{prefix}WORLD_SIZE": str(variant.ranks)}
    join_process_group(config, dist.FileStore(store, variant.ranks) if variant.ranks > 1 else None)
    try:
        result = training.run(config, variant, Corpus(config), build_world(config))
        dist.barrier()
    finally:
        dist.destroy_process_group()
    if not rank:
        file, seconds = file_of(out, name, seed), round(time.process_time() - started, 1)
        file.with_suffix(".partial").write_text(json.dumps(result | {"cpu_seconds": seconds}))
        file.with_suffix(".partial").replace(file)
        print(f"seed {seed}, {name}: {result['val_loss']:.4f} ({seconds:.0f} s)", file=sys.stderr, flush=True)


def run_missing(out: Path, names: list[str], seeds: int, settings: list[str], processes: int) -> None:
    """Each process has one thread, because the number of threads changes the order of sums."""
    missing = [(name, n) for n in range(seeds) for name in names if not file_of(out, name, n).exists()]
    running: set[Future[None]] = set()

    def wait_until(at_most: int) -> None:
        while len(running) > at_most:
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                running.remove(future)
                future.result()

    with tempfile.TemporaryDirectory() as stores, process_pool(2) as pool:
        for index, (name, seed) in enumerate(missing):
            ranks = VARIANTS[name].ranks
            wait_until(max(processes - ranks, 0))
            for rank in range(ranks):
                running.add(pool.submit(_one_rank, out, name, seed, settings, rank, f"{stores}/{index}"))
        wait_until(0)
