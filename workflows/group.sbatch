#!/usr/bin/env bash
#SBATCH --job-name=gambas-group
#SBATCH --mem=4G
# The group-level job that submit_study.sh submits. Arguments: BIDS OUT [FLAGS...]
set -euo pipefail
exec gambas-bids "$1" "$2" group "${@:3}"
