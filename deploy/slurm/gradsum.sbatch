#!/bin/bash
# Runs a command once for each GPU of the workers, with spare CPU nodes as servers.
#
#   sbatch gradsum.sbatch gradsum-bert train --resume ...
#   sbatch --nodes=8 --partition=gpu : --nodes=4 --partition=cpu gradsum.sbatch python train.py
#   GRADSUM_MIN_WORKERS=2 sbatch gradsum.sbatch ...      goes on after a loss, and replaces workers
#
# Three minutes before the time limit the workers get SIGTERM. Unless they then exit with 0, the job
# is queued again with the same command, which must therefore resume from its checkpoint. It is also
# queued again if it fails after the loss of a node.
# For a job without servers, delete the last two SBATCH lines.
#
#SBATCH --job-name=gradsum --time=4:00:00 --signal=B:USR1@180 --requeue --open-mode=append
#SBATCH --nodes=4 --gpus-per-node=8 --exclusive --mem=0 --no-kill
#SBATCH hetjob
#SBATCH --nodes=2 --exclusive --mem=0 --no-kill
set -euo pipefail

if [[ $# == 0 || -z ${SLURM_JOB_ID:-} ]]; then
    sed -n '2,11s/^# \{0,1\}//p' "$0" >&2
    exit 2
fi

if [[ -z ${GRADSUM_SECRET:-}${GRADSUM_SECRET_FILE:-} ]]; then
    GRADSUM_SECRET=$(od -An -N32 -tx1 /dev/urandom | tr -d ' \n')
    export GRADSUM_SECRET
fi

worker_nodes=${SLURM_JOB_NODELIST_HET_GROUP_0:-$SLURM_JOB_NODELIST}
mapfile -t hosts < <(scontrol show hostnames "$worker_nodes")
port=${DMLC_PS_ROOT_PORT:-$((20000 + SLURM_JOB_ID % 9000))}
export GRADSUM_STOP_TIMEOUT=${GRADSUM_STOP_TIMEOUT:-150}

# Ranks that outlive a failure are left to report it and to save their work.
on_each_node=(srun --ntasks-per-node=1 --cpu-bind=none --export=ALL --kill-on-bad-exit=0 --wait=0)

start_steps() {
    # Inside worker 0 the scheduler outlasts every worker, whichever processes Slurm signals.
    export GRADSUM_HOST_SCHEDULER=1 DMLC_PS_ROOT_URI=${hosts[0]} DMLC_PS_ROOT_PORT=$port
    export DMLC_NUM_WORKER=${#hosts[@]} DMLC_NUM_SERVER=${SLURM_JOB_NUM_NODES_HET_GROUP_1:-0}
    unset DMLC_ROLE DMLC_WORKER_ID DMLC_NODE_HOST
    if ((DMLC_NUM_SERVER > 0)); then
        "${on_each_node[@]}" --job-name=servers --het-group=1 --no-kill gradsum-server &
        servers=$!
    fi
    "${on_each_node[@]}" --job-name=workers ${SLURM_HET_SIZE:+--het-group=0} gradsum-worker "$@" &
    workers=$!
}

# `gradsum run` makes a step for each node, with srun in place of ssh, and makes lost ones again.
# Slurm's SIGTERM must not end the scheduler while the workers save. They heed it all the same.
start_elastic_steps() {
    local spare=${SLURM_JOB_NODELIST_HET_GROUP_1:-} step
    # shellcheck disable=SC2016 # for the step's own shell
    step='case " $0 " in *" $1 "*) group=0 ;; *) group=1 ;; esac
        exec '"${on_each_node[*]}"' --nodelist="$1" --nodes=1 --ntasks=1 --overlap --mpi=none \
            --quiet --job-name=gradsum ${SLURM_HET_SIZE:+--het-group=$group} \
            sh -c "trap \"\" TERM; unset SLURM_STEP_NUM_TASKS; $2"'
    gradsum run --worker-hostfile <(printf '%s\n' "${hosts[@]}") \
        --server-hostfile <([[ -z $spare ]] || scontrol show hostnames "$spare") \
        --scheduler-port "$port" --ssh "sh -c '$step' '${hosts[*]}'" -- "$@" &
    workers=$! launcher=$!
}

# shellcheck disable=SC2317 # the trap calls it
stop_workers() {
    echo "gradsum.sbatch: the time limit is near; stopping the workers" >&2
    out_of_time=true
    [[ -z ${launcher:-} ]] || kill "$launcher" || true
    squeue --noheader --steps --jobs="$SLURM_JOB_ID" --format='%j %i' |
        awk '$1 == "workers" { print $2 }' | xargs --no-run-if-empty scancel --signal=TERM
}

# With --no-kill, Slurm takes a failed node out of the job, and leaves the rest to this script.
list_nodes() { squeue --noheader --jobs="$SLURM_JOB_ID" --format=%N; }
has_lost_a_node() { ! $was_cancelled && now=$(list_nodes) && [[ $now != "$nodes_at_first" ]]; }

out_of_time=false was_cancelled=false nodes_at_first=$(list_nodes)
trap stop_workers USR1
# The workers have had it too, and Slurm would kill them if this script ended.
trap 'was_cancelled=true; [[ -z ${launcher:-} ]] || kill "$launcher" || true' TERM

if [[ -n ${GRADSUM_MIN_WORKERS:-} ]]; then start_elastic_steps "$@"; else start_steps "$@"; fi

# A signal cuts a wait short.
while kill -0 "$workers" 2>/dev/null; do wait "$workers" || true; done
status=0
wait "$workers" || status=$?
[[ -z ${servers:-} ]] || timeout 5 tail --pid="$servers" --follow /dev/null || true

if ((status != 0)) && { $out_of_time || has_lost_a_node; }; then
    echo "gradsum.sbatch: queueing the job again" >&2
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
