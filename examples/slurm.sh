#!/bin/bash
# sbatch examples/slurm.sh examples/experiments/table04.toml /shared/runs/table04
#
# Submit it again after a time limit or a failure, with any number of nodes: it resumes.
# The run folder must be on a file system that every node sees, and that supports file locks.
#SBATCH --job-name=medvcd
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=4
#SBATCH --time=04:00:00
#SBATCH --requeue
set -euo pipefail

# A task for each GPU. They need no rendezvous, so one that ends early takes no other with it.
srun --kill-on-bad-exit=0 --wait=0 bash -c \
    'RANK=$SLURM_PROCID WORLD_SIZE=$SLURM_NTASKS LOCAL_RANK=$SLURM_LOCALID exec "$@"' \
    worker medvcd run "$1" --out "$2" "${@:3}"

medvcd report "$2"
