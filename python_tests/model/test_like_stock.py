"""Unusual things that users do to a model or its cache. Each gives stock's result, or an error."""

import copy
import functools
import gc
import io
import os
import signal
import threading
from pathlib import Path

import pytest
import torch
import transformers
from oracle import cache_name
from peft import LoraConfig, inject_adapter_in_model
from tiny import MIXED, SCOUTING, build, feed, generate, interrupt_at, left_padded, patch, prompt
from tolerances import assert_logits
from torch.autograd import forward_ad
from transformers import DynamicCache, StaticCache

import sfi_cuda
from sfi_cuda._lock import LOCK
from sfi_cuda._tools.memory import start_over
from sfi_cuda.integrations.transformers import chunks


def like_stock(use, model=None, **settings):
    """`use` takes a model, and returns logits."""
    stock, results = build() if model is None else model, []
    patch(ours := copy.deepcopy(stock), sfi_cuda.Config(), **settings)
    for each in (stock, ours):
        torch.manual_seed(1)
        results.append(use(each))
    assert_logits(*results[::-1])


def filled(model, length=40, batch=1, cache=None):
    cache = DynamicCache(config=model.config) if cache is None else cache
    feed(model, cache, [prompt(length) for _ in range(batch)])
    return cache


def steps(model, cache, count=3, batch=1):
    return torch.stack([feed(model, cache, [[7 + i]] * batch) for i in range(count)])


class TestRepeatedRows:
    @pytest.mark.parametrize(
        "options", [{"num_beams": 3}, {"do_sample": True, "top_k": 1}], ids=str
    )
    def test_a_hook_that_tells_them_apart_in_one_page_of_the_last_layer(self, options):
        def use(model):
            def steer(_, __, values):
                if values.shape[1] > 200:
                    values[1, 130:250] *= -4

            model.model.layers[1].self_attn.v_proj.register_forward_hook(steer)
            return generate(model, [prompt(400)], 4, num_return_sequences=3, **options)[1]

        like_stock(use)

    def test_equal_rows_of_any_batch_share_their_pages(self):
        patch(model := build())
        feed(model, cache := DynamicCache(), [text := prompt(300), prompt(300), text])
        table = cache.layers[0].kv.layers.lease.table
        assert list(table[0, :3] == table[2, :3]) == [True, True, False]
        assert not (table[0, :3] == table[1, :3]).any()


class TestGradients:
    def test_a_trainable_cache_raises_in_the_backward_pass(self):
        patch(model := build().requires_grad_(False))
        cache, k = DynamicCache(), torch.randn(1, 2, 9, 16, requires_grad=True)
        for layer in range(2):
            cache.update(k, torch.randn(1, 2, 9, 16), layer)
        logits = model(torch.tensor([[3]]), **{cache_name(): cache}).logits
        with pytest.raises(RuntimeError, match="gradient"):
            logits.sum().backward()

    def test_so_does_a_steering_vector_of_an_earlier_pass(self):
        patch(model := build().requires_grad_(False))
        vector, cache = torch.zeros(96, requires_grad=True), DynamicCache()
        with model.model.layers[0].register_forward_hook(lambda _, __, out: out + vector):
            model(torch.tensor([prompt(20)]), **{cache_name(): cache})
        logits = model(torch.tensor([[3]]), **{cache_name(): copy.deepcopy(cache)}).logits
        with pytest.raises(RuntimeError, match="gradient"):
            logits.sum().backward()

    @pytest.mark.parametrize("family", ["gpt_oss", "deepseek_v2"])
    def test_so_do_attention_sinks_and_an_adapter_of_the_projection(self, family):
        model = build(family).requires_grad_(False)
        if family == "gpt_oss":
            model.model.layers[1].self_attn.sinks.requires_grad_()
        else:
            inject_adapter_in_model(LoraConfig(target_modules=["kv_b_proj"]), model).eval()
        patch(model)
        logits = model(torch.tensor([[3, 4]]), **{cache_name(): filled(model)}).logits
        with pytest.raises(RuntimeError, match="gradient"):
            logits.sum().backward()

    def test_forward_mode_is_refused(self):
        patch(model := build().requires_grad_(False))
        cache = filled(model)
        with forward_ad.dual_level(), pytest.raises(ValueError, match="tangents"):
            model(torch.tensor([[3]]), **{cache_name(): cache})


@pytest.mark.parametrize("kind", ["dynamic", "static"])
class TestEditsInPlace:
    def cache(self, model, kind):
        return filled(
            model, 150, cache=StaticCache(model.config, 200) if kind == "static" else None
        )

    def test_between_steps(self, kind):
        def use(model):
            cache = self.cache(model, kind)
            steps(model, cache, 9)
            cache.layers[1].keys[:, 1, 100:140].neg_()
            cache.layers[0].values[..., :3] = 2
            return steps(model, cache)

        like_stock(use)

    def test_through_layers_that_are_held_from_the_start(self, kind):
        def use(model):
            cache = (
                StaticCache(model.config, 200)
                if kind == "static"
                else DynamicCache(config=model.config)
            )
            held, results = list(cache.layers), []
            filled(model, cache=cache)
            for _ in range(3):
                held[0].values.mul_(0.5)
                results.append(steps(model, cache, 1))
            return torch.cat(results)

        like_stock(use)

    def test_an_edit_that_the_pages_miss_is_refused(self, kind):
        patch(model := build())
        values = (cache := self.cache(model, kind)).layers[1].values
        values.mul_(2)
        if kind == "static":  # A stock one would go on using that tensor.
            steps(model, cache, 1), values.mul_(2)
        else:
            model.model.layers[0].register_forward_hook(lambda *_: (values.mul_(2), None)[1])
        with pytest.raises(ValueError, match="does not have that edit"):
            steps(model, cache, 1)

    @pytest.mark.parametrize("part", ["keys", "values"])
    def test_a_hook_cannot_reach_the_cache_during_a_pass(self, kind, part):
        patch(model := build())
        cache = self.cache(model, kind)
        expected = steps(model, copy.deepcopy(cache))
        with (
            model.model.layers[0].register_forward_hook(lambda *_: getattr(cache.layers[0], part)),
            pytest.raises(ValueError, match="while a forward pass uses it"),
        ):
            steps(model, cache)
        assert_logits(steps(model, cache), expected)


class TestUpProjection:
    def model(self):
        return build("deepseek_v2", first_k_dense_replace=2)

    @pytest.mark.parametrize("change", ["weights", "module", "adapter"])
    def test_a_linear_change_between_steps_is_followed(self, change):
        def use(model):
            attention = model.model.layers[1].self_attn
            if change == "adapter":
                config = LoraConfig(target_modules=["kv_b_proj"], init_lora_weights=False)
                inject_adapter_in_model(config, model).eval()
            steps(model, cache := filled(model), 9)
            if change == "module":
                attention.kv_b_proj = torch.nn.Linear(32, 6 * 40, bias=False)
            else:
                list(attention.kv_b_proj.parameters())[-1].data.mul_(-2)
            return steps(model, cache)

        like_stock(use, self.model())

    @pytest.mark.parametrize(
        "hook", [torch.tanh, lambda out: out.roll(1, 0), lambda out: out - 0.1]
    )
    def test_any_other_is_refused(self, hook):
        patch(model := self.model())
        cache = filled(model)
        model.model.layers[0].self_attn.kv_b_proj.register_forward_hook(lambda *x: hook(x[2]))
        with pytest.raises(ValueError, match="cannot be absorbed"):
            steps(model, cache)
        assert cache.get_seq_length() == 40


def test_a_projection_that_is_no_linear_function_is_refused():
    model = build("deepseek_v2", first_k_dense_replace=2)
    attention = model.model.layers[1].self_attn
    attention.kv_b_proj = torch.nn.Sequential(attention.kv_b_proj, torch.nn.Tanh())
    with pytest.raises(ValueError, match="no linear function"):
        patch(model)


def test_drafts_on_a_static_cache_give_the_tokens_of_plain_decoding():
    patch(model := build(), SCOUTING)
    prompts = [prompt(15) * 6]
    plain = generate(model, prompts, 30)[0]
    try:
        cache = StaticCache(model.config, 140)
        assert generate(model, prompts, 30, cache, prompt_lookup_num_tokens=4)[0] == plain
    except ValueError as error:
        if transformers.__version__ >= "5.27":
            raise
        pytest.skip(f"transformers refuses it: {error}")
    assert sfi_cuda.stats(model).fast_steps


@pytest.mark.parametrize("edit", ["crop", "reorder_cache"])
def test_an_edit_that_is_interrupted_anywhere_leaves_the_next_step_right_or_refused(edit):
    layers = ["sliding_attention", "full_attention", "sliding_attention"]
    patch(model := build("gemma2", num_hidden_layers=3, layer_types=layers), budget=None)
    argument = -3 if edit == "crop" else torch.tensor([1, 1])
    (before := DynamicCache(config=model.config)).activate_past_recording()
    filled(model, 20, 2, before)
    after = copy.deepcopy(before)
    with interrupt_at(None) as lines:
        getattr(after, edit)(argument)
    rights, refusals = [steps(model, copy.deepcopy(x), 1, 2) for x in (before, after)], []
    for when in range(0, len(lines), 3):
        cache = copy.deepcopy(before)
        with pytest.raises(KeyboardInterrupt), interrupt_at(when):
            getattr(cache, edit)(argument)
        try:
            logits = steps(model, cache, 1, 2)
        except ValueError as error:
            refusals.append(str(error))
        else:
            assert any(torch.allclose(logits, right, atol=1e-4) for right in rights)
    assert 0 < len(refusals) < len(range(0, len(lines), 3))
    assert all("reset the cache" in x for x in refusals), set(refusals)


@pytest.mark.parametrize(
    ("edit", "argument"), [("reorder_cache", torch.tensor([1, 0])), ("crop", -2)]
)
def test_an_edit_that_leaves_a_window_behind_is_refused(edit, argument):
    patch(model := build("gemma3_text", layer_types=["full_attention", "sliding_attention"]))
    whole = copy.deepcopy(cache := filled(model, 20, batch=2))
    assert len(cache.layers[0].keys) == 2
    getattr(cache.layers[0], edit)(argument)
    with pytest.raises(ValueError, match="only some of them"):
        steps(model, cache, 1, 2)
    for own in (cache.layers[1], whole):
        getattr(own, edit)(argument)
    assert torch.equal(steps(model, cache, 1, 2), steps(model, whole, 1, 2))


def test_an_edit_that_a_window_refuses_leaves_the_cache_as_it_was():
    patch(model := build("gemma3_text", layer_types=["full_attention", "sliding_attention"]))
    cache = filled(model, batch=2)
    expected = steps(model, copy.deepcopy(cache), 2, 2)
    with pytest.raises((RuntimeError, ValueError), match="crop"):
        cache.crop(-3)
    with pytest.raises(IndexError):
        cache.reorder_cache(torch.tensor([0, 2]))
    assert torch.equal(steps(model, cache, 2, 2), expected)


def test_a_subclass_of_the_cache_keeps_its_own_edits():
    class Counting(DynamicCache):
        crops = 0

        def __getstate__(self):
            return vars(self) | {"lock": None}

        def crop(self, tokens):
            self.crops += 1
            super().crop(tokens)

    def use(model):
        (cache := filled(model, cache=Counting())).crop(-5)
        cache.lock = threading.Lock()
        (other := copy.deepcopy(cache)).crop(-5)
        assert (cache.crops, other.crops, isinstance(other, Counting)) == (1, 2, True)
        return steps(model, cache), steps(model, other)

    like_stock(use)


@pytest.mark.parametrize("options", [{}, {"prompt_lookup_num_tokens": 3}], ids=str)
def test_a_wrapper_that_lengthens_the_prompt_has_it_read_densely(options):
    model, system, ids = build(), torch.tensor([prompt(120)]), torch.tensor([prompt(9)])
    inner = model.generate
    model.generate = lambda x, **k: inner(torch.cat([system, x], 1), **k)
    options |= {"max_new_tokens": 2, "output_logits": True, "return_dict_in_generate": True}
    expected = model.generate(ids, **options).logits[0]
    patch(model)
    assert_logits(model.generate(ids, **options).logits[0], expected)


@pytest.mark.parametrize("name", ["generate", "forward", "model.forward"])
def test_a_later_wrapper_outlives_the_patch(name):
    model, calls, prompts = build(), [], [prompt(30)]
    expected = generate(model, prompts, 3)[1]
    patch(model)
    owner, name = (model.model, "forward") if "." in name else (model, name)
    inner = getattr(owner, name)
    wrapper = functools.wraps(inner)(lambda *a, **k: calls.append(1) or inner(*a, **k))
    setattr(owner, name, wrapper)
    for change in (functools.partial(patch, budget=None), sfi_cuda.unpatch):
        change(model), calls.clear()
        assert_logits(generate(model, prompts, 3)[1], expected)
        assert len(calls) == (1 if name == "generate" else 3)
    assert getattr(owner, name) is wrapper


def test_small_caches_take_few_memory_maps():
    patch(model := build(num_hidden_layers=8))
    maps = lambda: len(Path("/proc/self/maps").read_text().splitlines())  # noqa: E731
    before, kept = maps(), [filled(model, 5) for _ in range(100)]
    assert maps() - before < 4 * len(kept)


def test_a_short_prefix_does_not_keep_the_memory_of_its_long_copies():
    patch(model := build(head_dim=256, max_position_embeddings=8192), budget=None)
    prefix, cpu = filled(model, 200), torch.device("cpu")
    filled(model, 3000)
    before = start_over(cpu)
    long = filled(model, 4000, cache=copy.deepcopy(prefix))
    assert start_over(cpu) - before > 28 << 20
    del long
    gc.collect()
    assert start_over(cpu) - before < 12 << 20


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_child_decodes_though_another_thread_held_the_lock_at_the_fork():
    patch(model := build())
    cache, is_held = filled(model), threading.Event()

    def hold():
        with LOCK:
            is_held.set()
            threading.Event().wait(0.2)

    (thread := threading.Thread(target=hold)).start(), is_held.wait()
    if not (child := os.fork()):
        try:
            signal.alarm(60), torch.set_num_threads(1)
            steps(model, copy.deepcopy(cache))
            os._exit(0)
        finally:
            os._exit(1)
    thread.join()
    assert os.waitpid(child, 0)[1] == 0


class TestOrdinaryCalls:
    def test_cropping_a_cache_that_was_made_without_a_config(self):
        def use(model):
            (cache := filled(model, 70, cache=DynamicCache())).crop(-35)
            return steps(model, cache)

        like_stock(use, build("gemma2"))

    def test_scoring_in_train_mode(self):
        model = build("gpt2", attn_pdrop=0.5, resid_pdrop=0.0, embd_pdrop=0.0).train()
        like_stock(lambda x: x(torch.tensor([prompt(30)])).logits.detach(), model)

    def test_sparse_weights(self):
        def use(model):
            head = model.lm_head
            head.weight = torch.nn.Parameter(head.weight.detach().to_sparse_csr(), False)
            return steps(model, filled(model), 9)

        like_stock(use)

    def test_saving_the_whole_model(self):
        def use(model):
            steps(model, cache := filled(model), 9)
            torch.save(model, file := io.BytesIO())
            return steps(torch.load(io.BytesIO(file.getvalue()), weights_only=False), cache)

        like_stock(use)

    def test_a_checkpoint_that_turns_the_cache_off(self):
        model = build("qwen3", use_cache=False)
        assert model.generation_config.use_cache is False
        like_stock(lambda x: generate(x, [prompt(30)], 5)[1], model)


def test_the_tokens_of_an_image_see_each_other():
    text = build("gemma3_text").config.to_dict() | MIXED
    vision = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 2, "image_size": 12, "patch_size": 4}
    marks = {"image_token_index": 1, "boi_token_index": 2, "eoi_token_index": 3}
    config = transformers.Gemma3Config(
        text_config=text, vision_config=vision, mm_tokens_per_image=9, **marks
    )
    model = transformers.Gemma3ForConditionalGeneration(config).eval()
    torch.nn.init.normal_(model.model.multi_modal_projector.mm_input_projection_weight)
    image, words = [2, *[1] * 9, 3], [max(x, 4) for x in prompt(40)]
    prompts = [words[:5] + image + words[5:] + image, image + words[:12]]
    kinds = (left_padded(prompts)["input_ids"] == 1).long()
    inputs = {"token_type_ids": kinds, "pixel_values": torch.randn(3, 3, 12, 12)}
    like_stock(lambda x: generate(x, prompts, 10, **inputs)[1], model)
    plain = {"token_type_ids": torch.zeros(1, 40).long()}
    like_stock(lambda x: generate(x, [words], 10, **plain)[1], model)


def test_a_model_that_counts_positions_by_its_padding_reads_its_prompt_whole(monkeypatch):
    monkeypatch.setattr(chunks, "CPU_TOKENS", 96)
    model, inputs = build("roberta", is_decoder=True), left_padded([prompt(230), prompt(100)])
    like_stock(torch.no_grad()(lambda x: x(**inputs, use_cache=True).logits[:, -1]), model)


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "gpt2"])
def test_a_long_prompt_is_read_in_chunks(family, monkeypatch):
    monkeypatch.setattr(chunks, "CPU_TOKENS", 96)
    model, lengths = build(family), []
    inputs = left_padded([prompt(230), prompt(100)])
    inputs["position_ids"] = (inputs["attention_mask"].cumsum(1) - 1).clamp(min=0)

    def use(model):
        attend = transformers.AttentionInterface()["sfi"]
        monkeypatch.setitem(
            transformers.AttentionInterface._global_mapping,
            "sfi",
            lambda *x, **k: lengths.append(x[1].shape[2]) or attend(*x, **k),
        )
        lengths.clear()
        with torch.no_grad():
            output = model(**inputs)
        return output.logits[inputs["attention_mask"] > 0]

    like_stock(use, model)
    assert set(lengths) == {48, 230 - 4 * 48}
