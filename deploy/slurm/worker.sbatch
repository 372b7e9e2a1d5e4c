#!/usr/bin/env bash
# One allocation's workers: one for each GPU, or one on the CPUs. See docs/deploy.md.
# Usage: sbatch [SBATCH OPTIONS] worker.sbatch [WORKER OPTIONS]
#
#SBATCH --job-name=quarry-worker
#SBATCH --nodes=1
#SBATCH --ntasks=1
#SBATCH --cpus-per-task=8
#SBATCH --time=4:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@120
set -euo pipefail

options=("$@")
# Adds an option unless the caller gave it.
default() { [[ " ${options[*]}" == *" $1"[\ =]* ]] || options+=("$1" "$2"); }

devices=(cpu)
for ((gpu = 0; gpu < ${SLURM_GPUS_ON_NODE:-0}; gpu++)); do devices[gpu]=cuda:$gpu; done

threads=$((SLURM_CPUS_ON_NODE / ${#devices[@]}))
default --threads $((threads > 0 ? threads : 1))
default --idle-exit 300
# Not every site enforces memory through a control group, where the worker would find it.
mebibytes=${SLURM_MEM_PER_NODE:-$((${SLURM_MEM_PER_CPU:-0} * SLURM_CPUS_ON_NODE))}
((mebibytes == 0)) || default --memory $((mebibytes / ${#devices[@]}))MiB

cache=$(mktemp -d "${QUARRY_SCRATCH:-${TMPDIR:-/tmp}}/quarry-$SLURM_JOB_ID.XXXXXX")
trap 'rm -rf "$cache"' EXIT

# On cancellation, preemption or a requeue, Slurm sends SIGTERM to the workers too, and decides what
# follows. SIGUSR1 comes here alone, and warns of the time limit, at which Slurm would not requeue.
stopped_by=
drain() { jobs -pr | xargs -r kill -TERM 2>/dev/null || true; }
trap 'stopped_by=TERM' TERM
trap '[[ $stopped_by ]] || { stopped_by=USR1 && drain; }' USR1

# Not through srun, which answers SIGTERM by killing its tasks at once.
workers=()
for device in "${devices[@]}"; do
  "${QUARRY_PROGRAM:-quarry}" worker --device "$device" --cache "$cache/${device/:/-}" \
    "${options[@]}" &
  workers+=($!)
done
[[ -z $stopped_by ]] || drain # The signal came while they started.

status=0
for worker in "${workers[@]}"; do
  # A signal ends `wait` early.
  while kill -0 "$worker" 2>/dev/null; do wait "$worker" || true; done
  wait "$worker" || status=$?
done

if [[ $stopped_by == USR1 ]]; then
  echo "the time limit is near: requeueing"
  rm -rf "$cache"
  job=$SLURM_JOB_ID
  # The id of an array's last task is also that of the whole array.
  [[ -z ${SLURM_ARRAY_JOB_ID:-} ]] || job=${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID
  scontrol requeue "$job"
fi
exit "$status"
