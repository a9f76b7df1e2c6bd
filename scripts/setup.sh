#!/usr/bin/env bash
# Make .venv in the checkout: pinned libraries, an MPI, and Horovod built against both.
# A finished set-up is left alone, so every script calls this first.
#   PYTHON=python3.11   the interpreter to build on
#   HPCVP_GPU=1         TensorFlow with CUDA, and Horovod with NCCL
set -euo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-python3}
venv=$PWD/.venv
fail() { echo "setup: $*" >&2; exit 1; }

wanted=$({ cat scripts/setup.sh scripts/constraints.txt setup.cfg; echo "$venv"; } | cksum)
[[ -f $venv/ready && $(<"$venv/ready") == "$wanted" ]] && exit 0

for tool in "${CXX:-g++}" make; do
  command -v "$tool" >/dev/null ||
    fail "$tool is missing, and Horovod cannot be built without it; load a compiler module, or: apt-get install g++ make"
done
"$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null ||
  fail "$python is not Python 3.11 or later; set PYTHON to one that is"

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
packages=(setuptools wheel cmake keras tf2onnx pytest ruff mypy emcee)
if [[ -n ${HPCVP_GPU:-} ]]; then
  packages+=("tensorflow[and-cuda]")
  export HOROVOD_GPU_OPERATIONS=NCCL
else
  packages+=(tensorflow-cpu)
fi
# A launcher alone is not enough: Horovod needs the headers too.
echo '#include <mpi.h>' >"$scratch/probe.c"
if [[ $(command -v mpicc) != "$venv"/* ]] && mpicc -c "$scratch/probe.c" -o "$scratch/probe.o" 2>/dev/null; then
  echo "setup: using the site's MPI ($(command -v mpicc))"
else
  echo "setup: no MPI development files here, so using the mpich wheel"
  packages+=(mpich)
fi

echo "setup: installing into .venv"
[[ -x $venv/bin/pip ]] || "$python" -m venv "$venv"
export PATH=$venv/bin:$PATH
quietly() { "$@" >"$scratch/log" 2>&1 || { tail -n 30 "$scratch/log" >&2; fail "'$*' failed; its last lines are above"; }; }
quietly pip install -c scripts/constraints.txt "${packages[@]}" -e .

built_for=$(pip list --format=freeze 2>/dev/null | grep -E '^(tensorflow|mpich)'; command -v mpicc)
if [[ ! -f $venv/horovod-built-for || $(<"$venv/horovod-built-for") != "$built_for" ]]; then
  echo "setup: building Horovod (a few minutes, once)"
  export HOROVOD_WITH_TENSORFLOW=1 HOROVOD_WITH_MPI=1 HOROVOD_WITHOUT_GLOO=1 HOROVOD_WITHOUT_PYTORCH=1 \
    HOROVOD_WITHOUT_MXNET=1 CMAKE_POLICY_VERSION_MINIMUM=3.5 MAKEFLAGS=-j$(nproc)
  quietly pip download --no-deps --no-binary :all: --no-build-isolation -d "$scratch" horovod==0.28.1
  tar -xzf "$scratch"/horovod-*.tar.gz -C "$scratch"
  # This file alone does not compile against current TensorFlow, and we use nothing in it.
  sed -i '/xla_mpi_ops\.cc/d' "$scratch"/horovod-*/horovod/tensorflow/CMakeLists.txt
  quietly pip install --no-build-isolation --no-cache-dir -c scripts/constraints.txt "$scratch"/horovod-*/
  echo "$built_for" >"$venv/horovod-built-for"
fi
echo "$wanted" >"$venv/ready"
