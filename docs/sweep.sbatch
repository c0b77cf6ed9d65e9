#!/bin/bash
# One point of a sweep for each job of a Slurm array. The arguments are the whole sweep command:
#
#   sweep="gammatpc sweep --config=study.py --workdir=runs/sweep"
#   sbatch --array=0-$(($($sweep --list | wc -l) - 1)) sweep.sbatch $sweep
#
# Submit it again after a time limit or a failure: finished points return at once, and the others resume.
# Add your site's partition and account, and --gpus=1 for a GPU.
#SBATCH --ntasks=1
#SBATCH --cpus-per-task=4
#SBATCH --mem=8G
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --output=sweep-%A_%a.log
set -eu
exec "$@" --index="${SLURM_ARRAY_TASK_ID:?submit this script with sbatch --array}"
