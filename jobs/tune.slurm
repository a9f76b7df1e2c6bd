#!/usr/bin/env bash
# sbatch jobs/tune.slurm [DOUBLETS [OUT_DIR]]
# One trial a GPU at a time. RECIPE gives the grid, and COUNT the draws to generate if DOUBLETS does not exist.
#SBATCH --job-name=hpcvp-tune
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=2
#SBATCH --gres=gpu:2
#SBATCH --time=12:00:00
#SBATCH --signal=B:USR1@60
#SBATCH --requeue
#SBATCH --open-mode=append
source jobs/common.sh

doublets=${1:-data/doublets}
[[ -e $doublets ]] || run generate "$doublets" --count "${COUNT:-100000}" --recipe "${RECIPE:-default}"
run tune "$doublets" --out "${2:-data/tuning}" ${RECIPE:+--recipe "$RECIPE"}
