# Sourced by the other scripts. Makes .venv if it is missing, builds sfi_cuda in it, and activates
# it. $1 names the extras to install. Everything that it prints goes to standard error.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

install_torch() {
  if nvidia-smi -L >/dev/null 2>&1 || [ "$(uname)" != Linux ]; then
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
  stamp="$root/.venv/sfi-$1.stamp"
  inputs=$(cd "$root" && find csrc cmake CMakeLists.txt setup.py pyproject.toml -type f | sort |
    xargs cat | cat - <(echo "${CMAKE_ARGS:-}") | cksum)
  if [ "$(cat "$stamp" 2>/dev/null)" != "$inputs" ] || ! ls "$root"/sfi_cuda/_C*.so >/dev/null 2>&1; then
    echo "Building sfi_cuda"
    pip install -q "setuptools>=77" "cmake>=3.24" ninja "pybind11>=2.13"
    pip install -q --no-build-isolation -e "$root[$1]"
    echo "$inputs" >"$stamp"
  fi
} >&2
