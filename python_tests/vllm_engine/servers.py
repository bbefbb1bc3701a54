"""`vllm serve` on the loopback address."""

import contextlib
import json
import os
import re
import signal
import socket
import subprocess
import time
import urllib.request
import uuid

import openai
from common import ENVIRONMENT, HAS_GPU


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def wait_for(condition, explain):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline, explain()
        time.sleep(0.5)


class Server:
    def __init__(self, folder, model, settings, *others, **environment):
        port, self._log = free_port(), folder / f"{uuid.uuid4().hex}.log"
        options = f"--host 127.0.0.1 --port {port} --dtype float32 --max-model-len 512 "
        options += (
            f"--max-num-seqs 16 --max-num-batched-tokens 256 --kv-cache-memory-bytes {2**28} "
        )
        options += "--num-gpu-blocks-override 20 --served-model-name small"
        command = ["vllm", "serve", model, *options.split(), *others]
        command += [] if HAS_GPU else ["--enforce-eager"]
        command += ["--additional-config", json.dumps({"sfi_cuda": settings})]
        environment = ENVIRONMENT | {"VLLM_LOG_STATS_INTERVAL": "1"} | environment
        with self._log.open("w") as file:
            self._process = subprocess.Popen(
                command, env=environment, stdout=file, stderr=file, start_new_session=True
            )
        address = f"http://127.0.0.1:{port}/v1"
        self.client = openai.OpenAI(base_url=address, api_key="none", max_retries=0, timeout=120)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.kill()

    def kill(self):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()

    def log(self):
        return self._log.read_text()

    def wait_until_ready(self):
        def is_ready():
            assert self._process.poll() is None, self.log()[-6000:]
            return "Application startup complete" in self.log()

        wait_for(is_ready, self.log)

    def metrics(self, prefix="sfi_cuda:"):
        with urllib.request.urlopen(str(self.client.base_url.join("/metrics"))) as page:
            found = re.findall(rf"^{prefix}(\S+) (\S+)$", page.read().decode(), re.MULTILINE)
        return {name: float(value) for name, value in found}

    def complete(self, prompt, count, headers=None, stream=False, **body):
        return self.client.completions.create(
            model="small",
            prompt=prompt,
            max_tokens=count,
            temperature=0,
            logprobs=2,
            stream=stream,
            extra_body={"ignore_eos": True, "return_tokens_as_token_ids": True} | body,
            extra_headers=headers,
        )


def run_of(*answers):
    """Of a whole answer, or of a stream's chunks."""
    parts = [answer.choices[0].logprobs for answer in answers]
    return {
        "tokens": [int(token.split(":")[1]) for x in parts for token in x.tokens],
        "best": [sorted(top.values(), reverse=True) for x in parts for top in x.top_logprobs],
    }
