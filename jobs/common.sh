# Shared by the job scripts: the site's settings, and `run`, which survives the time limit.
set -euo pipefail
source jobs/site.sh
command -v hpcvp >/dev/null || { echo "hpcvp is not installed; run scripts/setup.sh on a login node first" >&2; exit 1; }
[[ -n ${SLURM_JOB_ID:-} ]] || launcher=${HPCVP_LAUNCHER:-mpiexec -n 2}

# Without the first, a rank that is killed leaves the rest waiting for the time limit. Slurm 22.05 to 23.02 does not
# pass --cpus-per-task on to srun without the second.
export SLURM_KILL_BAD_EXIT=1
[[ -z ${SLURM_CPUS_PER_TASK:-} ]] || export SRUN_CPUS_PER_TASK=$SLURM_CPUS_PER_TASK

# Slurm sends USR1 shortly before the time limit. Finished pieces and epochs are on disk already, so the job
# only has to start again.
requeue() {
  echo "the time limit is near; requeueing job $SLURM_JOB_ID, which resumes where it stopped"
  scontrol requeue "$SLURM_JOB_ID"
  exit
}
trap requeue USR1

# In the background, because bash runs no trap until a foreground command has ended.
run() {
  $launcher hpcvp "$@" &
  wait $!
}
