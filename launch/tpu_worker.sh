#!/usr/bin/env bash
# What tpu.sh runs in each worker's home folder. A step outlives its connection, and runs only once,
# however often it is asked for.
#
#   tpu_worker.sh step ID install | step ID run COMMAND [--flag=value ...] | status | logs
set -euo pipefail
steps=$PWD/langdims-steps
mkdir -p "$steps"

install() {
    rm -rf langdims && mkdir -m 700 langdims
    tar -xzf langdims.tgz -C langdims && rm langdims.tgz
    cd langdims
    python3 -m pip install --quiet --user uv
    python3 -m uv venv --quiet # with the Python that .python-version names; the images' is older
    # PyTorch reads the default mT5, which has no safetensors.
    python3 -m uv pip install --quiet -p .venv --torch-backend=cpu '.[tpu,pytorch]'
}

run() {
    # Downloads go to memory, of which a worker has more than it has disk.
    local cache=$PWD/langdims-cache
    mkdir -p "$cache"
    mountpoint -q "$cache" || sudo mount -t tmpfs -o "size=80%,mode=700,uid=$UID" tmpfs "$cache"
    cd langdims
    HF_HOME=$cache/hub LANGDIMS_CACHE=$cache/langdims HF_TOKEN_PATH=$PWD/token \
        .venv/bin/langdims "$1" --flagfile=../job.flags "${@:2}" --distributed
}

carry_out() {
    local step=$steps/$1
    exec 8>"$step.lock" 9>"$steps/busy.lock"
    flock 8
    [[ ! -e $step.log ]] || return 0
    exec >"$step.log" 2>&1
    set +e
    if flock -w 2 9; then
        echo "$1" >"$steps/latest"
        (set -e && "${@:2}")
    else
        echo "Another job is running on this pod. Follow it with status and logs."
        (exit 2)
    fi
    echo $? >"$step.draft"
    mv "$step.draft" "$step.status"
}

report() {
    local step=$steps/$1 state=running
    if [[ ! -e $step.log ]]; then
        state=absent
    elif flock -n "$step.lock" true || [[ -e $step.status ]]; then
        state="ended $(cat "$step.status" 2>/dev/null || echo lost)"
    fi
    echo "$HOSTNAME: $state"
}

latest() {
    cat "$steps/latest" 2>/dev/null || echo none
}

case $1 in
step)
    [[ -e $steps/$2.log ]] || setsid -f bash "$0" carry_out "${@:2}" </dev/null >/dev/null 2>&1
    report "$2"
    ;;
carry_out) "$@" ;;
status) report "$(latest)" ;;
logs) tail -n 100 "$steps/${2:-$(latest)}.log" | sed "s/^/$HOSTNAME: /" ;;
esac
