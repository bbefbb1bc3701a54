"""llama.cpp or ik_llama.cpp on the CPU, as an engine for `sfi-cuda bench request` and `decode`.

Builds llama_cpp_engine.cpp, and runs it with the back end that GGML_BACKEND_PATH names, if any.
"""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import tempfile
from pathlib import Path

_CACHE_TYPES = {"F32": 0, "F16": 1, "Q8_0": 8, "BF16": 30}  # ggml's numbers


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("prefix", type=Path, help="where include/llama.h and lib/libllama.so are")
    add("--gguf", required=True, help="the model, from llama.cpp's converter and quantizer")
    add("--cache", choices=_CACHE_TYPES, default="F16", help="default: %(default)s")
    add("--flash", action="store_true", help="use its flash attention")
    add("--ik", action="store_true", help="it is ik_llama.cpp")
    add("--repack", action="store_true", help="with --ik, repack the weights when loading them")
    args, job = parser.parse_args(), json.loads(input())
    if job["device"] != "cpu":
        parser.error("this engine runs on the CPU")
    with tempfile.TemporaryDirectory() as folder:
        program, source = Path(folder, "engine"), Path(__file__).with_suffix(".cpp")
        lib = args.prefix / "lib"
        # Unlike the newer RUNPATH, an RPATH also serves the libraries that libllama itself needs.
        flags = [f"-I{args.prefix}/include", f"-L{lib}", f"-Wl,--disable-new-dtags,-rpath,{lib}"]
        libraries = ["-lllama", "-lggml", "-Wl,--allow-shlib-undefined"]
        libraries.append("-DSFI_IK" if args.ik else "-lggml-base")
        subprocess.run(["c++", "-O2", "-w", source, "-o", program, *flags, *libraries], check=True)
        built = os.open(program, os.O_RDONLY)
    sizes = (job[x] for x in ("prompt", "context", "batch", "threads"))
    is_request = job.get("bench") == "request"
    numbers = (_CACHE_TYPES[args.cache], args.flash, *sizes, is_request, args.repack)
    # It takes this process's place, so that the benchmark sees its memory.
    os.execve(built, ["engine", args.gguf, *(str(int(x)) for x in numbers)], os.environ)


if __name__ == "__main__":
    main()
