#!/bin/bash
# sbatch examples/slurm.sh examples/experiments/table04.toml /shared/runs/table04
#
# Submit it again after a time limit or a failure, with any number of nodes: it resumes.
# The run folder must be on a file system that every node sees, and that supports file locks.
#SBATCH --job-name=medvcd
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=16
#SBATCH --time=04:00:00
#SBATCH --requeue
set -euo pipefail

head_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)

srun torchrun \
    --nnodes "$SLURM_NNODES" --nproc-per-node gpu \
    --rdzv-backend c10d --rdzv-endpoint "$head_node:29500" --rdzv-id "$SLURM_JOB_ID" \
    --no-python medvcd run "$1" --out "$2"

medvcd report "$2"
