"""One rank: `torchrun -m distfp8.train [CONFIG] [key=value ...]`, or the same under plain python."""

import argparse
import contextlib
import gc
import os
import signal
import sys

import torch.distributed as dist

from distfp8.config_files import ConfigError
from distfp8.train.errors import RunFailed, exit_status, naming_lost_contact
from distfp8.train.model.world import join_process_group, launched_ranks
from distfp8.train.preflight import preflight
from distfp8.train.rendezvous import refusal, rendezvous, shared_settings
from distfp8.train.resolve import resolve_config
from distfp8.train.run.loop import train
from distfp8.train.run.stop_request import is_orphaned

# Machines can differ by minutes in how long they take to import torch from a shared disk.
_START_UP_SECONDS = 600
_REFUSAL_SECONDS = 60


def _run_rank(arguments: list[str]) -> None:
    ranks, local_ranks = launched_ranks()
    try:
        config = resolve_config(arguments)
        corpus = preflight(config, ranks, local_ranks)
        settings = shared_settings(config, corpus)
    except ConfigError as error:
        # torchrun ends the ranks of this machine only.
        if ranks > local_ranks:
            with contextlib.suppress(ValueError, RunFailed, dist.DistError):
                rendezvous(refusal(error), _REFUSAL_SECONDS)
        raise
    if is_orphaned():
        raise RunFailed("the launcher ended before training started")
    with naming_lost_contact(config.parallel.timeout):
        store = rendezvous(settings, max(_START_UP_SECONDS, config.parallel.timeout)) if ranks > 1 else None
        join_process_group(config, store)
        train(config, corpus)
    # Only after success: with a peer gone, NCCL can wait here for good.
    dist.destroy_process_group()


def _flushed() -> bool:
    try:
        sys.stdout.flush()
        sys.stderr.flush()
    except OSError:
        return False
    return True


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m distfp8.train", description="Runs one training rank.")
    parser.add_argument("arguments", nargs="*", metavar="CONFIG | key=value")
    arguments = parser.parse_args().arguments
    # Python's handler would not run while a collective blocks. The logs are complete after every step.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    status = exit_status(lambda: _run_rank(arguments))
    # Python's own exit waits for the collectives in flight, and fails if its output cannot be written.
    if not _flushed() or status:
        os._exit(status)


if __name__ == "__main__":
    gc.freeze()  # Each full collection would stall a step while it walks through all that torch imported.
    main()
