"""A cache that meets another prompt, and the prefix cache. The judge is a fresh stock read."""

import copy
import gc
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import cache_name
from peft import LoraConfig, get_peft_model
from tiny import HYBRIDS, SCOUTING, VOCABULARY, build, feed, generate, patch, prompt
from tolerances import assert_logits
from transformers import DynamicCache, StaticCache

import sfi_cuda
from sfi_cuda._local import transcript
from sfi_cuda._local.pool import Lease, _Pool
from sfi_cuda.integrations.transformers.reuse import prefix_cache

PLAIN = {"llama": {}, "deepseek_v2": {}}
MODELS = PLAIN | HYBRIDS
# A token's column changes its result in these, whatever its position_ids say.
COUNTING_COLUMNS = {
    "llama4_text": {"head_dim": 16, "intermediate_size_mlp": 64, "num_local_experts": 2}
    | {"floor_scale": 8, "attn_scale": 0.5, "no_rope_layers": [0, 0]},
    "blenderbot": {"decoder_layers": 2, "decoder_attention_heads": 6, "decoder_ffn_dim": 64},
    "whisper": {"decoder_layers": 2, "decoder_attention_heads": 6, "decoder_ffn_dim": 64}
    | {"decoder_start_token_id": 1, "suppress_tokens": None, "begin_suppress_tokens": None},
}


def pair(family="llama", changes=None, **options):
    """A stock model, and the same in dense mode."""
    stock = build(family, **MODELS.get(family, {}) | (changes or {}))
    patch(ours := copy.deepcopy(stock), budget=None, **options)
    return stock, ours


def check(stock, ours, prompts, cache=None, count=3, **options):
    """Returns the new tokens, and how many of the prompts' were reused."""
    expected = generate(stock, prompts, count, **options)
    tokens, logits = generate(ours, prompts, count, cache, **options)
    assert_logits(logits, expected[1])
    return tokens, sfi_cuda.stats(ours).reused_tokens


def other(token):
    return token % (VOCABULARY - 1) + 1


def edited(text, at):
    return [*text[:at], other(text[at]), *text[at + 1 :]]


MOVES = st.tuples(
    st.sampled_from(["grow", "answer", "edit", "cut", "repeat", "branch"]), st.floats(0, 0.99)
)


@pytest.mark.parametrize("family", MODELS)
@pytest.mark.parametrize("holder", ["cache", "static cache", "prefix cache"])
def test_any_series_of_prompts_gives_the_logits_of_a_fresh_read(family, holder):
    stock, ours = pair(family)
    reused = []

    @settings(max_examples=3)
    @given(st.lists(MOVES, min_size=5, max_size=5))
    def run(moves):
        patch(ours, budget=None, prefix_cache=2000 * (holder == "prefix cache"))
        cache = None if holder == "prefix cache" else DynamicCache(config=ours.config)
        if holder == "static cache":
            cache = StaticCache(config=ours.config, max_cache_len=400)
        texts = [prompt(140)]
        (answer,), _ = check(stock, ours, texts, cache)
        for move, share in moves:
            text = texts[-1]
            at = int(share * len(text))
            text = {
                "grow": text + prompt(int(40 * share) + 1),
                "answer": text + answer + prompt(9),
                "edit": edited(text, at),
                "cut": text[: at + 1],
                "repeat": text,
                "branch": texts[int(share * len(texts))][:-5] + prompt(7),
            }[move]
            (answer,), count = check(stock, ours, [text], cache)
            texts.append(text)
            reused.append(count / len(text))

    run()
    assert sum(reused) > len(reused) / 3


@pytest.mark.parametrize("prefix_cache", [0, 1000])
class TestHowMuchIsReused:
    def start(self, family, prefix_cache):
        stock, ours = pair(family, prefix_cache=prefix_cache)
        cache = None if prefix_cache else DynamicCache(config=ours.config)
        return lambda text: check(stock, ours, [text], cache)

    def test_a_plain_model_reads_from_the_first_difference(self, prefix_cache):
        ask, text = self.start("llama", prefix_cache), prompt(300)
        (answer,), first = ask(text)
        assert (first, ask(text + answer + [9])[1]) == (0, 302)
        assert [ask(x)[1] for x in (text, edited(text, 200), text[:50])] == [299, 200, 49]

    @pytest.mark.parametrize("family", HYBRIDS)
    def test_a_hybrid_restarts_from_a_checkpoint(self, family, prefix_cache):
        ask, text, more = self.start(family, prefix_cache), prompt(100), prompt(60)
        (answer,), _ = ask(text)
        assert ask(text + answer + more)[1] == 102
        assert ask(text + edited(answer, 0))[1] == 100  # the end of an earlier prompt
        assert ask(text)[1] == 84  # shortly before it
        branches = ([*text[:60], (text[60] + n) % 127 + 1, *more] for n in (1, 2))
        assert [ask(x)[1] for x in branches] == [0, 60]  # where two prompts have parted


class TestTheCallersCache:
    def test_rows_go_back_together(self):
        stock, ours = pair()
        prompts, cache = [prompt(90), prompt(70)], DynamicCache()
        check(stock, ours, prompts, cache)
        assert check(stock, ours, [prompts[0], edited(prompts[1], 30)], cache)[1] == 50 + 30
        assert check(stock, ours, [prompts[0], prompts[1][:60]], cache)[1] == 20

    def test_the_ids_follow_the_rows_and_a_crop(self):
        stock, ours = pair("gemma3_text")
        a, b = prompt(60), prompt(60)
        feed(ours, cache := DynamicCache(config=ours.config), [a, b])
        feed(ours, cache, [[7], [8]])
        cache.reorder_cache(torch.tensor([1, 1, 0]))
        assert check(stock, ours, [[*b, 9, 9]] * 2 + [[*a, 9, 9]], cache)[1] == 3 * 60

    def test_they_follow_edits_of_each_layer_too(self):
        stock, ours = pair()
        a, b = prompt(60), prompt(60)
        feed(ours, cache := DynamicCache(), [a, b])
        for layer in cache.layers:
            layer.crop(-5)
            layer.batch_select_indices(torch.tensor([1]))
        assert check(stock, ours, [edited(b, 20)], cache)[1] == 20

    def test_prefill_sees_the_smallest_edit_of_the_weights(self, tmp_path):
        _, ours = pair()
        ours.model.layers[0].mlp.up_proj.weight.data[5, 3] += 1
        cache = sfi_cuda.prefill(ours, torch.tensor([prompt(30)]))
        sfi_cuda.save_cache(ours, cache, tmp_path / "cache")
        assert sfi_cuda.load_cache(ours, tmp_path / "cache").get_seq_length() == 30

    def test_placeholders_stand_for_the_cache_in_later_turns_too(self):
        stock, ours = pair()
        text, question, cache = prompt(50), prompt(6), DynamicCache()
        feed(ours, cache, [text])
        (answer,), _ = generate(ours, [[3] * 50 + question], 2, cache)
        expected = generate(stock, [text + question + answer + [9]], 2)[1]
        assert_logits(generate(ours, [[3] * 50 + question + answer + [9]], 2, cache)[1], expected)

    @pytest.mark.parametrize("how", ["embeddings", "stock", "edit"])
    def test_tokens_without_known_ids_are_taken_on_trust(self, how):
        stock, ours = pair()
        text, results = prompt(50), []
        for model in (stock, ours):
            cache = DynamicCache()
            if how == "embeddings":
                embeds = model.get_input_embeddings()(torch.tensor([text])).detach()
                with torch.no_grad():
                    model(inputs_embeds=embeds, **{cache_name(): cache})
            else:
                feed(stock if how == "stock" else model, cache, [text])
            if how == "edit":
                cache.layers[0].values[:, :, 7] *= 2
            results.append(generate(model, [[*edited(text, 20), 8, 9]], 3, cache)[1])
        assert_logits(*results)

    def test_an_edit_before_unknown_tokens_is_refused(self):
        _, ours = pair()
        feed(ours, cache := DynamicCache(), [text := prompt(20)])
        with torch.no_grad():
            ours(inputs_embeds=torch.randn(1, 5, 96), **{cache_name(): cache})
        with pytest.raises(ValueError, match="differs from the cache at token 9"):
            generate(ours, [edited(text, 9) + prompt(9)], 2, cache)
        assert cache.get_seq_length() == 25

    @pytest.mark.parametrize("bad", [{"temperature": -1.0, "do_sample": True}, {"nonsense": 1}])
    def test_a_bad_call_leaves_it_as_it_was(self, bad):
        _, ours = pair()
        feed(ours, cache := DynamicCache(), [prompt(20)])
        with pytest.raises(ValueError, match=r"temperature|nonsense"):
            generate(ours, [prompt(30)], 2, cache, **bad)
        with pytest.raises(ValueError, match="outside the vocabulary"):
            generate(ours, [[*prompt(30), VOCABULARY]], 2, cache)
        assert cache.get_seq_length() == 20

    def test_placeholders_in_a_padded_batch(self):
        stock, ours = pair()
        texts, cache = [prompt(30), prompt(20)], DynamicCache()
        generate(ours, texts, 1, cache)
        logits = generate(ours, [[3] * len(x) + [8, 9] for x in texts], 2, cache)[1]
        assert_logits(logits, generate(stock, [[*x, 8, 9] for x in texts], 2)[1])

    @pytest.mark.parametrize("how", ["counted", "through data"])
    def test_after_the_weights_change_it_is_read_again(self, how, tmp_path):
        stock, ours = pair()
        feed(ours, cache := DynamicCache(), [text := prompt(50)])
        mixed = copy.deepcopy(cache)

        def negate(model):
            weight = model.model.layers[0].self_attn.v_proj.weight
            weight.detach()[5].neg_() if how == "counted" else weight.data.neg_()

        negate(stock), negate(ours)
        assert check(stock, ours, [[*text, 9]], cache)[1] == 0
        feed(ours, mixed, [[8, 9]])
        negate(ours)
        with pytest.raises(ValueError, match="filled with other weights"):
            sfi_cuda.save_cache(ours, mixed, tmp_path / "cache")

    @pytest.mark.parametrize("prefix_cache", [0, 1000])
    def test_linear_layers_that_a_prompt_cannot_continue(self, prefix_cache):
        changes = {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 1}
        stock, ours = pair("jamba", changes | {"num_experts_per_tok": 1}, prefix_cache=prefix_cache)
        text, cache = prompt(60), None if prefix_cache else DynamicCache(config=ours.config)
        (answer,), _ = check(stock, ours, [text], cache)
        check(stock, ours, [text + answer + prompt(5)], cache)

    def test_a_prompt_that_cannot_be_meant_for_it(self):
        _, ours = pair()
        feed(ours, static := StaticCache(config=ours.config, max_cache_len=40), [[1, *prompt(30)]])
        with pytest.raises(ValueError, match="larger max_cache_len"):
            generate(ours, [[2, *prompt(50)]], 1, static)
        assert static.get_seq_length() == 31
        with pytest.warns(UserWarning, match="pass the whole prompt"):
            generate(ours, [[2, 3]], 1, static)

    def test_prefill_reads_only_what_is_new(self):
        stock, ours = pair()
        text, read, cache = prompt(80), [], None
        for ids in (text[:60], text, text, text[:70], edited(text, 40)):
            cache = sfi_cuda.prefill(ours, torch.tensor([ids]), cache)
            assert cache.get_seq_length() == len(ids)
            read.append(len(ids) - sfi_cuda.stats(ours).reused_tokens)
        assert read == [60, 20, 0, 0, 40]
        assert check(stock, ours, [[*edited(text, 40), 9]], cache)[1] == 80

    def test_the_padding_token_may_be_part_of_a_prompt(self):
        _, ours = pair()
        cache = sfi_cuda.prefill(ours, torch.tensor([text := [*prompt(9), 0, *prompt(40)]]))
        sfi_cuda.prefill(ours, torch.tensor([edited(text, 30)]), cache)
        assert sfi_cuda.stats(ours).reused_tokens == 30

    def test_checkpoints_are_thinned_out(self, monkeypatch):
        monkeypatch.setattr(transcript, "_MOST_CHECKPOINTS", 3)
        _, ours = pair("gemma3_text")
        cache = DynamicCache(config=ours.config)
        for length in (40, 5, 50, 3, 30):
            feed(ours, cache, [prompt(length)])
        assert sorted(cache.layers[1].kv.transcript.checkpoints) == [40, 95, 128]


class TestPrefixCache:
    def test_it_is_off_by_default(self):
        stock, ours = pair()
        text = prompt(50)
        assert [check(stock, ours, [text])[1] for _ in "ab"] == [0, 0]

    @pytest.mark.parametrize("tokens", [True, 1.5, "9", -1])
    def test_a_bad_size(self, tokens):
        with pytest.raises((TypeError, ValueError), match="prefix_cache is"):
            patch(build(), prefix_cache=tokens)

    def test_padded_rows_and_beams_start_from_it_and_add_to_it(self):
        stock, ours = pair(prefix_cache=5000)
        start = prompt(200)
        check(stock, ours, [[*start, 1]])
        long, short = [*start, 2, *prompt(30)], [*start, 3]
        assert check(stock, ours, [long, short])[1] == 200 + 170
        assert check(stock, ours, [short + long])[1] >= 201
        assert check(stock, ours, [long], num_beams=2)[1] == 2 * 230

    @pytest.mark.parametrize("padding", [slice(0, 30), slice(50, 60), slice(70, 90)], ids=str)
    @pytest.mark.parametrize("family", ["llama", "llama4_text", "blenderbot", "whisper"])
    def test_padding_that_changes_a_rows_keys_keeps_it_out(self, family, padding):
        stock, ours = pair(family, COUNTING_COLUMNS.get(family), prefix_cache=5000)
        ids = torch.tensor([prompt(90), prompt(90)])
        (mask := torch.ones_like(ids))[0, padding] = 0
        options = {"attention_mask": mask, "max_new_tokens": 4, "output_logits": True}
        options |= {"return_dict_in_generate": True, "do_sample": False}
        expected = stock.generate(ids, **options)
        assert_logits(ours.generate(ids, **options).logits, expected.logits)
        alone = ids[0, mask[0] > 0].tolist() + expected.sequences[0, 90:].tolist()
        is_harmless = family == "llama" and not padding.start
        assert (check(stock, ours, [alone])[1] > 0) == is_harmless
        twice = [x[:1].repeat(2, 1) for x in (ids, mask)]
        options["attention_mask"] = twice[1]
        assert_logits(*(x.generate(twice[0], **options).logits for x in (ours, stock)))
        assert (sfi_cuda.stats(ours).reused_tokens > 0) == is_harmless

    def test_a_short_row_that_was_rotated_as_a_long_one(self):
        rope = {"rope_type": "longrope", "rope_theta": 1e4, "factor": 4.0}
        rope |= {"short_factor": [1.0] * 8, "long_factor": [4.0] * 8}
        rope["original_max_position_embeddings"] = 64
        stock, ours = pair(changes={"rope_parameters": rope}, prefix_cache=1000)
        check(stock, ours, [short := prompt(30), prompt(100)])
        assert check(stock, ours, [short])[1] == 0

    def test_a_call_compares_its_prompt_with_few_of_many_entries(self):
        stock, ours = pair(prefix_cache=32768)
        start = prompt(130)
        texts = [[*start, n, *prompt(9)] for n in range(1, 41)]
        for text in texts:
            generate(ours, [text], 1)
        with (
            mock.patch.object(prefix_cache, "_shared", wraps=prefix_cache._shared) as compared,
            mock.patch.object(Lease, "_others", autospec=True, side_effect=Lease._others) as walks,
        ):
            assert check(stock, ours, [edited(texts[17], 135)], count=1)[1] == 135
        assert compared.call_count < 8
        assert walks.call_count < 20

    def test_the_least_recently_used_goes_first(self):
        stock, ours = pair(prefix_cache=512)
        a, b, c = ([n, *prompt(199)] for n in (1, 2, 3))
        reused = [check(stock, ours, [x])[1] for x in (a, b, a, c, a, b)]
        assert reused == [0, 0, 199, 0, 199, 0]
        assert sfi_cuda.stats(ours, total=True).reused_tokens == 398

    def test_a_shared_start_counts_once_and_a_long_row_keeps_its_start(self):
        stock, ours = pair(prefix_cache=640)
        start = prompt(256)
        texts = [[*start, n, *prompt(20)] for n in (1, 2, 3)]
        assert [check(stock, ours, [x])[1] for x in texts * 2] == [0, 256, 256, 276, 276, 276]
        patch(ours, budget=None, prefix_cache=128)
        assert [check(stock, ours, [start])[1] for _ in "ab"] == [0, 128]

    @pytest.mark.parametrize(
        "change",
        [
            lambda m: m.model.layers[0].self_attn.k_proj.weight.data[3].neg_(),
            lambda m: m.load_state_dict(build().state_dict()),
            lambda m: setattr(m.model.layers[0].mlp, "act_fn", torch.nn.Tanh()),
            lambda m: setattr(m.model.layers[0].self_attn, "scaling", 1.0),
            lambda m: m.model.rotary_emb.inv_freq.mul_(2),
        ],
    )
    def test_it_forgets_when_the_model_changes(self, change):
        stock, ours = pair(prefix_cache=1000)
        text = prompt(50)
        check(stock, ours, [text])
        for model in (stock, ours):
            torch.manual_seed(1)
            change(model)
        assert [check(stock, ours, [text])[1] for _ in "ab"] == [0, 49]

    def test_it_keeps_nothing_of_a_call_in_which_a_hook_appears(self):
        stock, ours = pair(prefix_cache=1000)
        mlp, hooks = ours.model.layers[0].mlp, []

        def add_hook(ids, scores):
            hooks.append(mlp.register_forward_hook(lambda *x: 2 * x[2]))
            return scores

        (answer,), _ = generate(ours, [text := prompt(50)], 4, logits_processor=[add_hook])
        for hook in hooks:
            hook.remove()
        assert check(stock, ours, [text + answer])[1] == 0

    def test_it_forgets_when_the_adapters_change(self):
        config = LoraConfig(target_modules=["k_proj"], init_lora_weights=False)
        stock = get_peft_model(build(), config).eval()
        patch(ours := copy.deepcopy(stock), budget=None, prefix_cache=1000)
        text = prompt(50)
        assert [check(stock, ours, [text])[1] for _ in "ab"] == [0, 49]
        with stock.disable_adapter(), ours.disable_adapter():
            assert check(stock, ours, [text])[1] == 0

    @pytest.mark.parametrize(
        "options",
        [
            {"output_hidden_states": True},
            {"position_ids": 2 * torch.arange(50)[None]},
            {"prompt_lookup_num_tokens": 2},
            {"cache_implementation": "static"},
        ],
        ids=lambda x: next(iter(x)),
    )
    def test_calls_that_need_every_token_pass_it_by(self, options):
        stock, ours = pair(prefix_cache=1000)
        text = prompt(50)
        assert [check(stock, ours, [text], **x)[1] for x in (options, {}, options)] == [0, 0, 0]

    @pytest.mark.parametrize("kind", ["dynamic", "longrope"])
    def test_a_rotary_embedding_that_follows_the_length(self, kind):
        rope = {"rope_type": kind, "rope_theta": 1e4, "factor": 4.0}
        if kind == "longrope":
            rope |= {"short_factor": [1.0] * 8, "long_factor": [4.0] * 8}
            rope["original_max_position_embeddings"] = 64
        changes = {"rope_parameters": rope, "max_position_embeddings": 256 if len(rope) > 3 else 64}
        stock, ours = pair(changes=changes, prefix_cache=1000)
        text = prompt(100)
        reused = [check(stock, ours, [text[:n]])[1] for n in (30, 40, 100, 50)]
        assert reused[:3] == [0, 30, 0]

    def test_a_cancelled_call_is_kept_and_a_returned_cache_is_the_callers(self):
        stock, ours = pair(prefix_cache=1000)
        text = prompt(50)

        def cancel(*_, **__):
            raise KeyboardInterrupt

        with pytest.raises(KeyboardInterrupt):
            generate(ours, [text], 3, stopping_criteria=[cancel])
        cache = sfi_cuda.prefill(ours, torch.tensor([text]))
        assert sfi_cuda.stats(ours).reused_tokens == 50
        generate(ours, [edited(text, 10)], 3, cache)
        assert check(stock, ours, [text])[1] == 49

    @pytest.mark.parametrize("options", [{}, {"cache_dtype": "fp8"}], ids=str)
    def test_sparse_steps_follow(self, options):
        model, text = build(), prompt(300)
        patch(model, SCOUTING, prefix_cache=1000, prefill_queries=0, **options)
        first, second = (generate(model, [text], 9)[1] for _ in "ab")
        assert (sfi_cuda.stats(model).reused_tokens, sfi_cuda.stats(model).fast_steps > 4) == (
            299,
            True,
        )
        if options:  # The last token now reads rounded keys.
            assert (first - second)[:, 0].norm() < first[:, 0].norm() / 5
        else:
            assert_logits(second, first)

    def test_on_cuda(self, cuda, monkeypatch):
        monkeypatch.setattr(
            "sfi_cuda.integrations.transformers.support.check_once", lambda *_: None
        )
        stock, text = build(), prompt(40)
        patch(ours := copy.deepcopy(stock).to(cuda.device), budget=None, prefix_cache=1000)
        assert [check(stock, ours, [x], count=2)[1] for x in (text, edited(text, 30))] == [0, 30]

    @pytest.mark.parametrize("family", ["llama", "gemma3_text"])
    def test_threads(self, family):
        stock, ours = pair(family, prefix_cache=1000)
        start = prompt(140)
        texts = [start + prompt(5 + 9 * n) for n in range(16)]
        expected = [generate(stock, [x], 8)[1] for x in texts]
        with ThreadPoolExecutor(4) as pool:
            results = list(pool.map(lambda x: generate(ours, [x], 8)[1], texts))
        assert_logits(torch.stack(results), torch.stack(expected))
        assert sfi_cuda.stats(ours, total=True).reused_tokens > 8 * 140

    def test_memory_stays_within_the_limit(self):
        gc.collect()
        known = {id(x) for x in gc.get_objects() if type(x) is _Pool}
        _, ours = pair(prefix_cache=1024)
        starts = [prompt(n) for n in (10, 130, 260, 300)]
        for n in range(120):
            generate(ours, [starts[n * n % 7 % 4] + prompt(1 + n * 37 % 150)], 2)
        pools = [x for x in gc.get_objects() if type(x) is _Pool and id(x) not in known]
        pages = [{page for lease in x.users for page in lease.table.flat} for x in pools]
        assert 4 <= sum(map(len, pages)) <= 8


def qwen():
    text = build("llama").config.to_diff_dict() | {"head_dim": 16, "model_type": "qwen3_vl_text"}
    text["rope_parameters"] = {
        "rope_type": "default",
        "rope_theta": 1e4,
        "mrope_section": [2, 3, 3],
    }
    vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2}
    vision |= {"out_hidden_size": 96, "patch_size": 2, "num_position_embeddings": 16}
    marks = {"image_token_id": 1, "video_token_id": 2, "vision_start_token_id": 3}
    config = transformers.Qwen3VLConfig(
        text_config=text, vision_config=vision | {"deepstack_visual_indexes": [0]}, **marks
    )
    return transformers.Qwen3VLForConditionalGeneration(config).eval()


def words(count):
    return [max(x, 4) for x in prompt(count)]


def picture(seed, text, side=6):
    pixels = torch.randn(side * side, 24, generator=torch.Generator().manual_seed(seed))
    kinds = (torch.tensor([text]) == 1).int()
    return {
        "pixel_values": pixels,
        "image_grid_thw": torch.tensor([[1, side, side]]),
        "mm_token_type_ids": kinds,
    }


class TestImages:
    @pytest.mark.parametrize("prefix_cache", [0, 1000])
    def test_equal_ids_with_another_image_are_read_again(self, prefix_cache):
        patch(ours := copy.deepcopy(stock := qwen()), budget=None, prefix_cache=prefix_cache)
        cache = None if prefix_cache else DynamicCache()
        text = [*words(20), 3, *[1] * 9, *words(20)]
        longer, plain = text + words(5), text[:15] + words(9)
        calls = [(text, picture(0, text)), (text, picture(1, text)), (longer, picture(1, longer))]
        reused = [check(stock, ours, [x], cache, **media)[1] for x, media in [*calls, (plain, {})]]
        assert reused == [0, 0, 50, 15]

    def test_a_second_image_with_the_first_passed_again(self):
        patch(ours := copy.deepcopy(stock := qwen()), budget=None)
        text, cache = [*words(5), 3, *[1] * 9, *words(5)], DynamicCache()
        (answer,), _ = check(stock, ours, [text], cache, 1, **picture(0, text))
        longer = [*text, max(answer[0], 4), 3, *[1] * 9, 9]
        one, two = picture(0, longer), picture(1, longer)
        both = {x: torch.cat([one[x], two[x]]) for x in ("pixel_values", "image_grid_thw")}
        check(stock, ours, [longer], cache, **one | both)

    def test_rows_with_the_same_text_keep_their_own_images(self):
        patch(ours := copy.deepcopy(stock := qwen()), budget=None, prefix_cache=1000)
        text = [*words(5), 3, *[1] * 9, *words(5)]
        both = {x: torch.cat([picture(n, text)[x] for n in (0, 1)]) for x in picture(0, text)}
        for _ in "ab":
            check(stock, ours, [text, text], **both)

    def test_a_saved_cache_brings_the_shift_of_its_positions(self, tmp_path):
        patch(ours := copy.deepcopy(stock := qwen()), budget=None)
        text, larger = [*words(5), 3, *[1] * 9, *words(20)], [3, *[1] * 16, 9]
        asked = text + words(4)
        expected = generate(stock, [asked], 3, **picture(0, asked))[1]
        feed(ours, cache := DynamicCache(), [text], **picture(0, text))
        sfi_cuda.save_cache(ours, cache, tmp_path / "cache")
        for use in (
            lambda x: generate(ours, [asked], 3, x)[1][:, 0],
            lambda x: feed(ours, x, [asked[-4:]]),
        ):
            generate(ours, [larger], 1, **picture(1, larger, 8))
            assert_logits(use(sfi_cuda.load_cache(ours, tmp_path / "cache")), expected[:, 0])
        with pytest.raises(ValueError, match="pass all the prompt's media again"):
            generate(ours, [[other(max(text[0], 9)), *asked[1:]]], 1, cache)
