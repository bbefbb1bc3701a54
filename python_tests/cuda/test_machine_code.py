"""Reads the machine code in the built extension."""

import importlib.metadata
import os
import re
import subprocess
from functools import cache

import pytest

from sfi_cuda import _C

pytestmark = pytest.mark.skipif(
    not _C.has_cuda() or "CUDAARCHS" in os.environ, reason="needs the full CUDA build"
)
ARCHITECTURES = ["sm_80", "sm_90a", "sm_100"]


def folder_of(tool):
    files = importlib.metadata.files(f"nvidia-cuda-{tool}")
    return next(str(file.locate().parent) for file in files if file.name == tool)


@cache
def dump(*options):
    env = os.environ | {"NVDISASM_PATH": folder_of("nvdisasm")}
    command = [folder_of("cuobjdump") + "/cuobjdump", *options, _C.__file__]
    return subprocess.run(command, env=env, check=True, capture_output=True, text=True).stdout


def kernels(architecture):
    """Each kernel's instructions, by address."""
    parts = re.split(r"Function : (\S+)", dump("-sass", "-arch", architecture))[1:]
    return {
        name: {int(at, 16): text for at, text in re.findall(r"/\*([0-9a-f]{4,})\*/ +(.*?);", body)}
        for name, body in zip(parts[::2], parts[1::2], strict=True)
    }


def main_loop(code):
    """The shortest loop around the tensor-core instructions."""
    products = [at for at, text in code.items() if "HMMA" in text]
    assert products
    jumps = [(at, re.search(r"BRA\S* .*0x([0-9a-f]+)", text)) for at, text in code.items()]
    spans = [(int(jump[1], 16), at) for at, jump in jumps if jump]
    begin, end = min(
        ((begin, end) for begin, end in spans if begin <= products[0] and products[-1] < end),
        key=lambda span: span[1] - span[0],
    )
    return "\n".join(text for at, text in code.items() if begin <= at <= end)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_main_loops_use_tensor_cores_and_asynchronous_copies(architecture):
    loops = [
        main_loop(code) for name, code in kernels(architecture).items() if "TensorCores" in name
    ]
    assert len(loops) == 16
    for loop in loops:
        for instruction in (
            "HMMA.16816.F32",
            r"LDGSTS\S*\.128",
            r"LDSM\.16\.M88",
            r"LDSM\.16\.MT88",
        ):
            assert re.search(instruction, loop), instruction


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_nothing_spills_to_local_memory(architecture):
    found = kernels(architecture)
    assert len(found) > 20
    assert [n for n, code in found.items() if re.search(r"\b(LDL|STL)\b", str(code))] == []


def test_later_chips_get_ptx_and_profilers_get_lines():
    assert "sm_100" in dump("-lptx")
    assert ".debug_line" in dump("-elf", "-arch", "sm_80")
