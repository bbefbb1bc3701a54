"""A patched model with the scout on. `watching` checks the sketch at every fast step."""

import copy
import dataclasses
from pydoc_data.topics import topics

import pytest
import torch
import transformers
from tiny import (
    FAMILIES,
    SCOUTING,
    assert_follows_the_method,
    build,
    feed,
    generate,
    patch,
    prompt,
    watching,
)
from tolerances import assert_logits
from transformers import CompileConfig, DynamicCache

import sfi_cuda


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_follows_the_method(family):
    stats = assert_follows_the_method(build(family), [prompt(240)], 30, SCOUTING)
    assert stats.fast_steps > stats.slow_steps > 0


@pytest.mark.parametrize(
    "change",
    [
        {"pack": False},
        {"fine_sketch": False, "estimate_unread": False},
        {"scout": 24},
        {"scout": 24, "sink": 0},
        {"scout": 8, "block_size": 8, "pack": False},
        {"recent": 1},
        {"recent": 128},
        {"min_fast_steps": 0},
        {"min_fast_steps": 99},
    ],
    ids=str,
)
def test_settings_in_a_padded_batch(change):
    config = dataclasses.replace(SCOUTING, **change)
    assert_follows_the_method(build(), [prompt(370), prompt(120), prompt(30)], 30, config)


@pytest.mark.parametrize(
    "options", [{"prefill_chunk_size": 33}, {"cache_implementation": "static"}, {}], ids=str
)
def test_the_sketch_follows_growth(options):
    model = build(max_position_embeddings=16)  # so the cache must move
    assert_follows_the_method(model, [prompt(120), prompt(40)], 150, SCOUTING, **options)


def test_the_sketch_follows_beams():
    model, ids = build(), torch.tensor([prompt(245), prompt(245)])
    with patch(model, SCOUTING), watching(model) as picks:
        model.generate(ids, max_new_tokens=20, num_beams=3)
    assert picks


@pytest.mark.parametrize("recent", [20, 130])
@pytest.mark.parametrize("kept", [300, 256, 200, 30])
def test_the_sketch_follows_a_crop_and_a_copy(recent, kept):
    model, cache, old, new = build(), DynamicCache(), prompt(400), prompt(300)
    with patch(model, SCOUTING, recent=recent), watching(model) as picks:
        feed(model, cache, [old])
        twin, fresh = copy.deepcopy(cache), DynamicCache()
        expected = feed(model, copy.deepcopy(cache), [[1]])
        cache.crop(kept - 400)
        feed(model, cache, [new])
        feed(model, fresh, [old[:kept] + new])
        assert_logits(feed(model, cache, [[1]]), feed(model, fresh, [[1]]))
        assert torch.equal(feed(model, twin, [[1]]), expected)
    assert len(picks) == 4 * 2 * 2


def test_the_sketch_catches_up_after_other_settings():
    model, cache = build(), DynamicCache()
    others, seen = ({"scout": 0}, {"recent": 200}, {"fine_sketch": False}, {"recent": 3}), []
    for settings in ({}, *others, {"budget": None}, {}):
        with patch(model, SCOUTING, **settings), watching(model) as picks:
            feed(model, cache, [prompt(131)])
            feed(model, cache, [[1]])
        seen += picks
    assert len(seen) == 5 * 2 * 2


def test_drafts_that_are_taken_back_leave_no_trace():
    model, ids = build(), torch.tensor([prompt(40) * 6])
    with patch(model, SCOUTING), watching(model):
        plain = model.generate(ids, max_new_tokens=40)
        assert torch.equal(model.generate(ids, max_new_tokens=40, assistant_model=build()), plain)


@pytest.mark.parametrize(
    ("family", "backend"), [("llama", "inductor"), ("deepseek_v3", "aot_eager")]
)
def test_a_step_is_one_graph(family, backend):
    torch.compiler.reset()
    torch._dynamo.utils.counters.clear()
    options = CompileConfig(fullgraph=True, backend=backend, mode=None)
    options._compile_all_devices = True
    model, prompts = build(family, first_k_dense_replace=2), [prompt(120), prompt(40)]
    # The compiler rounds differently, so few tokens are left out, and no choice is close.
    patch(model, SCOUTING, budget=112, scout=96, recent=4)
    eager, stats = generate(model, prompts, 14), sfi_cuda.stats(model)
    ours = generate(model, prompts, 14, cache_implementation="static", compile_config=options)
    assert_logits(ours[1], eager[1])
    assert sfi_cuda.stats(model) == stats
    assert stats.fast_steps > 0
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == 1


def test_on_cuda(cuda):
    model = build(num_hidden_layers=5)
    stats = assert_follows_the_method(model, [prompt(250), prompt(120)], 14, SCOUTING, cuda.device)
    assert stats.fast_steps > stats.slow_steps > 0


def test_read_fraction_counts_the_sketch():
    model, cache = build(), DynamicCache()
    patch(model, SCOUTING)
    feed(model, cache, [prompt(255)])
    feed(model, cache, [[1]])
    token = 2 * 16 * 4
    scan, keys = 2 * (20 * 32 + 128) / token, (32 + 128) / 2  # anchors, and a group to sketch
    scan += (3 + 16) * 16 * 4 / token  # the fit
    assert sfi_cuda.stats(model).kv_read_fraction == pytest.approx((46 + scan + keys) / 256)


@pytest.mark.real_model
def test_a_real_model_recalls_codes_in_mid_sentence_only_with_the_scout():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    codes = {"bank vault": "48213", "garden gate": "90576", "old safe": "31894", "tower": "65027"}
    text = tokenizer.encode(topics["types"], verbose=False)
    ids = []
    for i, (place, code) in enumerate(codes.items()):
        ids += tokenizer.encode(f"\nThe code of the {place} is {code}.\n") + text[400 * i :][:400]

    def recalled(**settings):
        cache, found = DynamicCache(), 0
        with sfi_cuda.patch(model, tokenizer, **settings):
            feed(model, cache, [ids], logits_to_keep=1)
            for place, code in codes.items():
                cue, answer = map(tokenizer.encode, (f"\nThe code of the {place} is ", code))
                guesses = [int(feed(model, cache, [[token]]).argmax()) for token in cue + answer]
                found += guesses[len(cue) - 1 : -1] == answer
            assert sfi_cuda.stats(model).fast_steps > 50 or settings["budget"] is None
        return found

    assert recalled(budget=256) >= recalled(budget=None) >= 3
    assert recalled(budget=256, scout=0) <= 1
