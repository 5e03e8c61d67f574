#!/bin/bash
# Runs a command once for each GPU of the workers, with spare CPU nodes as servers.
#
#   sbatch gradsum.sbatch gradsum-bert train --resume ...
#   sbatch --nodes=8 --partition=gpu : --nodes=4 --partition=cpu gradsum.sbatch python train.py
#
# Three minutes before the time limit the workers get SIGTERM. Unless they then exit with 0, the job
# is queued again with the same command, which must therefore resume from its checkpoint.
# For a job without servers, delete the last two SBATCH lines.
#
#SBATCH --job-name=gradsum --time=4:00:00 --signal=B:USR1@180 --requeue --open-mode=append
#SBATCH --nodes=4 --gpus-per-node=8 --exclusive --mem=0
#SBATCH hetjob
#SBATCH --nodes=2 --exclusive --mem=0 --no-kill
set -euo pipefail

if [[ $# == 0 || -z ${SLURM_JOB_ID:-} ]]; then
    sed -n '2,9s/^# \{0,1\}//p' "$0" >&2
    exit 2
fi

if [[ -z ${GRADSUM_SECRET:-}${GRADSUM_SECRET_FILE:-} ]]; then
    GRADSUM_SECRET=$(od -An -N32 -tx1 /dev/urandom | tr -d ' \n')
    export GRADSUM_SECRET
fi

# Inside worker 0 the scheduler outlasts every worker, whichever processes Slurm signals.
worker_nodes=${SLURM_JOB_NODELIST_HET_GROUP_0:-$SLURM_JOB_NODELIST}
mapfile -t hosts < <(scontrol show hostnames "$worker_nodes")
export GRADSUM_HOST_SCHEDULER=1 DMLC_PS_ROOT_URI=${hosts[0]}
export DMLC_PS_ROOT_PORT=${DMLC_PS_ROOT_PORT:-$((20000 + SLURM_JOB_ID % 9000))}
export DMLC_NUM_WORKER=${#hosts[@]} DMLC_NUM_SERVER=${SLURM_JOB_NUM_NODES_HET_GROUP_1:-0}
export GRADSUM_STOP_TIMEOUT=${GRADSUM_STOP_TIMEOUT:-150}
unset DMLC_ROLE DMLC_WORKER_ID DMLC_NODE_HOST

# Ranks that outlive a failure are left to report it and to save their work.
on_each_node=(srun --ntasks-per-node=1 --cpu-bind=none --export=ALL --kill-on-bad-exit=0 --wait=0)

# shellcheck disable=SC2317 # the trap calls it
stop_workers() {
    echo "gradsum.sbatch: the time limit is near; stopping the workers" >&2
    out_of_time=true
    squeue --noheader --steps --jobs="$SLURM_JOB_ID" --format='%j %i' |
        awk '$1 == "workers" { print $2 }' | xargs --no-run-if-empty scancel --signal=TERM
}

out_of_time=false
trap stop_workers USR1
trap : TERM # the workers have had it too, and Slurm would kill them if this script ended

if ((DMLC_NUM_SERVER > 0)); then
    "${on_each_node[@]}" --job-name=servers --het-group=1 --no-kill gradsum-server &
    servers=$!
fi
"${on_each_node[@]}" --job-name=workers ${SLURM_HET_SIZE:+--het-group=0} gradsum-worker "$@" &
workers=$!

# A signal cuts a wait short.
while kill -0 "$workers" 2>/dev/null; do wait "$workers" || true; done
status=0
wait "$workers" || status=$?
[[ -z ${servers:-} ]] || timeout 5 tail --pid="$servers" --follow /dev/null || true

if $out_of_time && ((status != 0)); then
    echo "gradsum.sbatch: queueing the job again" >&2
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
