#!/usr/bin/env bash
# Runs a command on this machine's GPUs, and fails rather than fall back to the CPU.
#
#   [GPUS=0,1] launch/gpu.sh [--dry_run] COMMAND [--flag=value ...]
set -euo pipefail
# shellcheck source=launch/common.sh
source "$(dirname "$0")/common.sh"
(($#)) || usage

settings=("JAX_PLATFORMS=cuda,cpu" "XLA_PYTHON_CLIENT_MEM_FRACTION=${XLA_PYTHON_CLIENT_MEM_FRACTION:-0.9}")
[[ -z ${GPUS:-} ]] || settings+=("CUDA_VISIBLE_DEVICES=$GPUS")
perform env "${settings[@]}" langdims "$@"
