"""Rows and copies share pages, and memory follows the tokens that are held."""

import copy
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from oracle import cache_name
from tiny import SCOUTING, build, feed, generate, left_padded, patch, prompt
from tolerances import assert_logits
from transformers import DynamicCache, StaticCache

from sfi_cuda._local.pages import LayerPages
from sfi_cuda._local.pool import Lease
from sfi_cuda._local.table import assign, named_pages


def lease(cache):
    return cache.layers[0].kv.layers.lease


def pages(*caches):
    assert len({id(lease(cache).layers) for cache in caches}) == 1
    return len(named_pages(*(lease(cache).table for cache in caches)))


def started(length=600, cache=None, **settings):
    model, text, cache = build(), prompt(length), DynamicCache() if cache is None else cache
    patch(model, SCOUTING, **settings)
    feed(model, cache, [text])
    return model, text, cache


def alone(model, text, tokens):
    cache = DynamicCache()
    feed(model, cache, [text])
    return [feed(model, cache, [[token]]) for token in tokens][-1]


@pytest.mark.parametrize("dtype", [None, "fp8"])
def test_repeated_rows_copy_only_the_page_that_they_write(dtype):
    model, text, cache = started(cache_dtype=dtype)
    cache.batch_repeat_interleave(4)
    assert pages(cache) == 5
    for _ in range(2):
        logits = feed(model, cache, [[1], [2], [3], [4]])
    assert pages(cache) == 4 + 4
    assert_logits(logits, torch.cat([alone(model, text, [token] * 2) for token in (1, 2, 3, 4)]))


def test_copies_share_pages_even_when_one_is_cropped_and_the_pool_grows():
    model, text, cache = started()
    twins = [copy.deepcopy(cache) for _ in range(12)]
    cache.crop(-300)
    feed(model, cache, [prompt(200)])
    for twin in twins:
        logits = feed(model, twin, [[1]])
    assert pages(cache, *twins) == 4 + 12 + 2
    assert_logits(logits, alone(model, text, [1]))
    assert_logits(feed(model, twins[0], [[2]]), alone(model, text, [1, 2]))


def test_a_reordering_copies_nothing():
    model, cache, prompts = build(), DynamicCache(), [prompt(200) for _ in range(3)]
    patch(model, SCOUTING)
    feed(model, cache, prompts)
    layer = cache.layers[0].kv.layers.by_number[0]
    before = [x.clone() for x in (layer.buffers.k_cache[:6, :72], layer.buffers.k_packed)]
    with mock.patch.object(LayerPages, "copy", lambda _, sources, targets: copied.extend(sources)):
        copied = []
        cache.reorder_cache(torch.tensor([2, 0, 1]))
        logits = feed(model, cache, [[1]] * 3)
    assert cache.layers[0].kv.layers.by_number[0] is layer
    assert not copied
    assert all(map(torch.equal, before, (layer.buffers.k_cache[:6, :72], layer.buffers.k_packed)))
    assert_logits(logits, torch.cat([alone(model, prompts[b], [1]) for b in (2, 0, 1)]))


@pytest.mark.parametrize("dtype", [None, "fp8"])
@pytest.mark.parametrize(
    "options",
    [
        {"num_beams": 3},
        {"num_return_sequences": 3, "do_sample": True},
        {"num_beams": 3, "prefill_chunk_size": 200},
        {"num_beams": 3, "cache_implementation": "static"},
    ],
    ids=str,
)
def test_generate_stores_a_repeated_prompt_once(options, dtype, monkeypatch):
    model, prompts = build(), [prompt(520), prompt(260)]
    patch(model, SCOUTING, cache_dtype=dtype)

    def run():
        torch.manual_seed(1)
        inputs = left_padded(prompts) | {"max_new_tokens": 6, "output_logits": True}
        output = model.generate(**inputs, **options, return_dict_in_generate=True)
        table = output[cache_name()].layers[0].kv.layers.lease.table
        return torch.stack(output.logits), len(named_pages(table))

    shared, used = run()
    assert used <= 4 + 2 + 3 * (4 if "cache_implementation" in options else 2)
    monkeypatch.setattr(Lease, "share_equal_pages", lambda *_: None)
    apart, more = run()
    assert more > used or "num_beams" in options  # Beams also share through their reordering.
    torch.testing.assert_close(shared, apart, atol=1e-2 if dtype else 5e-4, rtol=0)


def test_the_rows_of_a_cache_that_generate_is_given_may_differ():
    model, text, caches = build(), prompt(300), [DynamicCache(), DynamicCache()]
    for cache in caches:
        feed(model, cache, [text[:100], text[100:200]])
    options = {"num_return_sequences": 2, "do_sample": True}
    expected = generate(model, [text], 2, caches[0], **options | {"top_k": 1})[1]
    patch(model, budget=400)
    assert_logits(generate(model, [text], 2, caches[1], **options | {"top_k": 1})[1], expected)


def test_beams_on_cuda(cuda, monkeypatch):
    monkeypatch.setattr("sfi_cuda.integrations.transformers.support.check_once", lambda *_: None)
    model, prompts = build(), [prompt(254)]
    expected = generate(model, prompts, 4, num_beams=2)[1]
    patch(model.to(cuda.device), budget=400)
    assert_logits(generate(model, prompts, 4, num_beams=2)[1], expected)


def test_a_static_copy_has_pages_of_its_own():
    model, text, cache = started(200, StaticCache(config=build().config, max_cache_len=300))
    twin = copy.deepcopy(cache)
    assert lease(twin).layers is not lease(cache).layers
    assert_logits(feed(model, twin, [[1]]), alone(model, text, [1]))


def test_a_copy_that_must_grow_while_another_steps_moves_out():
    model, text, cache = started()
    twin, more = copy.deepcopy(cache), prompt(1500)

    def grow(*_):
        hook.remove()
        results.append(feed(model, twin, [more]))

    results, hook = [], model.model.layers[1].register_forward_pre_hook(grow)
    feed(model, cache, [[1]])
    assert lease(twin).layers is not lease(cache).layers
    assert_logits(feed(model, cache, [[2]]), alone(model, text, [1, 2]))
    assert_logits(results[0], feed(model, DynamicCache(), [text + more]))


def test_copies_on_several_threads():
    model, _, cache = started(250)
    parts = [prompt(n) for n in (700, 3, 300, 900, 130, 5)]

    def go_on(part):
        own = copy.deepcopy(cache)
        return [feed(model, own, [tokens]) for tokens in (part, [1], part, [2], [3])][-1]

    with ThreadPoolExecutor(3) as pool:
        together = list(pool.map(go_on, parts))
    assert_logits(torch.cat(together), torch.cat(list(map(go_on, parts))))


def test_benchmarks_can_have_real_copies():
    model, text, cache = started()
    cache.batch_repeat_interleave(3)
    cache.layers[0].kv.unshare()
    assert pages(cache) == 15
    assert_logits(feed(model, cache, [[1]] * 3)[2:], alone(model, text, [1]))


def test_short_rows_take_no_pages_for_their_padding_and_dropped_rows_free_theirs():
    model, cache, short = build(), DynamicCache(), prompt(4)
    patch(model, SCOUTING)
    generate(model, [prompt(4000), *[short] * 3], 1, cache)
    assert pages(cache) == 32 + 3
    cache.batch_select_indices(torch.tensor([2]))
    mask = (torch.arange(4001) >= 3996)[None]
    logits = feed(model, cache, [[1]], attention_mask=mask, position_ids=torch.tensor([[4]]))
    assert lease(cache).layers[0].capacity < 10
    assert_logits(logits, alone(model, short, [1]))


@given(st.data())
def test_a_row_owns_every_page_that_it_will_write(data):
    batch, columns = data.draw(st.integers(1, 4)), data.draw(st.integers(1, 4))
    tables = st.lists(st.integers(0, 7), min_size=batch * columns, max_size=batch * columns)
    old, other = (np.reshape(data.draw(tables), (batch, columns)) for _ in range(2))
    lengths = np.array([data.draw(st.integers(0, 128 * columns)) for _ in range(batch)])
    table, sources, targets = assign(
        old, [other], np.full(batch, columns + 1), columns + 1, lengths
    )
    copies = dict(zip(targets, sources, strict=True))
    assert not {*targets} & {*old.flat, *other.flat}
    for (row, column), page in np.ndenumerate(table):
        if column * 128 < lengths[row]:
            assert copies.get(page, page) == old[row, column]
        if column >= lengths[row] // 128:
            assert (table == page).sum() + (other == page).sum() == 1
        else:
            assert page == old[row, column]


MEMORY = """
import resource, torch, transformers as t, sfi_cuda
from sfi_cuda._tools.memory import resident
config = t.LlamaConfig(vocab_size=64, hidden_size=32, intermediate_size=32, num_hidden_layers=32,
    head_dim=128, num_attention_heads=8, num_key_value_heads=8, max_position_embeddings=10**7)
model = t.LlamaForCausalLM(config).bfloat16().eval()
torch.set_grad_enabled(False)
sfi_cuda.patch(model, budget=None)
model(torch.ones(64, 4, dtype=torch.long), use_cache=False)
limit = resident("VmSize") + (3 << 30)
resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
before = resident()
output = model(torch.ones(64, 4, dtype=torch.long))
print(resident() - before >> 20)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_memory_follows_the_tokens_under_a_limit_of_address_space():
    """Llama 3 8B's cache. 256 tokens are 32 MiB, and each row's head touches its own 4 KiB."""
    run = subprocess.run([sys.executable, "-c", MEMORY], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert int(run.stdout) < 256
