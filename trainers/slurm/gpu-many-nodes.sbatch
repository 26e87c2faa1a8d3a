#!/usr/bin/env bash
# Runs `ddp` or `zero` on several nodes, with one task for each GPU. Activate datakit's environment, then:
#
#   sbatch --nodes 4 --ntasks-per-node 8 --gpus-per-node 8 --time 8:00:00 gpu-many-nodes.sbatch ddp --config codeparrot
#
# The data and --out must be on a file system that all nodes share. Five minutes before the time limit the run saves
# and stops. Submitting it again resumes.
#SBATCH --job-name=datakit-train
#SBATCH --exclusive
#SBATCH --signal=TERM@300
#SBATCH --open-mode=append
set -euo pipefail

trainer=${1:?Name the trainer (ddp or zero), and then its flags.}
shift
: "${SLURM_NTASKS_PER_NODE:?Give sbatch --ntasks-per-node, with the number of GPUs in a node.}"
MASTER_ADDR=${MASTER_ADDR:-$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)}
MASTER_PORT=${MASTER_PORT:-$((20000 + SLURM_JOB_ID % 10000))}
export MASTER_ADDR MASTER_PORT

# Slurm starts the ranks itself, so its signal reaches them with no launcher in between.
# shellcheck disable=SC2016
srun --kill-on-bad-exit bash -c '
    export RANK=$SLURM_PROCID LOCAL_RANK=$SLURM_LOCALID WORLD_SIZE=$SLURM_NTASKS LOCAL_WORLD_SIZE=$SLURM_NTASKS_PER_NODE
    exec "$@"' rank "${PYTHON:-python}" -m "datakit.trainers.$trainer" "$@"
