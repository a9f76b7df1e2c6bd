#!/usr/bin/env bash
# sbatch jobs/fit.slurm [SPECTRUM... --out CAT.h5 [options of hpcvp fit]]
#SBATCH --job-name=hpcvp-fit
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=2
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@60
#SBATCH --requeue
#SBATCH --open-mode=append
source jobs/common.sh

(($#)) || set -- --manifest data/manifest.csv --out data/survey.h5
run fit "$@"
