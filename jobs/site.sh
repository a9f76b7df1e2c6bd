# What differs between clusters. Every job script reads this file, from the root of the checkout.

# Load what .venv was built with:
# module load python/3.11 openmpi cuda nccl

# How to start one rank a task. Plain srun often gives every task rank 0 of 1; `srun --mpi=list` shows what
# the site offers. The mpich wheel speaks pmi2, and most Open MPI builds pmix. "mpiexec" works too.
launcher=${HPCVP_LAUNCHER:-srun --mpi=pmi2 --kill-on-bad-exit=1}

export PATH=$PWD/.venv/bin:$PATH
# Compiled kernels go to ~/.cache/hpcvp. If compute nodes cannot write there:
# export NUMBA_CACHE_DIR=/scratch/$USER/cache
