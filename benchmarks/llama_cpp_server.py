"""Tokens per second of several long sequences in llama-server, with and without the back end.

Each server reads one prompt, and restores a copy of it into each slot. Then all slots go on, each
after another word of the text. The servers take turns, and only the decoding is timed.
"""

from __future__ import annotations

import argparse
import json
import os
import statistics
import subprocess
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

_LOCAL = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def post(port: int, path: str, **body: Any) -> Any:
    with _LOCAL.open(f"http://127.0.0.1:{port}{path}", json.dumps(body).encode()) as reply:
        return json.load(reply)


@contextmanager
def serving(args: argparse.Namespace, port: int, flash: str, backend: str | None) -> Iterator[None]:
    environment = {k: x for k, x in os.environ.items() if k != "GGML_BACKEND_PATH"}
    environment |= {"GGML_BACKEND_PATH": backend} if backend else {}
    context = args.batch * (args.prompt + args.new_tokens + 256)
    with tempfile.TemporaryDirectory() as folder:
        command = [args.server, "-m", args.gguf, "-fa", flash, "-ot", "^$=CPU", "--port", port]
        command += ["-c", context, "-np", args.batch, "--slot-save-path", folder, "-lv", 1]
        with subprocess.Popen(list(map(str, command)), env=environment) as process:
            try:
                while process.poll() is None:
                    with suppress(OSError):
                        post(port, "/tokenize", content="")
                        break
                    time.sleep(0.2)
                yield
            finally:
                process.terminate()


def fill(port: int, prompt: list[int], slots: int) -> None:
    post(port, "/completion", prompt=prompt, n_predict=1, id_slot=0)
    post(port, "/slots/0?action=save", filename="prompt")
    for slot in range(1, slots):
        post(port, f"/slots/{slot}?action=restore", filename="prompt")


def rate(port: int, prompts: list[list[int]], new_tokens: int) -> float:
    def complete(slot: int) -> Any:
        options = {"n_predict": new_tokens, "temperature": 0, "ignore_eos": True, "id_slot": slot}
        return post(port, "/completion", prompt=prompts[slot], **options)["timings"]

    start = time.perf_counter()
    with ThreadPoolExecutor(len(prompts)) as pool:
        timings = list(pool.map(complete, range(len(prompts))))
    seconds = time.perf_counter() - start
    if max(x["prompt_n"] for x in timings) > 1:
        raise SystemExit("a slot did not keep its prompt")
    return float(sum(x["predicted_n"] for x in timings) / seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("server", "gguf", "backend", "text"):
        parser.add_argument(name)
    sizes = {"prompt": 8192, "batch": 4, "new-tokens": 128, "rounds": 1, "port": 8181}
    for name, default in sizes.items():
        parser.add_argument(f"--{name}", type=int, default=default, help="default: %(default)s")
    args = parser.parse_args()

    kinds = {"-fa off": ("off", None), "-fa on": ("on", None), "back end": ("on", args.backend)}
    ports = {name: args.port + i for i, name in enumerate(kinds)}
    with ExitStack() as stack:
        for name, port in ports.items():
            stack.enter_context(serving(args, port, *kinds[name]))
        ids = post(args.port, "/tokenize", content=Path(args.text).read_text())["tokens"]
        prompt, words = ids[: args.prompt], list(dict.fromkeys(ids[args.prompt :]))[: args.batch]
        for port in ports.values():
            fill(port, prompt, args.batch)
        prompts = [[*prompt, word] for word in words]
        rounds = [
            {name: rate(port, prompts, args.new_tokens) for name, port in ports.items()}
            for _ in range(args.rounds)
        ]
    for name in kinds:
        print(f"{name}: {statistics.median(x[name] for x in rounds):.1f} tokens/s")


if __name__ == "__main__":
    main()
