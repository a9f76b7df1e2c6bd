#!/usr/bin/env bash
# sbatch jobs/predict.slurm [DOUBLETS --out CAT.h5 [options of hpcvp predict]]
#SBATCH --job-name=hpcvp-predict
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=2
#SBATCH --time=01:00:00
#SBATCH --signal=B:USR1@60
#SBATCH --requeue
#SBATCH --open-mode=append
source jobs/common.sh

(($#)) || set -- data/doublets --out data/catalogue.h5
run predict "$@"
