"""Decoding with a StaticCache, where a step is one graph."""

import pytest
import torch
from oracle import Oracle, cache_name
from tiny import (
    BOUNDARIES,
    SMALL,
    assert_follows_the_method,
    build,
    feed,
    left_padded,
    patch,
    prompt,
)
from tolerances import assert_logits
from transformers import CompileConfig, StaticCache

import sfi_cuda


@pytest.fixture
def graphs():
    torch.compiler.reset()
    torch._dynamo.utils.counters.clear()
    return lambda: torch._dynamo.utils.counters["stats"]["unique_graphs"]


@pytest.mark.parametrize(
    ("family", "backend"),
    [("llama", "inductor"), ("gemma2", "aot_eager"), ("deepseek_v3", "aot_eager")],
)
def test_generate_compiles_one_graph_for_every_kind_of_step(graphs, family, backend):
    options = CompileConfig(fullgraph=True, backend=backend, mode=None)
    options._compile_all_devices = True
    model = build(family, first_k_dense_replace=2)
    stats = assert_follows_the_method(
        model, [prompt(70), prompt(30)], 30, cache_implementation="static", compile_config=options
    )
    assert min(stats.slow_steps, stats.fast_steps, stats.dense_steps) > 0
    # transformers' own sliding layer counts in Python, which costs it one recompilation.
    assert graphs() == 1 + (family == "gemma2")


def test_a_compiled_loop_survives_a_reset(graphs):
    model, stock = build(), build()
    stock.load_state_dict(model.state_dict())
    cache = StaticCache(model.config, max_cache_len=128)
    patch(model)
    step = torch.compile(model, fullgraph=True, backend="aot_eager")
    for length in (100, 40):
        oracle, text = Oracle(stock, SMALL, BOUNDARIES), prompt(length)
        cache.reset()
        assert_logits(feed(model, cache, [text])[0], oracle.feed(text, prefill=True))
        for token in prompt(20):
            assert_logits(feed(step, cache, [[token]])[0], oracle.feed([token]))
        assert sfi_cuda.stats(model).fast_steps == oracle.kinds.count("fast") > 0
    assert graphs() == 1


@pytest.mark.parametrize("family", ["llama", "phi3", "gemma3_text", "granitemoehybrid with mamba"])
@pytest.mark.parametrize(("length", "options"), [(1, {}), (60, {"prefill_chunk_size": 59})])
def test_a_prefill_of_one_token(family, length, options):
    assert_follows_the_method(
        build(family), [prompt(length)], 8, cache_implementation="static", **options
    )


def test_a_prompt_beyond_the_cache():
    model = build()
    patch(model)
    with pytest.raises(ValueError, match="needs 70 tokens, but the StaticCache holds 64"):
        feed(model, StaticCache(model.config, max_cache_len=64), [prompt(70)])


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
def test_a_step_replays_as_a_cuda_graph():
    model, text = build(), prompt(130)
    oracle, cache = Oracle(model, SMALL, BOUNDARIES), StaticCache(model.config, max_cache_len=160)
    patch(model.cuda())
    ids = left_padded([text])["input_ids"].cuda()
    token, graph = ids[:, 100:101].clone(), torch.cuda.CUDAGraph()
    with torch.no_grad():
        model(ids[:, :100], **{cache_name(): cache})
        model(token, **{cache_name(): cache})
        with torch.cuda.graph(graph):
            logits = model(token, **{cache_name(): cache}).logits
    oracle.feed(text[:100], prefill=True), oracle.feed(text[100:101])
    for j in range(101, 130):
        token.copy_(ids[:, j : j + 1])
        graph.replay()
        assert_logits(logits[0, 0].cpu(), oracle.feed([text[j]]))
