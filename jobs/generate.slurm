#!/usr/bin/env bash
# sbatch jobs/generate.slurm [OUT_DIR [options of hpcvp generate]]
#SBATCH --job-name=hpcvp-generate
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=2
#SBATCH --time=00:30:00
#SBATCH --signal=B:USR1@60
#SBATCH --requeue
#SBATCH --open-mode=append
source jobs/common.sh

(($#)) || set -- data/doublets --count 2000000
run generate "$@"
