#!/usr/bin/env bash
#SBATCH --job-name=gambas-participant
#SBATCH --requeue
# The array task that submit_study.sh submits for each subject.
# Arguments: SUBJECT_LIST BIDS OUT [FLAGS...]
set -euo pipefail
subject=$(sed -n "${SLURM_ARRAY_TASK_ID}p" "$1")
exec gambas-bids "$2" "$3" participant "${@:4}" --participant-label "$subject"
