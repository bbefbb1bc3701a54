# Sourced by the other scripts. It makes .venv if that is missing, activates it, and installs torch.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
cd "$root"
unset PYTHONDONTWRITEBYTECODE # With it, each process of a test would compile all of vLLM again.

fail() {
  echo "$*" >&2
  exit 1
}

has_gpu() { nvidia-smi -L >/dev/null 2>&1; }
has_nvcc() { PATH=$PATH:${CUDA_HOME:-/usr/local/cuda}/bin command -v "${CUDACXX:-nvcc}" >/dev/null; }

install_torch() {
  local install=(pip install -q --no-compile)
  if has_gpu || [ "$(uname)" != Linux ]; then
    "${install[@]}" "torch==2.13.0"
  else
    # The CPU build is a tenth of the size. A mirror may have it; otherwise PyTorch's index does.
    "${install[@]}" "torch==2.13.0+cpu" 2>/dev/null ||
      "${install[@]}" "torch==2.13.0+cpu" --extra-index-url https://download.pytorch.org/whl/cpu
  fi
}

install_build_tools() {
  pip install -q "setuptools>=77" "cmake>=3.24" ninja "pybind11>=2.13"
  [ "${SFI_CUDA:-}" = OFF ] || pip install -q --no-deps "nvidia-cutlass~=4.2.0" # for its headers
}

# install EXTRAS: builds sfi_cuda in place, unless nothing that the build reads has changed.
install() {
  local stamp=.venv/sfi.stamp inputs
  inputs=$(find csrc cmake python_tests/emulator CMakeLists.txt setup.py pyproject.toml \
    -type f ! -path "csrc/ggml/*" ! -name "*.so" ! -name "*.pyc" | sort |
    xargs cat | cat - <(echo "$1 ${CMAKE_ARGS:-} ${SFI_CUDA:-} ${CUDAARCHS:-}") | cksum)
  [ "$(cat $stamp 2>/dev/null)" != "$inputs" ] || ! ls sfi_cuda/_C*.so >/dev/null 2>&1 || return 0
  echo "Building sfi_cuda, and installing its [$1] extra"
  rm -f python_tests/emulator/*.so # A build without CUDA would leave a stale one.
  install_build_tools
  pip install -q --no-compile --no-build-isolation -e ".[$1]"
  echo "$inputs" >$stamp
} >&2

# install_for_tests ON | OFF: with the CUDA kernels and their emulator, or without.
install_for_tests() {
  [ "$1" = OFF ] || has_nvcc || fail "This needs nvcc 12 or later, which is not installed."
  export SFI_CUDA=$1 CMAKE_ARGS="-DSFI_WERROR=ON -DSFI_EMULATOR=ON"
  # Two workers share the cores, so a thread that waits must sleep instead of spinning.
  export OMP_WAIT_POLICY=passive
  install dev
}

# build_wheel FOLDER: it reuses the objects of the last build.
build_wheel() {
  rm -rf build/lib.* "$1"/sfi_cuda-*.whl
  pip wheel -q --no-build-isolation --no-deps -w "$1" .
}

{
  command -v "${CXX:-c++}" >/dev/null || fail "sfi_cuda needs a C++ compiler: install g++ 11 or later."
  [ -x .venv/bin/pip ] || "${PYTHON:-python3}" -m venv .venv ||
    fail "Python cannot make a virtual environment. On Debian or Ubuntu, install python3-venv."
  source .venv/bin/activate
  # Otherwise pip would install into the system's Python, or into the original checkout's.
  [ "$VIRTUAL_ENV" -ef .venv ] ||
    fail "This checkout was moved or copied, and its .venv belongs to $VIRTUAL_ENV. Delete .venv and build, and run this again."
  pip show -q torch 2>/dev/null || {
    echo "Installing torch"
    install_torch
  }
} >&2
