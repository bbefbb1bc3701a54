"""A real llama-server answers questions about planted facts in fast steps."""

import contextlib
import random
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import httpx2
import pytest
from programs import PROGRAMS, counts_in, environment, granite, run

pytestmark = pytest.mark.programs
SETTINGS = "budget=128,recent=32"
PLACES = ["harbour", "library", "garden", "market", "station", "bridge", "museum", "school"]


def document(code, sentences=45):
    """About 12 tokens for each sentence, with the code two thirds of the way through."""
    rng = random.Random(0)
    lines = [
        f"On day {day} we walked from the {' to the '.join(rng.sample(PLACES, 2))}."
        for day in range(sentences)
    ]
    lines.insert(2 * sentences // 3, f"The secret code of the vault is {code}.")
    return " ".join(lines)


def question(code):
    """The answer's first token comes from the prompt's pass, so the code must come later."""
    return (
        f"<|start_of_role|>user<|end_of_role|>{document(code)}\nWhat is the secret code of the "
        "vault?<|end_of_text|>\n<|start_of_role|>assistant<|end_of_role|>The secret code of"
    )


class Server:
    def __init__(self, client):
        self.client = client

    def post(self, path, **body):
        return self.client.post(path, json=body).raise_for_status().json()

    def complete(self, prompt, **options):
        return self.post(
            "/completion", **{"prompt": prompt, "temperature": 0, "n_predict": 16} | options
        )

    def finds(self, code, **options):
        reply = self.complete(question(code), **options)
        assert code in reply["content"]
        return reply["timings"]


@contextlib.contextmanager
def serving(folder, *options):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [PROGRAMS / "llama-server", "-m", granite(), "-fa", "on", "--port", port, *options]
    with (
        (folder / "log").open("w") as log,
        httpx2.Client(base_url=f"http://127.0.0.1:{port}", timeout=600, trust_env=False) as client,
        subprocess.Popen(map(str, command), env=environment(SETTINGS), stderr=log) as process,
    ):
        try:
            while True:
                assert process.poll() is None, (folder / "log").read_text()
                with contextlib.suppress(httpx2.TransportError):
                    if client.get("/health").is_success:
                        break
                time.sleep(0.2)
            yield Server(client)
        finally:
            process.terminate()
    n = counts_in((folder / "log").read_text())
    assert n["fast"] > n["slow"] + n["dense"], n
    assert not n["by_ggml"]


@pytest.mark.parametrize("cache", ["--kv-unified", "--no-kv-unified"])
def test_four_clients_at_once(tmp_path, cache):
    codes = ["482913", "750264", "139587", "604378"]
    with serving(tmp_path, "-c", 4096, "-np", 4, cache) as server, ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda code: server.finds(code, n_predict=32, ignore_eos=True), codes))


def test_after_an_edit_and_after_a_restored_slot(tmp_path):
    with serving(tmp_path, "-c", 1024, "-np", 1, "--slot-save-path", tmp_path) as server:
        server.finds("482913")
        server.post("/slots/0?action=save", filename="first")
        assert server.finds("750264")["cache_n"] > 300
        server.post("/slots/0?action=restore", filename="first")
        assert server.finds("482913")["prompt_n"] == 1


def test_after_a_context_shift(tmp_path):
    """The cache fills up before the model reaches the code, which the shift leaves in it."""
    with serving(tmp_path, "-c", 768, "-np", 1, "--context-shift") as server:
        prompt = server.post("/tokenize", content=question("482913"), parse_special=True)["tokens"]
        filler = server.post("/tokenize", content=" It rained." * 200)["tokens"]
        prompt[3:3] = filler[: 765 - len(prompt)]
        reply = server.complete(prompt, n_keep=3, n_predict=24, ignore_eos=True)
        assert "482913" in reply["content"]
        assert reply["tokens_cached"] < 500


def test_with_drafts(tmp_path):
    drafts = (
        "--spec-type",
        "ngram-simple",
        "--spec-ngram-simple-size-n",
        2,
        "--spec-ngram-simple-size-m",
        8,
    )
    with serving(tmp_path, "-c", 1024, "-np", 1, *drafts) as server:
        timings = server.finds("482913", n_predict=48, ignore_eos=True)
        assert 0 < timings["draft_n_accepted"] < timings["draft_n"]


def test_a_bad_setting_stops_it():
    log = run(
        PROGRAMS / "llama-server",
        "-m",
        granite(),
        "-c",
        256,
        "--port",
        0,
        settings="budget=x",
        status=1,
    )
    assert "budget is 'x'" in log
