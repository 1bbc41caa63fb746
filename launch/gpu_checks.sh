#!/usr/bin/env bash
# On a machine with one GPU: the numerical tests, then every benchmark, on random weights of the
# shapes of Llama-2-7B, mBERT and mT5-small. It needs the test and benchmark extras, no network,
# 50 GB of GPU memory and 20 GB of temporary disk. With --small it runs on a CPU, at toy sizes.
#
#   launch/gpu_checks.sh [--dry_run] [--small]
set -euo pipefail
# shellcheck source=launch/common.sh
source "$(dirname "$0")/common.sh"
cd "$(dirname "$0")/.."

case ${1:-} in
"")
    both=(--dtype=bfloat16) workers=8 tests=()
    decoder=(--shape=llama-2-7b) generation=(--peer_batch_sizes=256)
    sweep=("--layers=17,19,21,23" --peer_batch_sizes=288) encoder=() t5=(--steps=30)
    ;;
--small)
    both=(--dtype=float32) workers=2 tests=(-k "llama2 or fused")
    decoder=(--shape=tiny --prompts=16) generation=(--peer_batch_sizes=16)
    sweep=("--layers=2,3" --peer_batch_sizes=48)
    encoder=(--sentences=400 --languages=2 --encoder_layers=1) t5=(--shape=tiny --steps=2 --texts=4)
    ;;
*) usage ;;
esac

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
export HF_HUB_OFFLINE=1
benchmark() {
    perform python3 "experiments/benchmarks/$1.py" "${both[@]}" "${@:2}"
}

XLA_FLAGS='' XLA_PYTHON_CLIENT_PREALLOCATE=false perform python3 -m pytest -q --numprocesses="$workers" \
    --dist=load "${tests[@]}" tests/models/{decoder,encoder}/test_parity.py tests/runtime \
    tests/steering/{test_edits,methods/test_methods}.py tests/typology/test_svcca.py tests/finetune/test_t5.py
decoder+=(--folder="$work" --repeats=2)
benchmark generation "${decoder[@]}" "${generation[@]}" --parts=batch,cost,bandwidth
benchmark sweep "${decoder[@]}" "${sweep[@]}" --parts=speed --sample=1
benchmark typology --synthetic "${encoder[@]}" --repeats=2 --peer_batch_sizes=256 \
    --svcca_peers=torch_svd,torch_eigh --parts=embed,fused,svcca
benchmark finetune --synthetic "${t5[@]}" --beams=4 --peer_rows=256
