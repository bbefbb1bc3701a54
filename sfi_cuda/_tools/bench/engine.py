"""Another engine, in a process of its own.

It gets its job as a line of JSON on standard input, and answers with one that holds `dense`. Then
for each line of token ids, one for each row, it decodes a step and prints the seconds.

If the job's `bench` is "request", each line is a count of new tokens, and then `batch` prompts of
one length. The engine answers them greedily from an empty cache. It prints the seconds to the first
tokens and to the last, and then the first prompt's answer, so that its text can be checked.
"""

from __future__ import annotations

import json
import shlex
import subprocess
import time
from typing import Any

import torch
from torch import Tensor

from sfi_cuda._tools import memory
from sfi_cuda._tools.loading import Source, name_of

_SPIN = 0.03  # seconds for which a pool's idle threads may still hold the cores


def job_for(source: Source, prompt: int, context: int, batch: int) -> dict[str, Any]:
    job = {"model": source.model, "dtype": name_of(source.dtype), "device": str(source.device)}
    sizes = {"prompt": prompt, "context": context, "batch": batch}
    return {**job, **sizes, "threads": torch.get_num_threads()}


class Engine:
    def __init__(self, command: str, job: dict[str, Any]) -> None:
        self._command = command
        pipe = subprocess.PIPE
        self._process = subprocess.Popen(shlex.split(command), stdin=pipe, stdout=pipe, text=True)
        self.dense: bool = json.loads(self._ask(json.dumps(job)))["dense"]

    def step(self, ids: Tensor) -> float:
        time.sleep(_SPIN)
        seconds = float(self._ask(" ".join(map(str, ids.flatten().tolist()))))
        time.sleep(_SPIN)
        return seconds

    def request(
        self, prompts: Tensor, new_tokens: int, follow_ups: Tensor
    ) -> tuple[dict[str, float], list[int]]:
        """It is asked no follow-up. The memory is that of the command's own process."""
        memory.forget_peak(self._process.pid)
        line = " ".join(map(str, [new_tokens, *prompts.flatten().tolist()]))
        first, last, *answer = self._ask(line).split()
        peak = memory.resident("VmHWM", self._process.pid)
        row = {"first_s": float(first), "last_s": float(last), "peak_mib": peak / 2**20}
        return row, list(map(int, answer))

    def close(self) -> None:
        try:
            self._process.communicate(timeout=30)
        except (subprocess.TimeoutExpired, BrokenPipeError):
            self._process.kill()

    def _ask(self, line: str) -> str:
        assert self._process.stdin
        assert self._process.stdout
        try:
            print(line, file=self._process.stdin, flush=True)
            answer: str = self._process.stdout.readline()
        except BrokenPipeError:
            answer = ""
        if not answer:
            raise OSError(f"`{self._command}` ended with status {self._process.wait()}")
        return answer
