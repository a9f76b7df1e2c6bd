#!/usr/bin/env bash
# Rebuilds the model in hpcvp/models/complexes on two cores, by way of 500 MB of complexes under data/.
# sbatch jobs/shipped-complexes.slurm, or without Slurm: bash jobs/shipped-complexes.slurm
#SBATCH --job-name=hpcvp-shipped-complexes
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=2
#SBATCH --time=01:30:00
#SBATCH --signal=B:USR1@60
#SBATCH --requeue
#SBATCH --open-mode=append
source jobs/common.sh

run generate data/shipped-complexes --recipe complexes --seed 2027
run train data/shipped-complexes --out hpcvp/models/complexes --overwrite
rm -r data/shipped-complexes
