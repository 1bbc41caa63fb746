#!/usr/bin/env bash
# On a machine with one GPU: the numerical tests, then the benchmarks at the shapes of Llama-2-7B
# and mBERT. Needs no network, 50 GB of GPU memory and 14 GB of temporary disk.
# Flags go to the steering benchmarks.
set -euo pipefail
cd "$(dirname "$0")/.."

XLA_PYTHON_CLIENT_PREALLOCATE=false python3 -m pytest -q \
    tests/models/test_{parity,encoders}.py tests/runtime tests/steering/test_{edits,methods}.py \
    tests/typology/test_svcca.py tests/finetune/test_t5.py
python3 experiments/benchmarks/generation.py --shape=llama-2-7b --repeats=3 \
    --peer_batch_sizes=128,256 "$@"
python3 experiments/benchmarks/sweep.py --shape=llama-2-7b --dtype=bfloat16 --repeats=2 \
    --layers=17,19,21,23 --peer_batch_sizes=288 "$@"
python3 experiments/benchmarks/typology.py --synthetic --repeats=2 --peer_batch_sizes=256 \
    --svcca_peers=torch_svd,torch_eigh --parts=cold,embed,svcca
