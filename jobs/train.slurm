#!/usr/bin/env bash
# sbatch jobs/train.slurm [DOUBLETS [MODEL_DIR]]
# One rank a GPU. RECIPE chooses the recipe, and COUNT the draws to generate if DOUBLETS does not exist.
#SBATCH --job-name=hpcvp-train
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=2
#SBATCH --gres=gpu:2
#SBATCH --time=02:00:00
#SBATCH --signal=B:USR1@60
#SBATCH --requeue
#SBATCH --open-mode=append
source jobs/common.sh

doublets=${1:-data/doublets}
[[ -e $doublets ]] || run generate "$doublets" --count "${COUNT:-2000000}" --recipe "${RECIPE:-default}"
run train "$doublets" --out "${2:-data/model}" ${RECIPE:+--recipe "$RECIPE"}
