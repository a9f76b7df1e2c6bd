#!/usr/bin/env bash
# Time every command and the Python interface beside the peers.
#   scripts/benchmark.sh [WORK_DIR [SECTION...]]     sections: bulk, scale, spectra, survey, small, cold, train
# The bulk sections write up to 17 GB under WORK_DIR, and remove it.
set -euo pipefail
cd "$(dirname "$0")/.."
scripts/setup.sh
export PATH=$PWD/.venv/bin:$PATH OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1
# VoigtFit needs an older NumPy, so it has an environment of its own.
if [[ ! -f .venv/peer/ready ]]; then
  python -m venv .venv/peer
  .venv/peer/bin/pip install --quiet VoigtFit==3.23.2
  touch .venv/peer/ready
fi
exec python -u scripts/benchmarks/run.py .venv/peer/bin/python "${1:-data/benchmark}" "${@:2}"
