"""`prompt_budget`: what a chunk of a prompt reads, and who may reuse its keys and values."""

import pytest
import torch
from oracle import cache_name
from test_prefill import DEVICES, masked_attention
from tiny import HYBRIDS, build, feed, generate, patch, prompt
from tolerances import assert_as_accurate, assert_logits
from transformers import DynamicCache

import sfi_cuda
from sfi_cuda._core import dense, sparse
from sfi_cuda._core.layer import AttentionOptions
from sfi_cuda.integrations.transformers import chunks

MODELS = {"llama": {}, "gpt_oss": {}, "deepseek_v2": {}, "mimo_v2_flash": {}} | HYBRIDS
SIZES = {"SINK": 4, "WINDOW": 8, "CHUNK": 12, "DENSE_END": 10, "BLOCK": 4, "_SAMPLED": 3}


@pytest.fixture(autouse=True)
def small_sizes(monkeypatch):
    for name, size in (SIZES | {"_CHUNKS_AT_ONCE": 3}).items():
        monkeypatch.setattr(sparse, name, size)


def keys_of_chunk(q, k, start, stop, budget, scale):
    """docs/method.md's rule for one KV head. `q` is [group, all tokens, dim]."""
    window = (start - 8) // 4 * 4
    blocks = torch.arange(4, window).view(-1, 4)
    votes = (q[:, start:stop:3] @ k[blocks].mean(1).T * scale).softmax(2).sum((0, 1))
    chosen = blocks[votes.topk(-(-budget // 4)).indices].flatten().tolist()
    return [*range(4), *sorted(chosen), *range(window, stop)]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kernel", ["ours", "torch's"])
@pytest.mark.parametrize("feature", ["plain", "softcap", "sinks"])
@pytest.mark.parametrize(("cached", "later"), [(0, 0), (41, 0), (41, 4), (70, 50)])
def test_each_chunk_reads_the_keys_that_the_rule_names(
    monkeypatch, device, kernel, feature, cached, later
):
    if kernel == "torch's":
        monkeypatch.setattr(dense, "_suits_the_cpu_kernel", lambda *_: False)
    n, budget = 131, 10
    q, k, v = torch.randn(1, 6, n, 32), torch.randn(1, 2, n, 32), torch.randn(1, 2, n, 16)
    sinks = torch.randn(6) if feature == "sinks" else None
    options = AttentionOptions(0.3, 2.0 * (feature == "softcap"), sinks)
    first, last = max(cached, 28), min(n, n + later - 10)
    positions = sparse.sparse_positions(budget, range(cached, n), n + later)
    assert positions == range(first, last)

    def expected(dtype):
        out = masked_attention(q.to(dtype), k.to(dtype), v.to(dtype), range(1, n + 1), options)
        for start in range(first, last, 12):
            stop = min(start + 12, last)
            for head, group in enumerate((slice(0, 3), slice(3, 6))):
                read = keys_of_chunk(q[0, group], k[0, head], start, stop, budget, 0.3)
                own = (q[:, group, start:stop], k[:, [head]][:, :, read], v[:, [head]][:, :, read])
                seen = range(len(read) - stop + start + 1, len(read) + 1)
                part = options._replace(sink_logits=None if sinks is None else sinks[group])
                out[:, group, start:stop] = masked_attention(
                    *(x.to(dtype) for x in own), seen, part
                )
        return out[:, :, cached:]

    inputs = (x.to(device) for x in (q[:, :, cached:], k, v))
    there = options._replace(sink_logits=sinks if sinks is None else sinks.to(device))
    out = sparse.sparse_attention(*inputs, positions, budget, there).cpu()
    assert_as_accurate(out, expected(torch.float64), expected(torch.float32))


@pytest.mark.parametrize("family", MODELS)
@pytest.mark.parametrize("chunk", [None, 50])
def test_a_budget_that_covers_the_prompt_gives_the_dense_logits(monkeypatch, family, chunk):
    """The second time every chunk gathers its keys, and chooses all of them."""
    model, prompts = build(family, **MODELS[family]), [prompt(120), prompt(83), prompt(9)]
    with patch(model, budget=None):
        expected = generate(model, prompts, 3, prefill_chunk_size=chunk)[1]
    patch(model, budget=None, prompt_budget=120)
    assert_logits(generate(model, prompts, 3, prefill_chunk_size=chunk)[1], expected)

    gathered = []

    def everything(chunks, means, first, budget, scale):
        gathered.append(first)
        return torch.arange(first + chunks.shape[2]).expand(1, len(means), -1)

    monkeypatch.setattr(sparse, "_positions", everything)
    monkeypatch.setattr(sparse, "_CHUNKS_AT_ONCE", 1)
    patch(model, budget=None, prompt_budget=8)
    assert_logits(generate(model, prompts, 3, prefill_chunk_size=chunk)[1], expected)
    assert gathered


@pytest.mark.parametrize("family", ["llama", "deepseek_v2"])
def test_a_row_of_a_padded_batch_reads_as_it_does_alone(family):
    model, prompts = build(family), [prompt(120), prompt(83), prompt(9)]
    with patch(model, budget=None):
        exact = generate(model, prompts, 1)[1]
    patch(model, budget=None, prompt_budget=8)
    alone = torch.cat([generate(model, [x], 1)[1] for x in prompts])
    assert_logits(generate(model, prompts, 1)[1], alone)
    assert ((alone - exact).abs().amax((1, 2)) > 1e-2).tolist() == [True, True, False]


@pytest.mark.parametrize("cut_by", ["the library", "generate"])
def test_only_the_end_of_the_whole_prompt_is_dense(monkeypatch, cut_by):
    """The first sparse position is 24, so passes of 48 cut no chunk."""
    model, text = build(), [prompt(140)]
    patch(model, budget=None, prompt_budget=8)
    expected = generate(model, text, 2)[1]
    if cut_by == "the library":
        monkeypatch.setattr(chunks, "CPU_TOKENS", 48)
    size = 48 if cut_by == "generate" else None
    assert_logits(generate(model, text, 2, prefill_chunk_size=size)[1], expected)


@pytest.mark.parametrize(("before", "after"), [(8, None), (None, 8), (8, 16)])
def test_a_prompt_is_not_shared_across_budgets(tmp_path, before, after):
    model, text, path = build(), [prompt(120)], tmp_path / "cache"
    patch(model, budget=None, prompt_budget=before, prefix_cache=1024)
    generate(model, text, 1)
    cache = sfi_cuda.prefill(model, torch.tensor(text))
    sfi_cuda.save_cache(model, cache, path)
    generate(model, text, 1, sfi_cuda.load_cache(model, path))
    assert sfi_cuda.stats(model).reused_tokens == 119

    patch(model, budget=None, prompt_budget=after, prefix_cache=1024)
    with pytest.raises(ValueError, match=f"prompt_budget was {before}, and is now {after}"):
        sfi_cuda.load_cache(model, path)
    expected = generate(model, text, 2)[1]
    assert sfi_cuda.stats(model).reused_tokens == 0
    assert_logits(generate(model, text, 2, cache)[1], expected)


def test_a_cache_that_two_budgets_have_filled_cannot_be_saved(tmp_path):
    model = build()
    cache = DynamicCache(config=model.config)
    for budget in (8, None):
        patch(model, budget=None, prompt_budget=budget)
        feed(model, cache, [prompt(60)])
    with pytest.raises(ValueError, match="other weights, settings"):
        sfi_cuda.save_cache(model, cache, tmp_path / "cache")


def test_a_sparse_prompt_refuses_a_backward_pass():
    model = build()
    patch(model, budget=None, prompt_budget=8)
    logits = model(torch.tensor([prompt(60)]), **{cache_name(): DynamicCache()}).logits
    with pytest.raises(RuntimeError, match="prompt_budget"):
        logits.sum().backward()
