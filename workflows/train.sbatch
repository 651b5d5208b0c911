#!/usr/bin/env bash
#SBATCH --job-name=gambas-train
#SBATCH --nodes=1
#SBATCH --requeue
#SBATCH --signal=B:USR1@120
#SBATCH --open-mode=append
# Train on every GPU of one node, requeueing the job before each time limit:
#   sbatch --gpus=4 --cpus-per-task=16 --mem=64G --time=24:00:00 workflows/train.sbatch BIDS OUT [FLAGS...]
set -euo pipefail
[ $# -ge 2 ] || { echo "usage: sbatch [OPTIONS] train.sbatch BIDS OUT [FLAGS...]" >&2; exit 64; }

gambas-bids "$1" "$2" train --ranks "${RANKS:-${SLURM_GPUS_ON_NODE:-1}}" "${@:3}" &
launcher=$!

# On SIGTERM the ranks save a checkpoint, from which the requeued job resumes.
save_and_requeue() {
  kill -TERM "$launcher"
  wait "$launcher" || true
  scontrol requeue "$SLURM_JOB_ID"
}
trap save_and_requeue USR1
wait "$launcher"
