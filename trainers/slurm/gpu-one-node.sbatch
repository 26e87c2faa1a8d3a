#!/usr/bin/env bash
# Runs `ddp` or `zero` on the GPUs of one node. Activate datakit's environment, then:
#
#   sbatch --gpus-per-node 8 --time 8:00:00 gpu-one-node.sbatch ddp --config codeparrot
#
# Five minutes before the time limit the run saves and stops. Submitting it again resumes.
#SBATCH --job-name=datakit-train
#SBATCH --nodes=1
#SBATCH --ntasks=1
#SBATCH --exclusive
#SBATCH --signal=B:TERM@300
#SBATCH --open-mode=append
set -euo pipefail

trainer=${1:?Name the trainer (ddp or zero), and then its flags.}
shift
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=280 # torchrun would otherwise kill ranks that take over 30 seconds to save.

exec "${PYTHON:-python}" -m torch.distributed.run \
    --nproc-per-node "${RANKS:-${SLURM_GPUS_ON_NODE:-1}}" \
    --master-addr 127.0.0.1 --master-port "${MASTER_PORT:-$((20000 + SLURM_JOB_ID % 10000))}" \
    -m "datakit.trainers.$trainer" "$@"
