"""The ways in which people call a model.

Each call runs on a patched model and on its twin. With a covering budget the twin is the stock
model. With a small one it is `Restated`, which recomputes every row from its tokens alone.
"""

import contextlib
import copy
from concurrent.futures import ThreadPoolExecutor

import peft
import pytest
import tokenizers
import torch
import transformers
from oracle import Oracle, cache_name
from second_device import SecondDevice
from tiny import BOUNDARIES, SMALL, VOCABULARY, build, feed, generate, left_padded, patch, prompt
from tolerances import assert_logits
from transformers import DynamicCache

import sfi_cuda


class Restated(transformers.LogitsProcessor):
    """Replaces a stock model's scores by the oracle's, so that `generate` follows the method."""

    def __init__(self, model, width, normalise=False):
        self.root, self.width, self.normalise = Oracle(model, SMALL, BOUNDARIES), width, normalise
        self.known = {}

    def after(self, tokens):
        if tokens not in self.known:
            first = len(tokens) == self.width
            parent = self.root if first else self.after(tokens[:-1])[0]
            oracle = copy.deepcopy(parent, {id(parent.model): parent.model})
            self.known[tokens] = oracle, oracle.feed(list(tokens if first else tokens[-1:]), first)
        return self.known[tokens]

    def __call__(self, ids, scores):
        logits = torch.stack([self.after(tuple(row))[1] for row in ids.tolist()])
        return logits.log_softmax(1) if self.normalise else logits


@pytest.fixture(params=["covering", "small"])
def small(request):
    return request.param == "small"


@contextlib.contextmanager
def patched(model, small):
    with patch(model, **({} if small else {"budget": 400})):
        yield
        stats = sfi_cuda.stats(model)
    assert (stats.fast_steps > 0, stats.dense_steps > 0) == (small, not small)


def expected(model, small, ids, count=24, **options):
    processors = [Restated(model, ids.shape[1], "num_beams" in options)] if small else []
    torch.manual_seed(1)
    return model.generate(ids, max_new_tokens=count, logits_processor=processors, **options)


def text_tokenizer():
    words = {f"w{i}": i for i in range(VOCABULARY)} | {"abcdef": VOCABULARY}  # stop strings need it
    inner = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, unk_token="w0"))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner, pad_token="w0")


@pytest.mark.parametrize(
    "options",
    [
        {"do_sample": True, "top_k": 20},
        {"do_sample": True, "num_return_sequences": 3},
        {"num_beams": 3, "num_return_sequences": 2},
        {"prefill_chunk_size": 33},
        {"cache_implementation": "static"},
        {"cache_implementation": "static", "num_beams": 2},
    ],
    ids=str,
)
def test_generate_options(small, options):
    model, ids = build(), torch.tensor([prompt(100)])
    wanted = expected(model, small, ids, **options)
    with patched(model, small):
        torch.manual_seed(1)
        assert torch.equal(model.generate(ids, max_new_tokens=24, **options), wanted)


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "deepseek_v2"])
@pytest.mark.parametrize("draft", ["assistant", "patched assistant", "lookup"])
def test_drafts_do_not_change_the_greedy_tokens(small, family, draft):
    model, ids = build(family), torch.randint(1, 30, (1, 100))
    wanted = expected(model, small, ids, 50)
    assistant = copy.deepcopy(model)  # dense, so some of its guesses are taken back
    if family == "gemma3_text":  # transformers 5.17 cannot draft with sliding windows
        assistant = build()
    assistant.generation_config.update(num_assistant_tokens=5, assistant_confidence_threshold=0)
    if draft == "patched assistant":
        patch(assistant, budget=40)
    options = (
        {"prompt_lookup_num_tokens": 6} if draft == "lookup" else {"assistant_model": assistant}
    )
    with patched(model, small):
        assert torch.equal(model.generate(ids, max_new_tokens=50, **options), wanted)


def test_streamer_and_stop_strings(small):
    model, ids, tokenizer = build(), torch.tensor([prompt(100)]), text_tokenizer()
    wanted = expected(model, small, ids)[0, 100:].tolist()
    streamer = transformers.TextIteratorStreamer(tokenizer, skip_prompt=True)
    stop = {"stop_strings": f"w{wanted[14]} w{wanted[15]}", "tokenizer": tokenizer}
    with patched(model, small):
        model.generate(ids, max_new_tokens=24, streamer=streamer, **stop)
    assert "".join(streamer).split() == [f"w{token}" for token in wanted[:16]]


def test_pipeline(small):
    model, ids, tokenizer = build(), torch.tensor([prompt(100)]), text_tokenizer()
    wanted = expected(model, small, ids)[0].tolist()
    with patched(model, small):
        pipe = transformers.pipeline("text-generation", model, tokenizer=tokenizer, device="cpu")
        answer = pipe(
            tokenizer.decode(ids[0]), max_new_tokens=24, do_sample=False, return_tensors=True
        )
    assert answer[0]["generated_token_ids"] == wanted


def reference_for(model, small):
    return Oracle(model, SMALL if small else sfi_cuda.Config(), BOUNDARIES)


def test_a_batched_chat_reuses_its_cache_over_turns(small):
    model, cache = build(), DynamicCache()
    oracles = [reference_for(model, small) for _ in range(2)]
    ids = mask = torch.zeros(2, 0, dtype=torch.long)
    with patched(model, small):
        for lengths in ((100, 80), (3, 30), (20, 25)):
            turn = left_padded(texts := [prompt(n) for n in lengths])
            unread = ids[:, -1:].tolist()
            ids = torch.cat([ids, turn["input_ids"]], 1)
            mask = torch.cat([mask, turn["attention_mask"]], 1)
            ids = model.generate(
                ids, attention_mask=mask, max_new_tokens=10, **{cache_name(): cache}
            )
            mask = torch.cat([mask, torch.ones(2, 10, dtype=torch.long)], 1)
            for oracle, last, text, row in zip(oracles, unread, texts, ids, strict=True):
                assert row[-10:].tolist() == oracle.generate(last + text, 10)[0]


def test_a_copied_prompt_cache(small):
    model, shared, cache = build(), prompt(90), DynamicCache()
    questions = [shared + prompt(n) for n in (1, 30)]
    wanted = [reference_for(model, small).generate(text, 15)[0] for text in questions]
    with patched(model, small):
        feed(model, cache, [shared])
        for text, tokens in zip(questions, wanted, strict=True):
            assert generate(model, [text], 15, copy.deepcopy(cache))[0] == [tokens]


def test_a_hand_written_loop_in_which_a_row_pauses(small):
    model, rows = build(), [prompt(120), prompt(120)]
    oracles = [reference_for(model, small) for _ in rows]
    ids, mask = torch.tensor(rows), torch.ones(2, 120, dtype=torch.long)
    mask[1, 105:110] = 0
    with patched(model, small):
        cache = model(ids[:, :100])[cache_name()]
        for oracle, row in zip(oracles, rows, strict=True):
            oracle.feed(row[:100], prefill=True)
        for j in range(100, 120):
            logits = model(
                ids[:, j : j + 1], mask[:, : j + 1], mask.cumsum(1)[:, j, None] - 1, cache
            ).logits
            for b in mask[:, j].nonzero().flatten().tolist():
                assert_logits(logits[b, 0], oracles[b].feed([rows[b][j]]))


def test_inputs_embeds(small):
    model, ids = build(), torch.tensor([prompt(100)])
    wanted = expected(model, small, ids)[:, 100:]
    with patched(model, small):
        embeds = model.get_input_embeddings()(ids)
        assert torch.equal(model.generate(inputs_embeds=embeds, max_new_tokens=24), wanted)


@pytest.mark.parametrize("family", ["llama", "deepseek_v2"])
def test_lora(small, family):
    settings = peft.LoraConfig(
        target_modules="all-linear", init_lora_weights=False, task_type="CAUSAL_LM"
    )
    model, ids = (
        peft.get_peft_model(build(family, first_k_dense_replace=2), settings).eval(),
        torch.tensor([prompt(100)]),
    )
    wanted = expected(copy.deepcopy(model).merge_and_unload(), small, ids)
    with patched(model, small):
        assert torch.equal(model.generate(ids, max_new_tokens=24), wanted)


def test_each_cache_keeps_the_mla_adapter_that_filled_it():
    settings = peft.LoraConfig(target_modules=["kv_b_proj"], init_lora_weights=False)
    model = peft.get_peft_model(build("deepseek_v3", first_k_dense_replace=2), settings).eval()
    ids = torch.randint(1, 20, (1, 60))

    def run():
        cache = DynamicCache()
        feed(model, cache, ids.tolist())
        with model.disable_adapter():
            drafted = generate(model, ids.tolist(), 8, prompt_lookup_num_tokens=3)[1]
        return drafted, feed(model, cache, [[1]])

    stock = run()
    patch(model, budget=400)
    assert_logits(run(), stock)


def test_guidance_reads_a_longer_negative_prompt_densely():
    model, ids = build(), torch.tensor([prompt(10)])
    options = {"guidance_scale": 3.0, "negative_prompt_ids": torch.tensor([prompt(100)])}
    options |= {"max_new_tokens": 1, "output_scores": True, "return_dict_in_generate": True}
    stock = model.generate(ids, **options).scores
    patch(model)
    assert_logits(model.generate(ids, **options).scores, stock)


def test_layers_placed_by_a_device_map(small, tmp_path):
    model, ids = build(), torch.tensor([prompt(100)])
    wanted = expected(model, small, ids)
    model.save_pretrained(tmp_path)
    places = dict.fromkeys(
        ["lm_head", "model.embed_tokens", "model.norm", "model.rotary_emb"], "cpu"
    )
    places |= {"model.layers.0": "cpu", "model.layers.1": "disk"}
    model = type(model).from_pretrained(
        tmp_path, device_map=places, offload_folder=tmp_path / "off"
    )
    with patched(model, small):
        assert torch.equal(model.generate(ids, max_new_tokens=24), wanted)


def test_layers_on_two_devices(small):
    model, ids = build(num_hidden_layers=3), torch.tensor([prompt(150)] * 2)
    wanted = expected(model, small, ids, num_beams=2)
    with SecondDevice() as second:
        second.place(model.model.layers[1])
        with patched(model, small):
            assert torch.equal(model.generate(ids, max_new_tokens=24, num_beams=2), wanted)
    assert "layer_step" in second.ops


def test_stats_go_on_when_phi3_reads_its_text_again():
    model = build("phi3", original_max_position_embeddings=110)
    widths = []
    with model.model.embed_tokens.register_forward_hook(lambda m, x, y: widths.append(y.shape[1])):
        generate(model, [prompt(100)], 24)
    if 111 not in widths:  # transformers 5.17 drops the cache there, and goes on from one token
        with (
            patch(model),
            pytest.raises(ValueError, match=r"drops the cache.*upgrade transformers"),
        ):
            generate(model, [prompt(100)], 24)
        return
    with patch(model):
        generate(model, [prompt(100)], 24)
        stats = sfi_cuda.stats(model)
    assert stats.fast_steps + stats.slow_steps == 24 - 2  # each prefill gives a token


def test_threads_share_a_model_beside_another(small):
    models, prompts = [build(), build("qwen2")], [torch.tensor([prompt(n)]) for n in (100, 70, 85)]
    jobs = list(zip([models[0], *models], prompts, strict=True))
    wanted = [expected(model, small, ids) for model, ids in jobs]
    with patched(models[0], small), patched(models[1], small), ThreadPoolExecutor(3) as pool:
        results = pool.map(lambda job: job[0].generate(job[1], max_new_tokens=24), jobs)
        assert all(map(torch.equal, results, wanted))


@pytest.mark.parametrize("small", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_a_compiled_model_with_a_growing_cache(small):
    model, ids = build(), torch.tensor([prompt(100)])
    wanted, graphs = expected(model, small, ids), []
    torch.compiler.reset()
    with patched(model, small):
        model.compile(backend=lambda graph, _: graphs.append(graph) or graph.forward)
        assert torch.equal(model.generate(ids, max_new_tokens=24), wanted)
    assert any("linear" in graph.code for graph in graphs)


def test_a_vision_language_model(small):
    vision = transformers.CLIPVisionConfig(
        hidden_size=32,
        intermediate_size=32,
        num_hidden_layers=2,
        num_attention_heads=2,
        image_size=16,
        patch_size=4,
    )
    config = transformers.LlavaConfig(
        vision_config=vision, text_config=build().config, image_token_index=127
    )
    model = transformers.LlavaForConditionalGeneration(config).eval()
    model.generation_config.suppress_tokens = None
    text, image = [127] * 16 + [t % 127 or 1 for t in prompt(80)], torch.randn(1, 3, 16, 16)
    oracle = reference_for(model, small)
    with patched(model, small):
        (tokens,), logits = generate(model, [text], 20, pixel_values=image)
    wanted = [oracle.feed(text, True, pixel_values=image), *(oracle.feed([t]) for t in tokens[:-1])]
    assert_logits(logits[0], torch.stack(wanted))


def test_stats_belong_to_the_generation():
    model, ids = build(), torch.tensor([prompt(100)])
    patch(model)
    model.generate(ids, max_new_tokens=20, guidance_scale=1.5)  # which decodes a second cache
    model(ids)
    stats = sfi_cuda.stats(model)
    assert stats.slow_steps + stats.fast_steps == 19


def test_a_saved_model_does_not_mention_the_library(tmp_path):
    model, prompts = build("deepseek_v2"), [prompt(100)]
    stock = generate(model, prompts, 5)[1]
    patch(model)
    model.save_pretrained(tmp_path)
    assert not any("sfi" in file.read_text() for file in tmp_path.glob("*.json"))
    assert_logits(generate(type(model).from_pretrained(tmp_path), prompts, 5)[1], stock)
