#!/usr/bin/env bash
# Submits a command to Slurm's GPU nodes, with a process for each GPU. A requeued job resumes.
#
#   [NODES=1] [GPUS_PER_NODE=8] [CPUS_PER_GPU=4] launch/slurm.sh [--dry_run] COMMAND [--flag=value ...]
#
# sbatch itself reads SBATCH_PARTITION, SBATCH_ACCOUNT and SBATCH_TIMELIMIT. The job inherits this
# shell's environment, in which langdims must be installed.
set -euo pipefail
# shellcheck source=launch/common.sh
source "$(dirname "$0")/common.sh"
(($#)) || usage

gpus=${GPUS_PER_NODE:-8}
perform sbatch --job-name=langdims --nodes="${NODES:-1}" --gpus-per-node="$gpus" \
    --ntasks-per-node="$gpus" --cpus-per-task="${CPUS_PER_GPU:-4}" --requeue --open-mode=append \
    --signal=TERM@120 "$(dirname "$0")/slurm_job.sh" langdims "$@" --distributed
