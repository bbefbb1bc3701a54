# Sourced by the other scripts. Makes .venv if it is missing, builds sfi_cuda in it, and activates
# it. $1 names the extras to install. Everything that it prints goes to standard error.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
unset PYTHONDONTWRITEBYTECODE # With it, each process of a test would compile all of vLLM again.

has_gpu() { nvidia-smi -L >/dev/null 2>&1; }

# Without a GPU, only the tests have a use for the CUDA kernels, which take minutes to compile.
has_gpu || [ "$1" = dev ] || export SFI_CUDA=${SFI_CUDA:-OFF}
[ "$1" != dev ] || export CMAKE_ARGS="-DSFI_WERROR=ON -DSFI_EMULATOR=ON ${CMAKE_ARGS:-}"

# Into the folder $1. It reuses the objects of the build below.
build_wheel() {
  rm -rf "$root"/build/lib.* "$1"/*.whl
  pip wheel -q --no-build-isolation --no-deps -w "$1" "$root"
}

install_torch() {
  if has_gpu || [ "$(uname)" != Linux ]; then
    pip install -q "torch==2.13.0"
  else
    # The CPU build is a tenth of the size. A mirror may have it; otherwise PyTorch's index does.
    pip install -q "torch==2.13.0+cpu" 2>/dev/null ||
      pip install -q "torch==2.13.0+cpu" --extra-index-url https://download.pytorch.org/whl/cpu
  fi
}

{
  command -v "${CXX:-c++}" >/dev/null || {
    echo "sfi_cuda needs a C++ compiler: install g++ 11 or later"
    exit 1
  }
  [ -x "$root/.venv/bin/pip" ] || "${PYTHON:-python3}" -m venv "$root/.venv"
  source "$root/.venv/bin/activate"
  pip show -q torch 2>/dev/null || {
    echo "Installing torch"
    install_torch
  }
  # Build again only when something that the build reads has changed.
  stamp="$root/.venv/sfi.stamp"
  inputs=$(cd "$root" && find csrc cmake python_tests/emulator CMakeLists.txt setup.py pyproject.toml \
    -type f ! -name "*.so" ! -name "*.pyc" | sort |
    xargs cat | cat - <(echo "$1 ${CMAKE_ARGS:-} ${SFI_CUDA:-}") | cksum)
  if [ "$(cat "$stamp" 2>/dev/null)" != "$inputs" ] || ! ls "$root"/sfi_cuda/_C*.so >/dev/null 2>&1; then
    echo "Building sfi_cuda"
    pip install -q "setuptools>=77" "cmake>=3.24" ninja "pybind11>=2.13"
    [ "${SFI_CUDA:-}" = OFF ] || pip install -q --no-deps "nvidia-cutlass~=4.2.0" # for its headers
    pip install -q --no-build-isolation -e "$root[$1]"
    echo "$inputs" >"$stamp"
  fi
} >&2
