#!/usr/bin/env bash
# Lends an allocation's nodes to a coordinator that runs outside it, so that jobs outlive the allocation.
#
#   export MUSTER_ADDR=head:7470
#   sbatch --nodes 4 --gpus-per-node 8 --time 24:00:00 workers.sbatch TLS_HOSTS TOKEN_FILE [WORKER_FLAG]...
#
# TLS_HOSTS has a folder for each node's name, as in DIR/hosts of `muster tls`. Every node must reach it, the worker
# token and muster-worker, which is taken from the PATH.
#
#SBATCH --job-name=muster
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --mem=0
# A lost node must not end the allocation.
#SBATCH --no-kill
set -euo pipefail

if (($# < 2)) || [[ -z ${MUSTER_ADDR:-} ]]; then
  echo "usage: MUSTER_ADDR=HOST:PORT sbatch workers.sbatch TLS_HOSTS TOKEN_FILE [WORKER_FLAG]..." >&2
  exit 2
fi

# At the time limit Slurm signals every process at once, ranks included. So each worker alone is told to leave this
# many seconds earlier, and stops its ranks at a step boundary. Slurm gives the end time from version 23.02 on.
export MUSTER_LEAVE_SECONDS=${MUSTER_LEAVE_SECONDS:-600}
if [[ -n ${SLURM_JOB_END_TIME:-} ]] && ((SLURM_JOB_END_TIME - $(date +%s) <= MUSTER_LEAVE_SECONDS)); then
  echo "The allocation has under $MUSTER_LEAVE_SECONDS s left; raise --time, or lower MUSTER_LEAVE_SECONDS." >&2
  exit 2
fi

run_worker() {
  local seconds=0 # No limit.
  if [[ -n ${SLURM_JOB_END_TIME:-} ]]; then
    seconds=$((SLURM_JOB_END_TIME - MUSTER_LEAVE_SECONDS - $(date +%s)))
    ((seconds > 0)) || seconds=1
  fi
  exec timeout --foreground --preserve-status "$seconds" muster-worker --name "$SLURMD_NODENAME" \
    --tls-dir "$1/$SLURMD_NODENAME" --token-file "$2" --label "slurm-job=$SLURM_JOB_ID" "${@:3}"
}

srun --ntasks-per-node=1 --cpu-bind=none --no-kill --kill-on-bad-exit=0 --wait=0 --label \
  bash -c "$(declare -f run_worker); run_worker \"\$@\"" muster-worker "$@"
