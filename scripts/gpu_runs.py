"""The runs of scripts/gpu. Each ends within ten minutes, build included. See docs/cuda.md."""

from __future__ import annotations

import argparse
import os
import platform
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from functools import partial
from importlib.metadata import distributions
from itertools import product
from pathlib import Path
from typing import Any

from gpu_report import ROOT, Figures, Report, Step

OFFLINE = ROOT / ".offline"
PYTHON = sys.executable
SECONDS = 590
# Every run begins with these two steps. A cold import of torch can take over a minute.
_PROBE_SECONDS, _BUILD_SECONDS = 100, 150
_MODEL = "benchmarks/qwen3-4b"
_STEPS = ("layer_step:fast", "layer_step:slow", "layer_step:dense")
_SANITIZED = "test_mixed_step or test_rows_that_pad or test_options or test_pack_leaves"
_SANITIZED += " or many_blocks_share or slow_rows_beyond"


class Runs:
    """A rehearsal takes the same steps at small sizes, on the CPU and in the emulator."""

    def __init__(self, is_rehearsal: bool) -> None:
        self._is_rehearsal = is_rehearsal
        self._device = ["--device", "cpu" if is_rehearsal else "cuda"]
        self._contexts = (2560, 3072) if is_rehearsal else (32768, 131072)
        self._batches = ((2, 2560),) if is_rehearsal else ((16, 16384), (8, 32768), (3, 131072))
        self._model = "benchmarks/qwen3-tiny" if is_rehearsal else _MODEL

    def first(self) -> Iterator[Step]:
        yield Step("kernels are right", 85, [PYTHON, "-m", "sfi_cuda", "check", *self._device])
        files = (f"python_tests/model/test_{x}.py" for x in ("replay", "fusion"))
        tests = ("-k", "equals_an_eager_one or mla_replays or fused_replays_equal")
        yield Step("replayed generate equals eager", 60, self._pytest(*files, *tests, workers=4))
        yield self._layers("layers", "", "--batch", 1, "--context", *self._contexts)
        yield self._decode("whole step", 70, 1, self._contexts[1], "dense", "sfi")
        yield self._prompt(70, self._contexts[0])

    def tests(self) -> Iterator[Step]:
        folders = (f"python_tests/{x}" for x in ("kernels", "cuda", "serving"))
        yield Step("kernel tests", 160, self._pytest(*folders, workers=8))
        # The file of linear layers has no test for a GPU, and needs further packages.
        tests = ("python_tests/model", "--ignore", "python_tests/model/test_linear_layers.py")
        yield Step("model tests", 160, self._pytest(*tests, workers=8))

    def sanitizers(self) -> Iterator[Step]:
        tests = self._pytest("python_tests/kernels", "python_tests/cuda", "-k", _SANITIZED)
        lacks = None if shutil.which("compute-sanitizer") else "there is no compute-sanitizer"
        lacks = "compute-sanitizer needs a GPU" if self._is_rehearsal else lacks
        for tool in ("memcheck", "racecheck", "synccheck"):
            # Without torch's cache, every tensor is an allocation of its own, with bounds to check.
            command = ["env", "PYTORCH_NO_CUDA_MEMORY_CACHING=1", "compute-sanitizer"]
            command += ["--tool", tool, "--kernel-name", "kns=sfi_kernel", "--error-exitcode", "1"]
            yield Step(tool, 105, command + tests, lacks=lacks)

    def speed(self) -> Iterator[Step]:
        short, long = self._contexts
        fp8, mla = ("--set", "cache_dtype=fp8"), ("--shape", "deepseek-v2-lite")
        yield self._layers("fp8 layers", " with fp8", *fp8, "--batch", 1, "--context", long)
        yield self._layers("MLA layers", " with MLA", *mla, "--batch", 1, 8, "--context", long)
        yield self._decode("whole step", 55, 1, short, "dense", "sfi")
        yield self._prompt(115, long)
        ops = self._bench("kernels", "--batch", 2 if self._is_rehearsal else 16, "--context", short)
        yield Step("each op", 80, ops, _op_figures)

    def batches(self) -> Iterator[Step]:
        """The paper's. Two such caches would not fit into 80 GB, so the modes take turns."""
        for (batch, context), mode in product(self._batches, ("dense", "sfi")):
            yield self._decode(f"{batch} x {context}, {mode}", 53, batch, context, mode)

    def stock(self) -> Iterator[Step]:
        """It compiles the stock model, which takes minutes."""
        yield self._decode("compiled stock", 320, 1, self._contexts[1], "static", "sfi")

    def vllm(self) -> Iterator[Step]:
        lacks = None if shutil.which("vllm") else "vLLM is not installed"
        # vLLM finds the plugin by its entry point.
        plugin = [PYTHON, "setup.py", "-q", "egg_info", "-e", "build/gpu"]
        yield Step("register the plugin", 30, plugin, lacks=lacks)
        folder = "python_tests/vllm_engine"
        files = [f"{folder}/test_{x}.py" for x in ("serve", "kinds", "features")]
        command = [PYTHON, "-m", "pytest", "-q", "--confcutdir", folder, *files]
        yield Step("vLLM", 290, command, lacks=lacks)

    def _pytest(self, *arguments: str, workers: int = 0) -> list[str]:
        marker = "emulated" if self._is_rehearsal else "gpu"
        command = ["env", "OMP_NUM_THREADS=2", "OMP_WAIT_POLICY=passive"] if workers else []
        command += [PYTHON, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
        command += ["-p", "xdist.plugin"]
        command += ["-n", str(min(workers, os.cpu_count() or 1)), "--max-worker-restart", "16"]
        return [*command, "-m", f"{marker} and not real_model", *arguments]

    def _bench(self, *arguments: object) -> list[str]:
        return [PYTHON, "-m", "sfi_cuda", "bench", *map(str, arguments), *self._device, "--json"]

    def _layers(self, name: str, variant: str, *arguments: object) -> Step:
        command = self._bench("kernels", "--ops", *_STEPS, *arguments)
        return Step(name, 35, command, partial(_layer_figures, variant))

    def _whole_model(self, kind: str, *arguments: object) -> list[str]:
        local, name = OFFLINE / "tokenizer", "HuggingFaceTB/SmolLM2-135M-Instruct"
        model = (self._model, "--random-weights", "--tokenizer", local if local.exists() else name)
        return self._bench(
            kind, *model, "--dtype", "bfloat16", "--set", "dense_until=0", *arguments
        )

    def _prompt(self, seconds: int, tokens: int) -> Step:
        sizes = ("--prompt", tokens, "--new-tokens", 32, "--rounds", 1)
        command = self._whole_model("request", *sizes, "--modes", "stock", "sfi")
        return Step("prompt", seconds, command, _prompt_figures)

    def _decode(self, name: str, seconds: int, batch: int, context: int, *modes: str) -> Step:
        sizes = ("--batch", batch, "--context", context, "--steps", 111)
        command = self._whole_model("decode", "--synthetic", *sizes, "--modes", *modes)
        return Step(name, seconds, command, _step_figures, _why_not_replayed)


def _layer_figures(variant: str, row: dict[str, Any]) -> Figures:
    size, kind = f"{row['batch']} x {row['context']}{variant}", row["op"].partition(":")[2]
    if kind:
        yield f"{size}: {kind} layer, µs", row["us"]
    for peer, ratio in row["over_peers"].items() if kind == "dense" else ():
        yield f"{size}: {peer}, µs", row["us"] * ratio


def _op_figures(row: dict[str, Any]) -> Figures:
    yield f"{row['batch']} x {row['context']}: {row['op']}, GB/s", row["gb_s"]


def _step_figures(row: dict[str, Any]) -> Figures:
    yield f"{row['batch']} x {row['context']}: {row['mode']} step, ms", row["ms"]


def _why_not_replayed(log: str, rows: list[dict[str, Any]]) -> str | None:
    """An eager step, or an unfused one, would pass for a slow kernel."""
    warning = re.search("sfi_cuda decodes .*", log)
    reasons = {reason for row in rows for reason in row.get("eager_steps", ())}
    return warning[0] if warning else "; ".join(f"steps were eager: {x}" for x in reasons)


def _prompt_figures(row: dict[str, Any]) -> Figures:
    mode = "" if row["mode"] == "sfi" else f" in {row['mode']} mode"
    yield f"1 x {row['prompt']}: prompt{mode}, s", row["first_s"]


def _facts() -> dict[str, str]:
    def output(*command: str) -> str:
        if not shutil.which(command[0]):
            return "not found"
        return "; ".join(
            subprocess.run(command, capture_output=True, text=True).stdout.splitlines()
        )

    versions = {x.name.lower(): x.version for x in distributions()}
    query = "--query-gpu=name,compute_cap,memory.total,driver_version"
    return {
        "GPU and driver": output("nvidia-smi", query, "--format=csv,noheader"),
        "Host": f"{platform.machine()}, {os.cpu_count()} cores, Python {platform.python_version()}",
        "nvcc": output("nvcc", "--version").rpartition("; ")[2],
        "Commit": output("git", "describe", "--always", "--dirty") or "unknown",
    } | {name: versions.get(name, "not found") for name in ("torch", "transformers", "vllm")}


def steps_of(run: str, is_rehearsal: bool) -> list[Step]:
    probe = "import torch, transformers; assert torch.cuda.is_available(), 'torch finds no GPU'"
    lacks = "this is a rehearsal" if is_rehearsal else None
    find = Step("torch finds a GPU", _PROBE_SECONDS, [PYTHON, "-c", probe], is_vital=not lacks)
    build = [PYTHON, "setup.py", "-q", "build_ext", "--inplace"]
    return [
        find._replace(lacks=lacks),
        Step("build", _BUILD_SECONDS, build, is_vital=True),
        *getattr(Runs(is_rehearsal), run)(),
    ]


def main() -> int:
    parser = argparse.ArgumentParser("scripts/gpu", description=__doc__)
    names = [name for name in vars(Runs) if not name.startswith("_")]
    parser.add_argument("run", nargs="?", default="first", choices=names)
    parser.add_argument("--report", type=Path, help="default: build/gpu/RUN.md")
    parser.add_argument("--rehearse", action="store_true", help=Runs.__doc__)
    args = parser.parse_args()

    (logs := ROOT / "build/gpu").mkdir(parents=True, exist_ok=True)
    paths = [ROOT, logs, OFFLINE / "site", *filter(None, [os.environ.get("PYTHONPATH")])]
    os.environ.update(PYTHONPATH=os.pathsep.join(map(str, paths)), PYTHONUNBUFFERED="1")
    # The machine's own plugins may not suit the pytest in .offline/.
    os.environ.update(SFI_CUDA="ON", PYTEST_DISABLE_PLUGIN_AUTOLOAD="1")
    os.environ.setdefault("CUDAARCHS", "90a-real" if args.rehearse else "native")
    os.environ.setdefault("CMAKE_ARGS", "-DSFI_EMULATOR=ON" if args.rehearse else "")
    if OFFLINE.exists():
        os.environ.update(CUTLASS_DIR=str(OFFLINE / "cutlass"), HF_HUB_OFFLINE="1")

    steps = steps_of(args.run, args.rehearse)
    title, slowdown = f"sfi_cuda on a GPU: {args.run}", 1
    if args.rehearse:
        title, slowdown = f"A rehearsal, on the CPU and in the emulator: {args.run}", 10
    report = Report(args.report or logs / f"{args.run}.md", title, _facts(), SECONDS * slowdown)
    return report.run([step._replace(seconds=step.seconds * slowdown) for step in steps])


if __name__ == "__main__":
    sys.exit(main())
