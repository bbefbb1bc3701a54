"""llama.cpp's programs, with and without the back end, and a real model for them."""

import os
import re
import subprocess
import sys

from ggml import BACKEND, LLAMA_CPP
from huggingface_hub import snapshot_download

PROGRAMS = LLAMA_CPP / "build/bin"
KINDS = ("prefill", "dense", "slow", "fast", "by_ggml")


def environment(settings):
    """With `None` for the settings, llama.cpp runs without the back end."""
    own = {} if settings is None else {"GGML_BACKEND_PATH": BACKEND, "SFI_SETTINGS": settings}
    own["LLAMA_ARG_OVERRIDE_TENSOR"] = "^$=CPU"  # -ot, which makes a default build load back ends
    return {k: v for k, v in os.environ.items() if k != "OMP_WAIT_POLICY"} | own


def run(*command, settings=None, status=0):
    done = subprocess.run(
        [str(x) for x in command],
        env=environment(settings),
        capture_output=True,
        errors="replace",
        timeout=1200,
    )
    assert done.returncode == status, (done.stdout + done.stderr)[-3000:]
    return done.stdout + done.stderr


def counts_in(log):
    """What the last context logged at its end."""
    line = re.findall(r"tokens times layers:(.*)", log)[-1]
    return dict(zip(KINDS, map(int, re.findall(r"\d+", line)), strict=True))


def granite(kind="Q4_K_M"):
    whole, quantized = (LLAMA_CPP / f"granite-{x}.gguf" for x in ("BF16", "Q4_K_M"))
    if not quantized.exists():
        source = snapshot_download(
            "ibm-granite/granite-4.0-350m",
            allow_patterns=["*.json", "*.jinja", "*.txt", "*.safetensors"],
        )
        converter = LLAMA_CPP / "source/convert_hf_to_gguf.py"
        run(sys.executable, converter, source, "--outtype", "bf16", "--outfile", whole)
        run(PROGRAMS / "llama-quantize", whole, partial := LLAMA_CPP / "partial.gguf", "Q4_K_M")
        partial.rename(quantized)
    return whole if kind == "BF16" else quantized
