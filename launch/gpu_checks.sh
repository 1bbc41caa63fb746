#!/usr/bin/env bash
# On a machine with one GPU: the benchmarks, on random weights of real shapes, and the numerical
# tests. It needs the test and benchmark extras, no network, 80 GB of GPU memory and 20 GB of
# temporary disk. With --small it runs on a CPU, at toy sizes.
#
#   launch/gpu_checks.sh [--dry_run] [--small] [PART...]
#
# The parts, most valuable first: llama3, llama2, sweep, typology, finetune, tests. By default all run.
set -euo pipefail
# shellcheck source=launch/common.sh
source "$(dirname "$0")/common.sh"
cd "$(dirname "$0")/.."

if [[ ${1:-} == --small ]]; then
    shift
    dtype=float32 workers=2 tests=(-k llama2)
    llama3=(--shape=tiny --prompts=16 --peer_batch_sizes=16 --continuous_rows=16 --steps=1x128)
    llama2=("${llama3[@]}") sweep=(--shape=tiny --prompts=16 "--layers=2,3" --peer_batch_sizes=48)
    encoder=(--sentences=400 --languages=2 --encoder_layers=1) t5=(--shape=tiny --steps=2 --texts=4)
else
    dtype=bfloat16 workers=8 tests=()
    llama3=(--shape=llama-3-8b --prompts=2048 --peer_batch_sizes=1024 --continuous_rows=256)
    llama2=(--shape=llama-2-7b --prompts=2048 --peer_batch_sizes=256 --continuous_rows=256)
    sweep=(--shape=llama-2-7b "--layers=17,19,21,23" --peer_batch_sizes=288)
    encoder=() t5=(--steps=30)
fi

export HF_HUB_OFFLINE=1
benchmark() {
    perform python3 "experiments/benchmarks/$1.py" --dtype="$dtype" "${@:2}"
}

(($#)) || set -- llama3 llama2 sweep typology finetune tests
for part; do
    case $part in
    llama3) benchmark generation "${llama3[@]}" --repeats=2 --parts=batch,cost,bandwidth ;;
    llama2) benchmark generation "${llama2[@]}" --repeats=2 --parts=batch,bandwidth ;;
    sweep) benchmark sweep "${sweep[@]}" --repeats=2 --parts=speed --sample=0 ;;
    typology)
        benchmark typology --synthetic "${encoder[@]}" --repeats=2 --peer_batch_sizes=256 \
            --svcca_peers=torch_eigh --parts=embed,svcca
        ;;
    finetune) benchmark finetune --synthetic "${t5[@]}" --beams=4 --peer_rows=256 ;;
    tests)
        XLA_FLAGS='' XLA_PYTHON_CLIENT_PREALLOCATE=false perform python3 -m pytest -q --dist=load \
            --numprocesses="$workers" "${tests[@]}" tests/models/{decoder,encoder}/test_parity.py \
            tests/runtime tests/steering/test_edits.py tests/typology/test_svcca.py tests/finetune/test_t5.py
        ;;
    *) usage ;;
    esac
done
