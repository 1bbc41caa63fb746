#!/usr/bin/env bash
# Runs a flagfile on every worker of a TPU pod, which it gets as a queued resource.
#
#   TPU=NAME ZONE=ZONE launch/tpu.sh [--dry_run] create | install | status | logs | delete
#   TPU=NAME ZONE=ZONE launch/tpu.sh [--dry_run] run | all  COMMAND FLAGFILE --out=gs://... [--flag=value ...]
#
# `all` creates, installs and runs, begins again after a pre-emption, and deletes the pod once the
# job has ended or on Ctrl-C. If the connection is lost, the job goes on and the pod stays.
# Optional: PROJECT, ACCELERATOR (v5litepod-16), RUNTIME (v2-alpha-tpuv5-lite), SPOT=1, ATTEMPTS (10),
# POLL_SECONDS (30), and HF_TOKEN, which `install` copies to the workers.
set -euo pipefail
# shellcheck source=launch/common.sh
source "$(dirname "$0")/common.sh"
[[ $# -gt 0 && -n ${TPU:-} && -n ${ZONE:-} ]] || usage
[[ $TPU =~ ^[a-z][-a-z0-9]*$ ]] || refuse "TPU must be lowercase letters, digits and hyphens."

readonly PREEMPTED=143 UNREACHABLE=75 TRIES=60
root=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

tpus() {
    perform gcloud compute tpus "$@" --zone="$ZONE" ${PROJECT:+"--project=$PROJECT"}
}

on_workers() {
    tpus tpu-vm ssh "$TPU" --worker=all --command="$(quoted bash tpu_worker.sh "$@")"
}

pause() {
    sleep "${POLL_SECONDS:-30}"
}

state() {
    tpus queued-resources describe "$TPU" --format='value(state.state)'
}

is_gone() {
    [[ $(state 2>/dev/null) =~ ^(SUSPENDING|SUSPENDED|FAILED)$ ]]
}

# Prints what a command printed once it has reached every worker.
persist() {
    local try output
    for ((try = 0; try < TRIES; try++)); do
        output=$("$@") && printf '%s\n' "$output" && return
        is_gone && return "$PREEMPTED"
        pause
    done
    return "$UNREACHABLE"
}

send() {
    persist tpus tpu-vm scp "$@" "$TPU:" --worker=all
}

# Has every worker carry out a step, and returns the highest of their statuses.
step() {
    local id states highest
    id=$(date +%Y%m%d-%H%M%S)-$RANDOM
    $dry_run && on_workers step "$id" "$@" && return
    while true; do
        states=$(persist on_workers step "$id" "$@") || return
        grep -qE ': (running|absent)$' <<<"$states" || break
        pause
    done
    on_workers logs "$id" || true
    grep -qE ": ended ($PREEMPTED|lost)$" <<<"$states" && return "$PREEMPTED"
    highest=$(sed -n 's/.*: ended //p' <<<"$states" | sort -n | tail -n 1)
    [[ $highest != 0 ]] && is_gone && return "$PREEMPTED"
    return "${highest:-1}"
}

request() {
    tpus queued-resources create "$TPU" --node-id="$TPU" \
        --accelerator-type="${ACCELERATOR:-v5litepod-16}" \
        --runtime-version="${RUNTIME:-v2-alpha-tpuv5-lite}" \
        --scopes=https://www.googleapis.com/auth/cloud-platform ${SPOT:+--spot}
}

await_pod() {
    while ! $dry_run; do
        case $(state) in
        ACTIVE) break ;;
        SUSPENDING | SUSPENDED) return "$PREEMPTED" ;;
        FAILED) echo "The request for $TPU failed." >&2 && return 1 ;;
        esac
        pause
    done
}

create() {
    request && await_pod
}

install() {
    # The token travels as a file, so that no command line or log shows it.
    (
        umask 077 && printf '%s' "${HF_TOKEN:-}" >"$scratch/token" &&
            tar -czf "$scratch/langdims.tgz" --exclude=__pycache__ -C "$scratch" token -C "$root" \
                langdims_jax experiments setup.cfg pyproject.toml README.md .python-version
    ) && send "$scratch/langdims.tgz" "$root/launch/tpu_worker.sh" && step install
}

check_job() {
    [[ $# -ge 2 && -f $2 ]] || refuse "Give a command and a flagfile that exists."
    local flag out=
    for flag in "${@:3}"; do
        [[ $flag != --out=* ]] || out=$flag
    done
    [[ $out == --out=gs://* ]] || refuse "Give --out=gs://..., since a pod's disks go with it."
}

run() {
    cp -- "$2" "$scratch/job.flags" && send "$scratch/job.flags" || return
    may_be_running=true
    step run "$1" "${@:3}"
}

status() {
    state
    on_workers status
}

logs() {
    on_workers logs
}

delete() {
    local try
    for ((try = 0; try < TRIES; try++)); do
        tpus queued-resources delete "$TPU" --force --quiet && return
        # It is refused while the pod is being made or removed.
        [[ $(state) =~ ^(CREATING|PROVISIONING|SUSPEND) ]] || break
        pause
    done
    echo "$TPU could not be deleted, and may still be billed." >&2
    return 1
}

all() {
    local attempt outcome
    for ((attempt = 1; ; attempt++)); do
        request # if that fails, a pod of this name is not ours to delete
        trap 'delete; exit 130' INT
        may_be_running=false outcome=0
        await_pod && install && run "$@" || outcome=$?
        if [[ $outcome == "$UNREACHABLE" ]] && $may_be_running; then
            echo "$TPU cannot be reached, and its job goes on. Use status, logs and delete." >&2
            return "$outcome"
        fi
        delete
        trap - INT
        [[ $outcome == "$PREEMPTED" && $attempt -lt ${ATTEMPTS:-10} ]] || return "$outcome"
        echo "$TPU was pre-empted. The job resumes on a new pod." >&2
    done
}

case $1 in
create | install | status | logs | delete) "$1" ;;
run | all) check_job "${@:2}" && "$@" ;;
*) usage ;;
esac
