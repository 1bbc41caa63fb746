#!/usr/bin/env bash
# The batch script that slurm.sh submits. Some versions of srun do not inherit the number of CPUs.
set -euo pipefail
export JAX_PLATFORMS=cuda,cpu XLA_PYTHON_CLIENT_MEM_FRACTION=${XLA_PYTHON_CLIENT_MEM_FRACTION:-0.9}
exec srun --kill-on-bad-exit=1 --cpus-per-task="$SLURM_CPUS_PER_TASK" "$@"
