"""Reads the machine code in the built extension."""

import importlib.metadata
import os
import re
import shutil
import subprocess
from functools import cache
from pathlib import Path

from sfi_cuda import _C


def _tool(name):
    """From the CUDA toolkit, or else from its Python package."""
    if found := shutil.which(name):
        return Path(found)
    return next(
        f.locate() for f in importlib.metadata.files(f"nvidia-cuda-{name}") if f.name == name
    )


@cache
def dump(*options):
    env = os.environ | {"NVDISASM_PATH": str(_tool("nvdisasm").parent)}
    command = [_tool("cuobjdump"), *options, _C.__file__]
    return subprocess.run(command, env=env, check=True, capture_output=True, text=True).stdout


def kernels(*options):
    """Each kernel's instructions, by address."""
    parts = re.split(r"Function : (\S+)", dump("-sass", *options))[1:]
    return {
        name: {int(at, 16): text for at, text in re.findall(r"/\*([0-9a-f]{4,})\*/ +(.*?);", body)}
        for name, body in zip(parts[::2], parts[1::2], strict=True)
    }


def loops(code):
    """Each loop's instructions by address, the shortest loop first."""
    jumps = [(at, re.search(r"\bBRA\S* .*0x([0-9a-f]+)", text)) for at, text in code.items()]
    spans = [(int(jump[1], 16), at) for at, jump in jumps if jump]
    bodies = ({at: x for at, x in code.items() if a <= at <= b} for a, b in spans if a < b)
    return sorted(bodies, key=len)


def count(pattern, code):
    return sum(bool(re.search(pattern, text)) for text in code.values())


def main_loop(code):
    """The shortest loop around all the tensor-core instructions."""
    products = count("HMMA", code)
    assert products
    return next(body for body in loops(code) if count("HMMA", body) == products)
