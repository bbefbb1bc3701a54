"""Several servers that work together. The budget covers the first prompt, and not the second."""

import json
from contextlib import ExitStack

import openai
import pytest
import small_models
from common import HAS_GPU, assert_equal, random_prompts
from engines import job, patched, run, runs_of
from servers import Server, free_port, run_of, wait_for
from test_features import COUNT, PROMPTS, SETTINGS

pytestmark = [pytest.mark.deployment, pytest.mark.skipif(HAS_GPU, reason="they would share a GPU")]
FAST = 'decode_steps{kind="fast"}'


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Its path, stock vLLM's answer to the first prompt, and `patch`'s to the second."""
    folder = tmp_path_factory.mktemp("model")
    path = small_models.save(folder, "llama")
    (stock,) = run(folder, job(path, None, [PROMPTS[:1]], COUNT))
    return path, [*runs_of(stock), *patched(path, SETTINGS, PROMPTS[1:], COUNT)]


def assert_fast_steps(server, count):
    assert count > 0
    wait_for(lambda: server.metrics().get(FAST, 0) >= count, server.metrics)
    assert server.metrics()[FAST] == count


def test_two_stages_on_two_nodes_one_of_which_is_killed(model, tmp_path):
    path, expected = model
    options = f"-pp 2 --nnodes 2 --master-addr 127.0.0.1 --master-port {free_port()} --node-rank"
    timeout = {"VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS": "20"}
    with (
        Server(tmp_path, path, SETTINGS, *options.split(), "0", **timeout) as first,
        Server(tmp_path, path, SETTINGS, *options.split(), "1", "--headless") as second,
    ):
        first.wait_until_ready()
        assert_equal([run_of(first.complete(x, COUNT)) for x in PROMPTS], expected)
        assert_fast_steps(first, expected[1]["fast"])

        whole, chunks = run_of(first.complete(PROMPTS[1], 60)), []
        stream = first.complete(PROMPTS[1], 60, stream=True)
        chunks.append(next(stream))
        second.kill()
        with pytest.raises(openai.APIError):
            chunks.extend(stream)
        tokens = run_of(*chunks)["tokens"]
        assert tokens == whole["tokens"][: len(tokens)]


def test_metrics_count_all_data_parallel_engines(model, tmp_path):
    path, expected = model
    options = ("-dp", "2", "--api-server-count", "1", "--data-parallel-address", "127.0.0.1")
    one_node = {"VLLM_CPU_SIM_MULTI_NUMA": "1", "VLLM_CPU_OMP_THREADS_BIND": "auto"}
    with Server(tmp_path, path, SETTINGS, *options, **one_node) as server:
        server.wait_until_ready()
        for rank in "01":
            answers = [server.complete(x, COUNT, {"X-data-parallel-rank": rank}) for x in PROMPTS]
            assert_equal(map(run_of, answers), expected)
        assert_fast_steps(server, 2 * expected[1]["fast"])


def test_separate_prefill_over_nixl(model, tmp_path):
    path, expected = model

    def start(role, settings):
        transfer = json.dumps({"kv_connector": "NixlConnector", "kv_role": role})
        channel = {"HOST": "127.0.0.1", "PORT": str(free_port())}
        environment = {f"VLLM_NIXL_SIDE_CHANNEL_{name}": x for name, x in channel.items()}
        environment |= {"UCX_TLS": "tcp,self", "UCX_NET_DEVICES": "lo"}
        options = ("--kv-transfer-config", transfer)
        return stack.enter_context(Server(tmp_path, path, settings, *options, **environment))

    def prefilled(prompt):
        answer = producer.complete(prompt, 1, kv_transfer_params={"do_remote_decode": True})
        return {"kv_transfer_params": answer.kv_transfer_params}

    def loaded_tokens():
        return sum(consumer.metrics("vllm:external_prefix_cache_hits_total").values())

    with ExitStack() as stack:
        producer, consumer = start("kv_producer", SETTINGS), start("kv_consumer", SETTINGS)
        other = start("kv_consumer", SETTINGS | {"fine_sketch": False})
        for server in (producer, consumer, other):
            server.wait_until_ready()

        # The first transfer waits for its handshake, so this is cancelled before it has ended.
        for prompt in random_prompts(500, 499, 498):
            consumer.complete(prompt, 1, stream=True, **prefilled(prompt)).close()
        consumer.complete([5], 1)
        before = loaded_tokens()
        answers = [consumer.complete(x, COUNT, **prefilled(x)) for x in PROMPTS]
        assert_equal(map(run_of, answers), expected)
        assert loaded_tokens() - before >= sum(map(len, PROMPTS)) - 2
        assert_fast_steps(consumer, expected[1]["fast"])

        with pytest.raises(openai.InternalServerError):
            other.complete(PROMPTS[1], COUNT, **prefilled(PROMPTS[1]))
        assert "'fine_sketch': False" in other.log().partition("hash mismatch")[2]

        (prompt,) = random_prompts(300)
        orphan = prefilled(prompt)
        producer.kill()
        with pytest.raises(openai.InternalServerError):
            consumer.complete(prompt, COUNT, **orphan)
        again = run_of(consumer.complete(prompt, COUNT))
        assert_equal([again], patched(path, SETTINGS, [prompt], COUNT))
