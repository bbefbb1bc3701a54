"""`sfi-cuda serve`, with the `openai` client."""

import os
import re
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from openai import OpenAI
from transformers import AutoModelForCausalLM, AutoTokenizer

import sfi_cuda
from sfi_cuda._tools.cli import main
from sfi_cuda._tools.loading import Source

SYSTEM = {"role": "system", "content": "The cat sat on the mat. " * 20}


def wait_for(condition, server, log):
    deadline = time.monotonic() + 300
    while not condition(log.read_text()):
        assert server.poll() is None, log.read_text()
        assert time.monotonic() < deadline, log.read_text()
        time.sleep(0.1)


@pytest.fixture
def served(talker, tmp_path, request):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "sfi_cuda", "serve", talker, f"--port={port}", "--budget=none"]
    command += getattr(request, "param", [])
    log, environment = tmp_path / "log", os.environ | {"HF_HUB_OFFLINE": "1"}
    with log.open("w") as file:
        server = subprocess.Popen(command, stdout=file, stderr=file, env=environment)
    try:
        wait_for(lambda text: f"running on http://127.0.0.1:{port}" in text, server, log)
        yield port, server, log
    finally:
        server.terminate()
        server.wait(60)


def test_turns_beside_a_second_client_and_a_cancelled_request(served, talker):
    port, server, log = served
    client = OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="unused")
    model, tokenizer = (x.from_pretrained(talker) for x in (AutoModelForCausalLM, AutoTokenizer))

    def stream(messages, tokens):
        options = {"max_tokens": tokens, "temperature": 0, "stream": True}
        return client.chat.completions.create(model=talker, messages=messages, **options)

    def chat(name):
        messages = [SYSTEM]
        for turn in range(3):
            messages.append({"role": "user", "content": f"{name} asks {turn}."})
            text = "".join(x.choices[0].delta.content or "" for x in stream(messages, 12))
            inputs = tokenizer.apply_chat_template(
                messages, add_generation_prompt=True, return_tensors="pt"
            )
            expected = model.generate(**inputs, max_new_tokens=12, do_sample=False)[0, -12:]
            expected = tokenizer.decode(expected, skip_special_tokens=True)
            assert text.rstrip("\ufffd") == expected.rstrip("\ufffd")
            messages.append({"role": "assistant", "content": text})

    with stream([SYSTEM, {"role": "user", "content": "Go on."}], 1400) as cancelled:
        next(x for x in cancelled if x.choices[0].delta.content)
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(chat, ["Secret one", "Secret two"]))
    example = Path(__file__).parents[2] / "examples/client.py"
    subprocess.run([sys.executable, example, talker, "Who sat?", str(port)], check=True)

    wait_for(lambda text: text.count("sfi_cuda: request") == 8, server, log)
    lines = re.findall(r"request (\w+).*: \d+ prompt tokens, (\d+) reused", log.read_text())
    assert lines[0] == ("cancelled", "0")
    assert all(int(reused) > 480 for _, reused in lines[1:7])
    assert not re.search("Secret|Traceback", log.read_text())


@pytest.mark.parametrize("served", [["--int8"]], indirect=True)
def test_int8_gives_the_answer_of_generate(served, talker):
    client = OpenAI(base_url=f"http://127.0.0.1:{served[0]}/v1", api_key="unused")
    messages = [SYSTEM, {"role": "user", "content": "Who?"}]
    reply = client.chat.completions.create(
        model=talker, messages=messages, max_tokens=200, temperature=0
    )
    texts = []
    for kind in ("int8-dynamic", None):
        models = Source(talker, talker, torch.float32, torch.device("cpu"), quantized=kind).load()
        model, tokenizer = models.stock, models.tokenizer
        sfi_cuda.patch(model, budget=None)
        inputs = tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_tensors="pt"
        )
        ids = model.generate(**inputs, max_new_tokens=200, do_sample=False)[0, -200:]
        texts.append(tokenizer.decode(ids, skip_special_tokens=True))
    assert reply.choices[0].message.content == texts[0] != texts[1]


def test_what_cannot_be_served_is_refused_at_once(talker, capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        mistakes = {
            f"--port={taken.getsockname()[1]}": "cannot listen",
            "--port=70000": "--port is",
        }
        mistakes |= {"--prefix-cache=-1": "at least 0", "--chat-template-kwargs=[]": "JSON object"}
        for option, message in mistakes.items():
            assert main(["serve", talker, option]) == 2
            assert message in capsys.readouterr().err
