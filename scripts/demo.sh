#!/usr/bin/env bash
# The whole pipeline on two ranks, into data/demo. Sets up .venv first if need be. A rerun resumes.
set -euo pipefail
cd "$(dirname "$0")/.."
scripts/setup.sh
export PATH=$PWD/.venv/bin:$PATH
# These only matter to Open MPI, in a container or on a machine with one core.
export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1 OMPI_MCA_rmaps_base_oversubscribe=1
out=${1:-data/demo}
run() {
  echo $'\n$' mpiexec -n 2 hpcvp "$1" "${2/#$out\/mocks\/*.fits/$out/mocks/*.fits}" ...
  mpiexec -n 2 hpcvp "$@"
}

run generate "$out/training" --count 100000 --seed 1
run train "$out/training" --out "$out/model"
run generate "$out/doublets" --count 10000 --seed 2
run predict "$out/doublets" --model "$out/model" --out "$out/doublets.h5"
run evaluate "$out/doublets.h5" --against "$out/doublets" --out "$out/doublets-report"

run mock "$out/mocks" --count 6
run fit "$out"/mocks/*.fits --out "$out/survey.h5"
run evaluate "$out/survey.h5" --against "$out/mocks" --out "$out/survey-report"
run plot "$out/survey.h5" --out "$out/figures"
echo
echo "Catalogues: $out/doublets.h5 and $out/survey.h5. Open $out/figures/index.html in a browser."
