#!/usr/bin/env bash
# Run once on every machine, with the same arguments and its own NODE_RANK:
#   NNODES=2 NPROC=8 NODE_RANK=0 MASTER_ADDR=node0 launch/multinode.sh [CONFIG] [key=value ...]
# MODULE=my.module starts that program in place of the trainer.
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

# Seconds to save in after SIGTERM. torchrun's default is 30, which torch 2.11 cannot change.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=${TORCH_ELASTIC_SHUTDOWN_TIMEOUT:-600}
# After a time-out, exit at once. torchrun's default first aborts NCCL's communicators, which can hang.
export TORCH_NCCL_ASYNC_ERROR_HANDLING=${TORCH_NCCL_ASYNC_ERROR_HANDLING:-3}

# torchrun would catch SIGHUP even under nohup, which shows here as a trap.
signals=SIGTERM,SIGINT,SIGQUIT
[[ $(trap -p HUP) ]] || signals+=,SIGHUP

python=${PYTHON:-python3}
module=${MODULE:-distfp8.train}
if [[ $module == distfp8.train ]]; then
    "$python" -m distfp8.train.preflight "$NNODES" "$NPROC" "$@"
fi
# torchrun reads each argument as a template, so a $ is doubled.
exec "$python" -m torch.distributed.run \
    --nnodes "$NNODES" --nproc-per-node "$NPROC" --node-rank "$NODE_RANK" \
    --master-addr "$MASTER_ADDR" --master-port "$MASTER_PORT" --signals-to-handle "$signals" \
    --module "$module" "${@//\$/\$\$}"
