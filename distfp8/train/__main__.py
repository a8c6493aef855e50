"""One rank: `torchrun -m distfp8.train [CONFIG] [key=value ...]`, or the same under plain python."""

import argparse
import signal
import sys

import torch.distributed as dist

from distfp8.train.arguments import parse_config
from distfp8.train.errors import exit_status
from distfp8.train.loop import train
from distfp8.train.preflight import preflight
from distfp8.train.world import join_process_group, launched_ranks


def _run_rank(arguments: list[str]) -> None:
    config = parse_config(arguments)
    corpus = preflight(config, *launched_ranks())
    join_process_group(config)
    train(config, corpus)
    # Only after success: with a peer gone, NCCL can wait here for good.
    dist.destroy_process_group()


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m distfp8.train", description="Runs one training rank.")
    parser.add_argument("arguments", nargs="*", metavar="CONFIG | key=value")
    arguments = parser.parse_args().arguments
    # Python's handler would not run while a collective blocks. The logs are complete after every step.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    return exit_status(lambda: _run_rank(arguments))


if __name__ == "__main__":
    sys.exit(main())
