#!/usr/bin/env bash
# Run a study on Slurm: one array task per subject, then a group-level job.
#   workflows/submit_study.sh BIDS OUT [FLAGS OF gambas-bids...]
# Slurm's SBATCH_* environment variables set the partition, account and time limit.
set -euo pipefail
[ $# -ge 2 ] || { echo "usage: $0 BIDS OUT [FLAGS...]" >&2; exit 64; }
here=$(dirname "$(realpath "$0")")
bids=$(realpath "$1")
out=$(realpath -m "$2")
shift 2
# Slurm's default MaxArraySize is 1001, so the highest index is 1000.
array_size=${ARRAY_SIZE:-1000}
[[ $array_size =~ ^[1-9][0-9]*$ ]] || { echo "ARRAY_SIZE=$array_size: give a whole number above 0." >&2; exit 64; }

# Each level refuses the options of another, so each gets its own, with their values.
participant_options=()
group_options=()
levels=participant
for argument in "$@"; do
  case ${argument%%=*} in
    --group-by) levels=group ;;
    --session[-_]label | --bids-filter-file | --age-unit | --high-field-dir | --pairs | --max-pair-gap) levels=both ;;
    -*) levels=participant ;;
  esac
  [ "$levels" = group ] || participant_options+=("$argument")
  [ "$levels" = participant ] || group_options+=("$argument")
done

shopt -s nullglob
subjects=("$bids"/sub-*/)
[ ${#subjects[@]} -gt 0 ] || { echo "$bids: has no sub-* directory. Give the root of a BIDS dataset." >&2; exit 16; }

logs=$out/records/slurm
mkdir -p "$logs"
dependency=afterany  # not afterok, because the group report lists the failed scans
for ((start = 0; start < ${#subjects[@]}; start += array_size)); do
  array_subjects=("${subjects[@]:start:array_size}")
  # Snapshot the subject list, so that array indices stay valid if subjects are added later.
  list=$(mktemp "$logs/subjects-XXXXXX")
  basename -a "${array_subjects[@]}" >"$list"
  array=$(sbatch --parsable --array="1-${#array_subjects[@]}" --cpus-per-task="${CPUS:-2}" --mem="${MEMORY:-8G}" \
    --output="$logs/%A_%a.log" "$here/participant.sbatch" "$list" "$bids" "$out" "${participant_options[@]}")
  dependency+=:${array%%;*}
done
sbatch --dependency="$dependency" --output="$logs/group-%j.log" "$here/group.sbatch" "$bids" "$out" "${group_options[@]}"
