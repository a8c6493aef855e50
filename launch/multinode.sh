#!/usr/bin/env bash
# Run once on every machine, with the same arguments and its own NODE_RANK:
#   NNODES=2 NPROC=8 NODE_RANK=0 MASTER_ADDR=node0 launch/multinode.sh [CONFIG] [key=value ...]
set -euo pipefail

need_number() {
    if [[ ! ${!1:-} =~ ^(0|[1-9][0-9]*)$ ]] || ((${!1} < $2)); then
        echo "multinode.sh: set $1 to $3" >&2
        exit 2
    fi
}

MASTER_PORT=${MASTER_PORT:-29500}
need_number NNODES 1 "the number of machines"
need_number NPROC 1 "the number of ranks on each machine"
need_number NODE_RANK 0 "the number of this machine, from 0"
need_number MASTER_PORT 1 "a free port on machine 0"
if ((NODE_RANK >= NNODES)); then
    echo "multinode.sh: NODE_RANK=$NODE_RANK must be below NNODES=$NNODES" >&2
    exit 2
fi
if [[ -z ${MASTER_ADDR:-} ]]; then
    echo "multinode.sh: set MASTER_ADDR to the address of machine 0" >&2
    exit 2
fi

python=${PYTHON:-python3}
"$python" -m distfp8.train.preflight "$NNODES" "$NPROC" "$@"
exec "$python" -m torch.distributed.run \
    --nnodes "$NNODES" --nproc-per-node "$NPROC" --node-rank "$NODE_RANK" \
    --master-addr "$MASTER_ADDR" --master-port "$MASTER_PORT" \
    --module distfp8.train "$@"
