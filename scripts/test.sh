#!/usr/bin/env bash
# Every check: ruff, mypy and pytest. Sets up .venv first if need be. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
scripts/setup.sh
export PATH=$PWD/.venv/bin:$PATH
ruff check .
ruff format --check --quiet .
mypy
pytest "$@"
