#!/usr/bin/env bash
# Submit from the checkout, with distfp8's environment active. Options given to sbatch replace those below.
#   sbatch --nodes 4 launch/slurm.sbatch [CONFIG] [key=value ...]
#SBATCH --job-name=distfp8
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
# The trainer saves on SIGTERM, which this sends three minutes before the time limit.
#SBATCH --signal=TERM@180
set -euo pipefail

hosts=$(scontrol show hostnames "$SLURM_JOB_NODELIST")
export MASTER_ADDR=${MASTER_ADDR:-${hosts%%$'\n'*}}
# Jobs that share a machine get different ports.
export MASTER_PORT=${MASTER_PORT:-$((20000 + SLURM_JOB_ID % 10000))}
export NNODES=$SLURM_JOB_NUM_NODES
export NPROC=${NPROC:-${SLURM_GPUS_ON_NODE:?the job has no GPUs; set NPROC to run CPU ranks}}

# Slurm runs a copy of this file, so multinode.sh is found from the folder of submission.
exec srun --kill-on-bad-exit=1 --cpus-per-task="$SLURM_CPUS_ON_NODE" \
    bash -c 'NODE_RANK=$SLURM_NODEID exec "$0" "$@"' "$SLURM_SUBMIT_DIR/launch/multinode.sh" "$@"
