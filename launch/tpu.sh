#!/usr/bin/env bash
# Runs a flagfile on every worker of a TPU pod.
#
#   TPU=NAME ZONE=ZONE launch/tpu.sh [--dry_run] create | install | delete
#   TPU=NAME ZONE=ZONE launch/tpu.sh [--dry_run] run | all  COMMAND FLAGFILE --out=gs://... [--flag=value ...]
#
# `all` creates, installs, runs, and deletes the pod whether or not the run succeeds.
# Optional: PROJECT, ACCELERATOR (v5litepod-16), RUNTIME (v2-alpha-tpuv5-lite), SPOT=1, and HF_TOKEN,
# which `install` copies to the workers.
set -euo pipefail
# shellcheck source=launch/common.sh
source "$(dirname "$0")/common.sh"
[[ $# -gt 0 && -n ${TPU:-} && -n ${ZONE:-} ]] || usage
[[ $TPU =~ ^[a-z][-a-z0-9]*$ ]] || refuse "TPU must be lowercase letters, digits and hyphens."

root=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

tpu_vm() {
    perform gcloud compute tpus tpu-vm "$@" --zone="$ZONE" ${PROJECT:+"--project=$PROJECT"}
}

on_workers() {
    tpu_vm ssh "$TPU" --worker=all --command="$1"
}

to_workers() {
    tpu_vm scp "$scratch/$1" "$TPU:$1" --worker=all
}

create() {
    tpu_vm create "$TPU" --accelerator-type="${ACCELERATOR:-v5litepod-16}" \
        --version="${RUNTIME:-v2-alpha-tpuv5-lite}" \
        --scopes=https://www.googleapis.com/auth/cloud-platform ${SPOT:+--spot}
}

install() {
    # The token travels as a file, so that no command line or log shows it.
    (umask 077 && printf '%s' "${HF_TOKEN:-}" >"$scratch/token")
    tar -czf "$scratch/langdims.tgz" --exclude=__pycache__ -C "$scratch" token \
        -C "$root" langdims_jax experiments setup.cfg pyproject.toml README.md .python-version
    to_workers langdims.tgz
    # PyTorch reads the default mT5, which has no safetensors.
    # uv fetches the Python that .python-version names, since the images' own is older.
    on_workers "rm -rf langdims && mkdir -m 700 langdims && tar -xzf langdims.tgz -C langdims \
&& rm langdims.tgz && cd langdims && python3 -m pip install --quiet --user uv \
&& python3 -m uv venv --quiet && python3 -m uv pip install --quiet -p .venv --torch-backend=cpu \
'.[tpu,pytorch]'"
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
    cp -- "$2" "$scratch/job.flags"
    to_workers job.flags
    on_workers "cd langdims && HF_TOKEN_PATH=\$PWD/token $(quoted .venv/bin/langdims "$1" \
        --flagfile=../job.flags "${@:3}" --distributed)"
}

delete() {
    tpu_vm delete "$TPU" --quiet
}

case $1 in
create | install | delete) "$1" ;;
run) check_job "${@:2}" && "$@" ;;
all)
    check_job "${@:2}"
    create
    trap 'rm -rf "$scratch"; delete' EXIT # only now: a pod that was there before is not ours
    install
    run "${@:2}"
    ;;
*) usage ;;
esac
