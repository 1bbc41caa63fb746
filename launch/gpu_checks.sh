#!/usr/bin/env bash
# On a machine with one GPU: the numerical tests, then the generation benchmark at Llama-2-7B's
# shape. Needs no network, 50 GB of GPU memory and 14 GB of temporary disk. Flags go to the benchmark.
set -euo pipefail
cd "$(dirname "$0")/.."

XLA_PYTHON_CLIENT_PREALLOCATE=false python3 -m pytest -q \
    tests/models/test_parity.py tests/runtime tests/steering/test_edits.py
python3 experiments/benchmarks/generation.py --shape=llama-2-7b --repeats=3 \
    --peer_batch_sizes=128,256 "$@"
