"""What users do to a cache between steps, and what becomes of a step that is cut short."""

import contextlib
import copy
import weakref

import pytest
import torch
from oracle import cache_name
from tiny import BOUNDARIES, SCOUTING, build, feed, generate, interrupt_at, patch, prompt
from tolerances import LOGITS_16_BIT, assert_logits
from transformers import DynamicCache, StaticCache
from transformers.cache_utils import DynamicLayer

import sfi_cuda


def assert_like_stock(model, call):
    expected = call()
    with patch(model, budget=400):
        assert_logits(call(), expected)


def steps(model, cache, batch=1):
    return torch.stack([feed(model, cache, [[token]] * batch) for token in (3, 4, 6)])


@pytest.mark.parametrize("family", ["llama", "deepseek_v2"])
@pytest.mark.parametrize("number", [0, 1])
@pytest.mark.parametrize("static", [False, True])
def test_an_assignment_and_then_a_reordering(family, number, static):
    model, rows = build(family), [prompt(70), prompt(70)]

    def call():
        cache = StaticCache(model.config, max_cache_len=100) if static else DynamicCache()
        feed(model, cache, rows)
        cache.layers[number].values = cache.layers[number].values * 0.5
        cache.reorder_cache(torch.tensor([1, 0]))
        return steps(model, cache, 2)

    assert_like_stock(model, call)


def test_a_layer_that_is_replaced_and_layers_that_are_cropped_one_by_one():
    model, rows = build(num_hidden_layers=3), [prompt(70), prompt(70)]

    def call():
        feed(model, cache := DynamicCache(), rows)
        old, cache.layers[0] = cache.layers[0], DynamicLayer()
        cache.layers[0].update(old.keys, old.values)
        for layer in cache.layers:
            layer.crop(60 - layer.get_seq_length())
            layer.batch_repeat_interleave(2)
            layer.batch_select_indices(torch.tensor([3, 0, 1]))
        return steps(model, cache, 3)

    assert_like_stock(model, call)


@pytest.mark.parametrize("number", [0, 1])
def test_an_edit_of_one_layer_alone_is_refused(number):
    model = build()
    patch(model)
    feed(model, cache := DynamicCache(), [prompt(70), prompt(70)])
    cache.layers[number].reorder_cache(torch.tensor([1, 0]))
    with pytest.raises(ValueError, match="only some of them"):
        steps(model, cache, 2)
    cache.layers[1 - number].reorder_cache(torch.tensor([0, 0]))
    with pytest.raises(ValueError, match="differently"):
        steps(model, cache, 2)


def test_an_empty_crop_leaves_a_refused_cache_refused():
    model, cache = build("granitemoehybrid with mamba"), DynamicCache()
    patch(model)
    feed(model, cache, [prompt(60)])
    with model.model.norm.register_forward_hook(lambda *_: [][0]), pytest.raises(IndexError):
        feed(model, cache, [[1]])
    for use in (lambda: cache.crop(0), lambda: feed(model, cache, [[1]])):
        with pytest.raises(ValueError, match="reset the cache"):
            use()


@pytest.mark.parametrize("number", [0, 1])
def test_a_reset_of_one_static_layer_alone_is_refused(number):
    model, text = build(), [prompt(60)]
    cache = StaticCache(model.config, max_cache_len=70)
    patch(model)
    expected = feed(model, cache, text)
    cache.layers[number].reset()
    with pytest.raises(
        ValueError, match=f"layer {number} of the cache is (empty|not 1 rows of 60)"
    ):
        steps(model, cache)
    cache.reset()
    assert_logits(feed(model, cache, text), expected)


def test_a_fork_of_shallow_copies_and_a_copy_in_mid_pass():
    model, text = build(), [prompt(70)]

    def call():
        feed(model, cache := DynamicCache(), text)
        fork, copies = copy.copy(cache), []
        fork.layers = [copy.copy(layer) for layer in cache.layers]
        with model.model.layers[0].register_forward_pre_hook(
            lambda *_: copies.append(copy.deepcopy(cache))
        ):
            feed(model, cache, [[9]])
        return [steps(model, x) for x in (fork, cache, *copies)]

    assert_like_stock(model, call)


def test_logits_with_a_gradient_do_not_keep_the_cache():
    model, cache = build(), DynamicCache()
    patch(model)
    logits = model(torch.tensor([prompt(70)]), **{cache_name(): cache}).logits
    owner = weakref.ref(cache.layers[0].kv)
    del cache
    assert logits.requires_grad
    assert owner() is None


def test_a_static_cache_takes_another_dtype_after_a_reset():
    model, text = build(), [prompt(60)]
    cache = StaticCache(model.config, max_cache_len=70)
    patch(model)
    with torch.autocast("cpu", torch.bfloat16):
        feed(model, cache, text)
    cache.reset()
    results = [(feed(model, x, text), steps(model, x)) for x in (cache, DynamicCache())]
    assert_logits(*results)


def test_an_assignment_in_mid_pass_is_refused():
    model, cache = build(), DynamicCache()
    patch(model)
    feed(model, cache, [prompt(70)])
    expected = steps(model, copy.deepcopy(cache))

    def prune(*_):
        cache.layers[0].keys = cache.layers[0].keys[:, :, 1:]

    with (
        model.model.layers[0].register_forward_hook(prune),
        pytest.raises(ValueError, match="while a forward pass"),
    ):
        feed(model, cache, [[1]])
    assert_logits(steps(model, cache), expected)


def test_a_row_that_sits_out_a_step_between_two_chunks_of_its_prompt():
    model, chunks = build(), [prompt(200), prompt(1), prompt(6), [1]]
    patch(model)
    solo = DynamicCache()
    expected = [feed(model, solo, [chunk]) for chunk in (chunks[0], *chunks[2:])][-1]
    cache, mask = DynamicCache(), torch.ones(2, 0, dtype=torch.long)
    for chunk in chunks:
        new = torch.tensor([[int(chunk is not chunks[1])], [1]]).expand(-1, len(chunk))
        mask = torch.cat([mask, new], 1)
        positions = (mask.cumsum(1) - 1)[:, -len(chunk) :]
        logits = feed(model, cache, [chunk] * 2, attention_mask=mask, position_ids=positions)
    assert_logits(logits[:1], expected)


@pytest.mark.parametrize(
    ("family", "static", "length"),
    [
        pytest.param("gemma3_text", False, 128, marks=pytest.mark.slow),
        ("gemma3_text", True, 60),
        ("granitemoehybrid with mamba", False, 0),
    ],
)
def test_an_interrupt_at_any_line_of_a_step(family, static, length):
    """The step is slow and takes a new page, or is static, or is the cache's first."""
    model, text = build(family), prompt(length)
    first = [min(BOUNDARIES)] if length else prompt(50)
    patch(model, SCOUTING, min_fast_steps=0)

    def started():
        cache = (
            StaticCache(model.config, max_cache_len=70)
            if static
            else DynamicCache(config=model.config)
        )
        feed(model, cache, [text]) if text else None
        return cache

    cache = started()
    with interrupt_at(None) as lines:
        feed(model, cache, [first])
    expected, outcomes = feed(model, cache, [[1]]), []
    # Loops repeat their lines, so each is interrupted at its first and at its last turn.
    turns = {line: i for i, line in enumerate(lines)}.values()
    for when in sorted({*turns, *map(lines.index, set(lines))})[:: 1 if length == 128 else 4]:
        cache = started()
        with contextlib.suppress(KeyboardInterrupt), interrupt_at(when):
            feed(model, cache, [first])
        try:
            if repeats := int(cache.get_seq_length()) == length:
                feed(model, cache, [first])
            assert_logits(feed(model, cache, [[1]]), expected)
            outcomes.append(repeats)
        except ValueError as error:
            outcomes.append(str(error))
    assert all("reset the cache" in x for x in outcomes if isinstance(x, str))
    assert True in outcomes
    if length == 128:  # Only the commit itself cannot be taken back.
        assert outcomes.count(True) > 0.85 * len(outcomes)


@pytest.mark.parametrize(
    "change",
    [lambda cache: cache.crop(-9), lambda cache: cache.reorder_cache(torch.tensor([1, 0]))],
    ids=["crop", "reorder"],
)
def test_an_interrupt_at_any_line_of_an_edit(change):
    model, start = build(), DynamicCache()
    patch(model, SCOUTING)
    feed(model, start, [prompt(70), prompt(70)])
    changed = copy.deepcopy(start)
    with interrupt_at(None) as lines:
        change(changed)
    allowed = [feed(model, cache, [[1]] * 2) for cache in (copy.deepcopy(start), changed)]
    outcomes = set()
    for when in map(lines.index, set(lines)):
        cache = copy.deepcopy(start)
        with pytest.raises(KeyboardInterrupt), interrupt_at(when):
            change(cache)
        try:
            logits = feed(model, cache, [[1]] * 2)
        except ValueError as error:
            outcomes.add("refused" if "reset the cache" in str(error) else error)
        else:
            outcomes.add("right" if any(torch.equal(logits, x) for x in allowed) else "wrong")
    assert outcomes == {"right", "refused"}


def test_a_refused_cache_is_refused_by_the_stock_model_too():
    model, cache = build("granitemoehybrid with mamba"), DynamicCache()
    with patch(model):
        feed(model, cache, [prompt(60)])
        hook = model.model.layers[1].register_forward_pre_hook(lambda *_: [][0])
        with hook, pytest.raises(IndexError):
            feed(model, cache, [[1]])
    for use in (
        lambda: feed(model, cache, [[1]]),
        lambda: copy.deepcopy(cache),
        lambda: cache.layers[1].keys,
    ):
        with pytest.raises(ValueError, match="reset the cache"):
            use()


@pytest.mark.parametrize("family", ["llama", "deepseek_v2"])
@pytest.mark.parametrize("autocast", ["prefill", "decode"])
def test_autocast_around_a_part_of_the_generation(family, autocast):
    model, text = build(family, first_k_dense_replace=2), prompt(80)

    def call():
        cache = DynamicCache()
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast == "prefill"):
            feed(model, cache, [text])
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast == "decode"):
            return steps(model, cache).float(), cache.layers[0].values.dtype

    expected, dtype = call()
    with patch(model, budget=400):
        logits, ours = call()
    assert (logits - expected).norm() < LOGITS_16_BIT * expected.norm()
    assert ours == dtype == torch.float32
    with patch(model, SCOUTING):
        assert call()[0].isfinite().all()
        assert sfi_cuda.stats(model).fast_steps == 3


def test_drafts_past_a_sliding_window():
    model, text = build("gemma3_text"), prompt(90)
    tokens, logits = generate(model, [text], 24)
    draft = copy.deepcopy(model)
    for weight in draft.parameters():
        weight.data += 0.01 * torch.randn_like(weight)
    draft.generation_config.update(num_assistant_tokens=4, assistant_confidence_threshold=0)
    with patch(model, budget=400), patch(draft, budget=400):
        ours = generate(model, [text], 24, assistant_model=draft)
    assert ours[0] == tokens
    assert_logits(ours[1], logits)


@pytest.mark.parametrize("compiled", [False, True])
def test_a_static_step_names_what_is_wrong(compiled):
    model, cache = build(), StaticCache(build().config, max_cache_len=61)
    patch(model)
    torch.compiler.reset()
    step = torch.compile(model, fullgraph=True, backend="aot_eager") if compiled else model
    mask = (torch.arange(61) > 4).long()[None]
    feed(model, cache, [prompt(60)], attention_mask=mask[:, :60])
    expected = feed(model, copy.deepcopy(cache), [[1]], attention_mask=mask)
    with pytest.raises(ValueError, match=r"attention_mask is missing .*: pass the mask"):
        feed(step, cache, [[1]])
    assert_logits(feed(step, cache, [[1]], attention_mask=mask), expected)
    with pytest.raises(ValueError, match="StaticCache is full: give it a larger max_cache_len"):
        feed(step, cache, [[1]], attention_mask=mask)
    assert cache.get_seq_length() == 61


def test_a_full_static_cache_on_cuda(cuda):
    model = build().to(cuda.device)
    cache, ids = (
        StaticCache(model.config, max_cache_len=60),
        torch.tensor([prompt(60)], device=cuda.device),
    )
    patch(model)
    with torch.no_grad():
        model(ids, **{cache_name(): cache})
        assert model(ids[:, :1], **{cache_name(): cache}).logits.isnan().all()
    with pytest.raises(ValueError, match=r"^the StaticCache is full"):
        sfi_cuda.stats(model)


def test_a_4d_mask_is_refused_with_its_remedy():
    model = build()
    patch(model)
    with pytest.raises(ValueError, match=r"must be a 2D padding mask.*unpatch the model"):
        feed(
            model, DynamicCache(), [prompt(9)], attention_mask=torch.ones(1, 1, 9, 9).tril().bool()
        )


@pytest.mark.parametrize("draft", ["lookup", "assistant"])
def test_drafts_on_a_filled_cache_are_refused(draft):
    model, cache, text = build(), DynamicCache(), prompt(60)
    options = {"prompt_lookup_num_tokens": 3} if draft == "lookup" else {"assistant_model": build()}
    patch(model)
    feed(model, cache, [text[:50]])
    expected = generate(model, [text], 5, copy.deepcopy(cache))[1]
    with pytest.raises(
        ValueError, match=r"reads the whole prompt again.*start from an empty cache"
    ):
        generate(model, [text], 5, cache, **options)
    assert_logits(generate(model, [text], 5, cache)[1], expected)
