"""C programs, built outside the tree against a moved copy of the installed package."""

import importlib.metadata
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

import sfi_cuda

ROOT = Path(__file__).parents[2]
STRICT = ["-std=c99", "-pedantic", "-Wall", "-Wextra", "-Werror"]


def run(*command, env=None, status=0):
    done = subprocess.run(command, env=os.environ | (env or {}), capture_output=True, text=True)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    return shutil.copytree(sfi_cuda.cmake_prefix_path, tmp_path_factory.mktemp("sfi") / "moved")


@pytest.mark.parametrize("static", [False, True])
def test_the_example_with_cmake(prefix, tmp_path, static):
    source = shutil.copytree(ROOT / "examples/c", tmp_path / "source")
    if static:
        script = (source / "CMakeLists.txt").read_text().replace("REQUIRED", "REQUIRED static")
        (source / "CMakeLists.txt").write_text(script.replace("sfi::sfi", "sfi::sfi_static"))
    flags = (f"-DCMAKE_PREFIX_PATH={prefix}", f"-DCMAKE_C_FLAGS={' '.join(STRICT)}")
    run("cmake", "-GNinja", "-S", source, "-B", tmp_path, *flags)
    run("cmake", "--build", tmp_path)
    assert run(tmp_path / "decode") == "6 slow steps, 186 fast steps, 0 wrong\n"
    assert run(tmp_path / "decode", "fp8") == run(tmp_path / "decode")
    assert int(run(tmp_path / "decode", "no scout", status=1).split()[-2]) > 150
    needed = run("ldd", tmp_path / "decode")
    assert ("libsfi.so.2" in needed) != static
    assert not re.search("torch|python|cuda", needed)


def test_a_program_of_the_single_ops(prefix, tmp_path):
    env = {"PKG_CONFIG_PATH": f"{prefix}/lib/pkgconfig", "LD_LIBRARY_PATH": f"{prefix}/lib"}
    flags = run("pkg-config", "--cflags", "--libs", "sfi", env=env).split()
    run(
        "cc",
        *STRICT,
        Path(__file__).with_name("single_ops.c"),
        *flags,
        "-lm",
        "-o",
        tmp_path / "ops",
    )
    assert run(tmp_path / "ops", env=env) == "6 slow steps, 186 fast steps, 0 wrong\n"


def test_the_contract_with_pkg_config(prefix, tmp_path):
    env = {"PKG_CONFIG_PATH": f"{prefix}/lib/pkgconfig", "LD_LIBRARY_PATH": f"{prefix}/lib"}
    version = run("pkg-config", "--modversion", "sfi", env=env).strip()
    assert version == importlib.metadata.version("sfi_cuda")
    flags = run("pkg-config", "--cflags", "--libs", "sfi", env=env).split()
    source = Path(__file__).with_name("contract.c")
    run("cc", *STRICT, "-pthread", source, *flags, "-o", tmp_path / "contract")
    defaults = [line.split() for line in run(tmp_path / "contract", env=env).splitlines()]
    assert len(defaults) == 39
    for name, value in defaults:
        assert float(value) == getattr(sfi_cuda.Config(), name), name


def test_it_exports_the_header_and_nothing_else(prefix):
    declared = re.findall(
        r"^SFI_API .*?(sfi_\w+)\(", (prefix / "include/sfi/sfi.h").read_text(), re.M
    )
    exported = run(
        "nm", "-D", "--defined-only", "--format=just-symbols", prefix / "lib/libsfi.so.2"
    )
    assert sorted(exported.split()) == sorted(declared)


def test_the_example_on_threads_of_its_own_and_linked_statically(prefix, tmp_path):
    env = {"PKG_CONFIG_PATH": f"{prefix}/lib/pkgconfig"}
    flags = run("pkg-config", "--static", "--cflags", "--libs", "sfi", env=env)
    flags = flags.replace("-lsfi", "-l:libsfi.a").split()
    source = Path(__file__).with_name("threaded.c")
    run("cc", *STRICT, "-pthread", source, *flags, "-o", tmp_path / "threaded")
    assert run(tmp_path / "threaded").endswith(" 0 wrong\n")
