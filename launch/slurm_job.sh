#!/usr/bin/env bash
# The job that slurm.sh submits: runs its arguments on every task.
set -euo pipefail

out_of_time=false
# USR1 warns of the time limit. scancel passes the signal to the tasks, and not to this script.
trap 'out_of_time=true; scancel --signal=TERM "$SLURM_JOB_ID"' USR1
# On preemption the tasks get SIGTERM too, and Slurm requeues the job itself. Let them save.
trap : TERM

# From Slurm 22.05, srun does not inherit --cpus-per-task from the job, and reads this instead.
[[ -z ${SLURM_CPUS_PER_TASK-} ]] || export SRUN_CPUS_PER_TASK=$SLURM_CPUS_PER_TASK

srun --kill-on-bad-exit=1 "$@" &
while kill -0 $! 2>/dev/null; do wait $! || true; done
wait $!
if $out_of_time; then
  scontrol requeue "$SLURM_JOB_ID"
fi
