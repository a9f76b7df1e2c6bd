#!/usr/bin/env bash
# Make .venv in the checkout: pinned libraries, an MPI, and Horovod built against both.
# A finished set-up is left alone, so every script calls this first.
#   PYTHON=python3.12   the interpreter to build on: 3.11, 3.12 or 3.13
#   HPCVP_GPU=1         TensorFlow with CUDA, and Horovod with NCCL. It is remembered until HPCVP_GPU=0
set -euo pipefail
cd "$(dirname "$0")/.."
venv=$PWD/.venv
fail() { echo "setup: $*" >&2; exit 1; }

gpu=${HPCVP_GPU:-$(cat "$venv/gpu" 2>/dev/null || echo 0)}
[[ $gpu =~ ^[01]$ ]] || fail "HPCVP_GPU cannot be '$gpu'; give 1 or 0"
python=${PYTHON:-$([[ -x $venv/bin/python ]] && echo "$venv/bin/python" || echo python3)}
minor() { "$1" -c 'import sys; print("%d.%d" % sys.version_info[:2])' 2>/dev/null; }
[[ $(minor "$python") =~ ^3\.1[123]$ ]] || fail "$python is not Python 3.11, 3.12 or 3.13; set PYTHON to one that is"
[[ ! -x $venv/bin/python || $(minor "$venv/bin/python") == "$(minor "$python")" ]] ||
  fail ".venv was made with Python $(minor "$venv/bin/python"), not $(minor "$python"); remove it, or unset PYTHON"

wanted=$({ cat scripts/setup.sh scripts/constraints.txt setup.cfg; echo "$venv $gpu"; } | cksum)
[[ -f $venv/ready && $(<"$venv/ready") == "$wanted" ]] && exit 0

for tool in "${CXX:-g++}" make; do
  command -v "$tool" >/dev/null ||
    fail "$tool is missing, and Horovod cannot be built without it; load a compiler module, or: apt-get install g++ make"
done
((!gpu)) || command -v nvcc >/dev/null || fail "nvcc is missing, and HPCVP_GPU=1 needs it; load a CUDA module"

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
packages=(setuptools wheel cmake keras tf2onnx pytest ruff mypy emcee)
if ((gpu)); then
  packages+=("tensorflow[and-cuda]") other_tensorflow=tensorflow-cpu
else
  packages+=(tensorflow-cpu) other_tensorflow=tensorflow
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
rm -f "$venv/ready"
echo "$gpu" >"$venv/gpu"
export PATH=$venv/bin:$PATH
quietly() {
  "$@" >"$venv/setup.log" 2>&1 && return
  tail -n 30 "$venv/setup.log" >&2
  fail "'$*' failed; its last lines are above, and all of them in .venv/setup.log"
}
# The two TensorFlows install the same files, so one must go before the other comes.
quietly pip uninstall -y "$other_tensorflow"
quietly pip install -c scripts/constraints.txt "${packages[@]}" -e .

# Horovod 0.28.1 against current TensorFlow and CUDA. The argument is its unpacked source.
patch_horovod() {
  # This file does not compile, and we use nothing in it.
  sed -i '/xla_mpi_ops\.cc/d' "$1/horovod/tensorflow/CMakeLists.txt"
  # TensorFlow has dropped AsGpuStreamValue, and has moved the header of the stream that it unwrapped.
  sed -i -e 's|"tensorflow/compiler/xla/stream_executor/stream.h"|"xla/stream_executor/stream.h"|' \
    -e 's|^GpuStreamHandle AsGpuStreamValue(Stream\* stream);|template <class S> GpuStreamHandle AsGpuStreamValue(S* s) { return static_cast<GpuStreamHandle>(s->platform_specific_handle().stream); }|' \
    "$1/horovod/tensorflow/mpi_ops.cc"
  # Its old copy of this module cannot find a toolkit whose nvcc is a wrapper, as CMake's own can.
  rm "$1/cmake/upstream/FindCUDAToolkit.cmake"
  # The headers of CUDA 13 need C++17.
  sed -i 's/CMAKE_CUDA_STANDARD 11/CMAKE_CUDA_STANDARD 17/' "$1/horovod/common/ops/cuda/CMakeLists.txt"
}

# Unless the site names its own NCCL, use TensorFlow's. That has only a numbered library, which linkers do not seek.
use_nccl() {
  export HOROVOD_GPU_OPERATIONS=NCCL
  [[ -z ${HOROVOD_NCCL_HOME:-}${HOROVOD_NCCL_LIB:-} ]] || return 0
  HOROVOD_NCCL_HOME=$(python -c 'import nvidia.nccl; print(*nvidia.nccl.__path__)')
  ln -sf libnccl.so.2 "$HOROVOD_NCCL_HOME/lib/libnccl.so"
  export HOROVOD_NCCL_HOME HOROVOD_NCCL_LINK=SHARED LDFLAGS="${LDFLAGS:-} -Wl,-rpath,$HOROVOD_NCCL_HOME/lib"
}

built_for=$(pip list --format=freeze 2>/dev/null | grep -E '^(tensorflow|mpich)'; command -v mpicc)
if [[ ! -f $venv/horovod-built-for || $(<"$venv/horovod-built-for") != "$built_for" ]]; then
  echo "setup: building Horovod (a few minutes, once)"
  export HOROVOD_WITH_TENSORFLOW=1 HOROVOD_WITH_MPI=1 HOROVOD_WITHOUT_GLOO=1 HOROVOD_WITHOUT_PYTORCH=1 \
    HOROVOD_WITHOUT_MXNET=1 CMAKE_POLICY_VERSION_MINIMUM=3.5 MAKEFLAGS=-j$(nproc)
  ((!gpu)) || use_nccl
  quietly pip download --no-deps --no-binary :all: --no-build-isolation -d "$scratch" horovod==0.28.1
  tar -xzf "$scratch"/horovod-*.tar.gz -C "$scratch"
  patch_horovod "$scratch"/horovod-*/
  quietly pip uninstall -y horovod
  quietly pip install --no-build-isolation --no-cache-dir -c scripts/constraints.txt "$scratch"/horovod-*/
  # A library with a missing symbol builds without complaint, and fails only when it is loaded.
  quietly python -c "import horovod.tensorflow as h; assert h.mpi_built() and bool(h.nccl_built()) == $gpu"
  echo "$built_for" >"$venv/horovod-built-for"
fi
echo "$wanted" >"$venv/ready"
