#!/usr/bin/env bash
# Rebuilds the model in hpcvp/models/default on two cores, by way of 7 GB of doublets under data/.
# sbatch jobs/shipped-model.slurm, or without Slurm: bash jobs/shipped-model.slurm
#SBATCH --job-name=hpcvp-shipped-model
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=2
#SBATCH --time=00:30:00
#SBATCH --signal=B:USR1@60
#SBATCH --requeue
#SBATCH --open-mode=append
source jobs/common.sh

run generate data/shipped-doublets --count 2000000 --seed 2027
run train data/shipped-doublets --out hpcvp/models/default --overwrite
rm -r data/shipped-doublets
