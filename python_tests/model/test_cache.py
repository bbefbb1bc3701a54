import copy

import pytest
import torch
from oracle import Oracle, cache_name
from tiny import BOUNDARIES, SMALL, assert_follows_the_method, build, feed, generate, patch, prompt
from tolerances import assert_logits
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import DynamicCache

import sfi_cuda


def test_the_cache_grows_in_place():
    model, cache = build(), DynamicCache()
    patch(model)
    feed(model, cache, [prompt(60)] * 2)
    layers = cache.layers[0].kv.layers
    before = layers.by_number[0].buffers.k_cache
    for token in prompt(200):
        feed(model, cache, [[token]] * 2)
    after = layers.by_number[0].buffers.k_cache
    assert (after.data_ptr(), (layers.table >= 0).sum()) == (before.data_ptr(), 2 * 3)


def test_the_cache_outgrows_the_context_that_the_model_declares():
    assert_follows_the_method(build(max_position_embeddings=16), [prompt(60), prompt(9)], 90)


class Largest(TorchDispatchMode):
    """The most elements in any tensor that an operation makes, views aside."""

    size = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if not op.is_view:
            sizes = [x.numel() for x in tree_leaves(result) if torch.is_tensor(x)]
            self.size = max([self.size, *sizes])
        return result


@pytest.mark.parametrize("family", ["llama", "deepseek_v2"])
@pytest.mark.parametrize("options", [{}, {"prefill_chunk_size": 2000}], ids=str)
def test_prefill_memory_is_linear(family, options):
    model = build(family)
    patch(model)
    with Largest() as largest:
        generate(model, [prompt(4000), prompt(3000)], 1, **options)
    assert largest.size <= 1000 * 4000


@pytest.mark.parametrize("family", ["llama", "deepseek_v2"])
def test_no_decode_step_copies_or_expands_the_cache(family):
    model, cache = build(family), DynamicCache()
    patch(model)
    feed(model, cache, [prompt(2000)])
    with Largest() as largest:
        for token in prompt(70):
            feed(model, cache, [[token]])
    assert largest.size < 2000 * 16  # one head's keys


def test_rows_take_their_selection_along():
    model, cache, prompts = build(), DynamicCache(), [prompt(100), prompt(100)]
    oracles = [Oracle(model, SMALL, BOUNDARIES) for _ in prompts]
    expected = [(o.feed(p, True), o.feed([1]))[1] for o, p in zip(oracles, prompts, strict=True)]
    patch(model)
    feed(model, cache, prompts)
    twin = copy.deepcopy(cache)
    cache.reorder_cache(torch.tensor([1, 1, 0]))
    twin.batch_repeat_interleave(2)
    assert_logits(feed(model, cache, [[1]] * 3), torch.stack(expected)[[1, 1, 0]])
    assert_logits(feed(model, twin, [[1]] * 4), torch.stack(expected)[[0, 0, 1, 1]])
    assert sfi_cuda.stats(model).fast_steps == 4


def test_after_a_crop_the_next_step_is_slow():
    model, cache, tokens = build(), DynamicCache(), prompt(120)
    expected = feed(model, DynamicCache(), [[*tokens[:80], 1]])
    patch(model)
    feed(model, cache, [tokens])
    cache.crop(-40)
    assert_logits(feed(model, cache, [[1]]), expected)
    assert sfi_cuda.stats(model).slow_steps == 1


@pytest.mark.parametrize("family", ["llama", "deepseek_v2"])
def test_a_cache_passes_between_stock_and_patched_models(family):
    model, cache, tokens = build(family), DynamicCache(), prompt(100)
    stock = DynamicCache()
    expected = [feed(model, stock, [part]) for part in (tokens, [1], [2])]
    feed(model, cache, [tokens])
    with patch(model):
        assert_logits(feed(model, cache, [[1]]), expected[1])
        assert_logits(cache.layers[1].keys, stock.layers[1].keys[:, :, :101])
    assert_logits(feed(model, cache, [[2]]), expected[2])


def test_new_settings_apply_to_a_filled_cache():
    model, cache, tokens = build(), DynamicCache(), prompt(100)
    expected = feed(model, DynamicCache(), [[*tokens, 1]])
    patch(model)
    feed(model, cache, [tokens])
    patch(model, budget=40)
    assert_logits(feed(model, cache, [[1]]), expected)


def test_padding_anywhere_gives_the_stock_logits():
    model, ids = build(), torch.tensor([prompt(90) for _ in range(3)])
    mask = torch.ones_like(ids)
    mask[0, 60:], mask[1, 20:35], mask[2, 41] = 0, 0, 0
    with torch.no_grad():
        stock = model(ids, attention_mask=mask).logits
        patch(model, budget=100)
        cache, parts = DynamicCache(), []
        for start, end in ((0, 40), (40, 41), (41, 42), (42, 90)):
            inputs = {"attention_mask": mask[:, :end], cache_name(): cache}
            parts.append(model(ids[:, start:end], **inputs).logits)
    assert_logits(torch.cat(parts, 1), stock)


def test_a_cache_from_inference_mode_works_outside_it():
    model, cache = build(), DynamicCache()
    patch(model)
    with torch.inference_mode():
        feed(model, cache, [prompt(100)])
    feed(model, cache, [[min(BOUNDARIES)]])
    assert sfi_cuda.stats(model).slow_steps == 1


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
@pytest.mark.parametrize("token", [1, min(BOUNDARIES)])
@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
def test_a_step_that_fails_halfway_can_be_repeated(family, error, token):
    model, cache = build(family), DynamicCache()
    patch(model)
    feed(model, cache, [prompt(100)])
    expected = feed(model, copy.deepcopy(cache), [[token]])

    def fail(*_):
        raise error

    with model.model.layers[1].mlp.register_forward_pre_hook(fail), pytest.raises(error):
        feed(model, cache, [[token]])
    assert cache.get_seq_length() == 100
    assert_logits(feed(model, cache, [[token]]), expected)


def test_state_that_cannot_roll_back_is_refused_after_a_failure():
    model, cache = build("granitemoehybrid with mamba"), DynamicCache()
    patch(model)
    feed(model, cache, [prompt(60)])
    with pytest.raises(IndexError):
        feed(model, cache, [[1000]])
    feed(model, cache, [[1]])
    hook = model.model.layers[1].register_forward_pre_hook(lambda *_: 1 / 0)
    with hook, pytest.raises(ZeroDivisionError):
        feed(model, cache, [[1]])
    with pytest.raises(ValueError, match="reset the cache"):
        feed(model, cache, [[1]])
