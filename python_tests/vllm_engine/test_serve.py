import contextlib
import json
import os
import random
import re
import signal
import socket
import subprocess
import time
import urllib.request
import uuid
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import small_models
from common import ENVIRONMENT, HAS_GPU, SMALL, compare


@pytest.fixture
def server(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    options = f"--host 127.0.0.1 --port {port} --dtype float32 --max-model-len 512 "
    options += f"--max-num-seqs 16 --max-num-batched-tokens 256 --kv-cache-memory-bytes {2**28} "
    options += "--num-gpu-blocks-override 20 --served-model-name small"
    command = ["vllm", "serve", small_models.save(tmp_path, "llama"), *options.split()]
    command += [] if HAS_GPU else ["--enforce-eager"]
    command += ["--additional-config", json.dumps({"sfi_cuda": SMALL})]
    log, environment = tmp_path / "log", ENVIRONMENT | {"VLLM_LOG_STATS_INTERVAL": "1"}
    with log.open("w") as file:
        process = subprocess.Popen(
            command, env=environment, stdout=file, stderr=file, start_new_session=True
        )
    try:
        deadline = time.monotonic() + 600
        while "Application startup complete" not in log.read_text():
            assert process.poll() is None, log.read_text()[-6000:]
            assert time.monotonic() < deadline
            time.sleep(0.5)
        yield (
            openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0),
            log,
        )
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def test_overlapping_requests_with_cancellation_and_preemption(server):
    (client, log), rng = server, random.Random(0)
    # Most prompts end just short of a block, so that they need another while they decode.
    lengths = [rng.choice([30, 120, 124, 250, 252, 380]) for _ in range(32)]
    prompts = [rng.choices(range(3, 256), k=n) for n in lengths]

    def ask(i, name, cancel=False):
        stream = client.completions.create(
            model="small",
            prompt=prompts[i],
            max_tokens=100 if cancel else 16,
            temperature=0,
            logprobs=2,
            stream=True,
            extra_body={
                "ignore_eos": True,
                "cache_salt": uuid.uuid4().hex,
                "return_tokens_as_token_ids": True,
            },
            extra_headers={"X-Request-Id": f"{name}{i}x"},
        )
        result = {"tokens": [], "best": []}
        with stream:
            for chunk in stream:
                logprobs = chunk.choices[0].logprobs
                result["tokens"] += logprobs.tokens
                result["best"] += [
                    sorted(top.values(), reverse=True) for top in logprobs.top_logprobs
                ]
                if cancel and len(result["tokens"]) >= 3:
                    return None
        assert len(result["tokens"]) == 16
        return result

    with ThreadPoolExecutor(32) as pool:
        results = list(pool.map(lambda i: ask(i, "busy", cancel=i % 4 == 3), range(32)))

    preempted = set(map(int, re.findall(r"busy(\d+)x\S* was preempted", log.read_text())))
    others = [i for i, result in enumerate(results) if result and i not in preempted]
    assert preempted
    assert len(others) >= 12
    errors = [e for i in others for e in compare(results[i], ask(i, "solo"))]
    print(f"{len(preempted)} preempted; {len(errors)} of {16 * len(others)} tokens as solo")
    assert len(errors) >= 14 * len(others)

    deadline = time.monotonic() + 60
    while not (line := re.findall("SFI since the start.*", log.read_text())[-1]).endswith(
        " 0 requests hold state"
    ):
        assert time.monotonic() < deadline, line
        time.sleep(0.5)
    assert float(re.search(r"([\d.]+)% fast", line)[1]) > 50

    def metrics():
        with urllib.request.urlopen(str(client.base_url.join("/metrics"))) as page:
            found = re.findall(r"^sfi_cuda:(\S+) (\S+)$", page.read().decode(), re.MULTILINE)
        return {name: float(value) for name, value in found}

    while metrics().get('decode_steps{kind="fast"}', 0) < 10 * len(others):
        assert time.monotonic() < deadline, metrics()
        time.sleep(0.5)
    assert 0 <= metrics()["fast_step_share"] <= 1
    assert 0.2 < metrics()["cache_read_share"] < 3
    assert not re.search("ERROR|Traceback", log.read_text().partition("startup complete")[2])
