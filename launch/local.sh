#!/usr/bin/env bash
# Trains on this machine: TP=2 with sequence parallelism, or one rank if there is a single GPU.
#   launch/local.sh [--nproc N] [CONFIG] [key=value ...]
set -euo pipefail

exec "${PYTHON:-python3}" -m distfp8 train --prefer-tp 2 "$@"
