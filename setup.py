"""Drives CMake and Ninja.

From the environment: SFI_CUDA (ON, OFF or AUTO), CUTLASS_DIR, CUDAARCHS, and further CMAKE_ARGS.
"""

import importlib.machinery
import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pybind11
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).resolve().parent


def tool(name: str) -> str:
    """Prefers the copy beside this Python, whose environment may not be activated."""
    path = shutil.which(name, path=str(Path(sys.executable).parent)) or shutil.which(name)
    if path is None:
        raise SystemExit(f"sfi_cuda needs {name} to build: pip install {name}")
    return path


def folder_of(package: str) -> Path | None:
    """pip hides the user's packages from a build. We need only files, so theirs will do."""
    places = [*sys.path, sysconfig.get_path("platlib")]
    spec = importlib.machinery.PathFinder.find_spec(package, places)
    return Path(spec.origin).parent if spec and spec.origin else None


def torch_folder() -> Path | None:
    """Any torch from 2.11 on has the stable ABI that the extension uses."""
    if (folder := folder_of("torch")) is None:
        return None
    major, minor = re.findall(r"__version__ = .(\d+)\.(\d+)", (folder / "version.py").read_text())[
        0
    ]
    return folder if (int(major), int(minor)) >= (2, 11) else None


def build_requirements() -> list[str]:
    """A second copy of torch would take gigabytes, and only the CUDA kernels need CUTLASS."""
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")
    has_nvcc = shutil.which("nvcc") or shutil.which("nvcc", path=toolkit) or os.getenv("CUDACXX")
    has_cutlass = os.getenv("CUTLASS_DIR") or folder_of("cutlass_library")
    needs = {
        "torch>=2.11": torch_folder() is None,
        "nvidia-cutlass~=4.2.0": has_nvcc and os.getenv("SFI_CUDA") != "OFF" and not has_cutlass,
    }
    return [name for name, is_needed in needs.items() if is_needed]


class CMakeBuild(build_ext):
    def build_extension(self, ext: Extension) -> None:
        if (torch := torch_folder()) is None:
            raise SystemExit("sfi_cuda needs torch 2.11 or later to build: install it first")
        options = {
            "CMAKE_MAKE_PROGRAM": tool("ninja"),
            "SFI_CUDA": os.environ.get("SFI_CUDA", "AUTO"),
            "SFI_EMULATOR": "OFF",
            "SFI_WERROR": "OFF",
            "Python_EXECUTABLE": sys.executable,
            "pybind11_DIR": pybind11.get_cmake_dir(),
            "TORCH_ROOT": torch,
            "SFI_TORCH_EXTENSION": "ON",
            "CMAKE_INSTALL_LIBDIR": "lib",
        }
        if (cutlass := folder_of("cutlass_library")) and "CUTLASS_DIR" not in os.environ:
            options["CUTLASS_DIR"] = cutlass / "source"
        flags = [f"-D{name}={value}" for name, value in options.items()]
        flags += shlex.split(os.environ.get("CMAKE_ARGS", ""))
        # A folder that lasts keeps rebuilds of an editable install incremental.
        folder = ROOT / "build" / f"cmake-{sys.implementation.cache_tag}"
        subprocess.run([tool("cmake"), "-GNinja", "-S", ROOT, "-B", folder, *flags], check=True)
        subprocess.run([tool("cmake"), "--build", folder], check=True)
        target = Path(self.get_ext_fullpath(ext.name))
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(folder / target.name, target)
        install_c_package(
            folder, (ROOT / "sfi_cuda" if self.in_source else target.parent) / "_prefix"
        )

    def run(self) -> None:
        self.in_source = bool(self.inplace)  # setuptools hides it while it builds
        super().run()


def install_c_package(folder: Path, prefix: Path) -> None:
    shutil.rmtree(prefix, ignore_errors=True)
    subprocess.run([tool("cmake"), "--install", folder, "--prefix", prefix], check=True)
    # A wheel holds no symbolic link. The linker follows a script instead.
    if (link := prefix / "lib/libsfi.so").is_symlink():
        name = link.readlink()
        link.unlink()
        link.write_text(f"INPUT({name})\n")


setup(
    ext_modules=[Extension("sfi_cuda._C", sources=[])],
    cmdclass={"build_ext": CMakeBuild},
    setup_requires=build_requirements(),
)
