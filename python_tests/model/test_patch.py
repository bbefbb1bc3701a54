import copy
import json

import pytest
import torch
import transformers
from oracle import cache_name
from tiny import SMALL, Tokenizer, build, feed, generate, patch, prompt
from tolerances import assert_logits
from transformers import DynamicCache

import sfi_cuda
from sfi_cuda._core.boundaries import boundary_table


def fingerprint(model):
    modules = {name: (sorted(vars(m)), m.training) for name, m in model.named_modules()}
    return modules, model.config._attn_implementation, model.config.to_dict()


def test_unpatch_leaves_no_trace():
    model, prompts = build(), [prompt(100)]
    stock = generate(model, prompts, 10)[1]
    before = fingerprint(model)
    patch(model)
    patch(model, budget=8)
    generate(model, prompts, 10)
    sfi_cuda.unpatch(model)
    sfi_cuda.unpatch(model)
    assert fingerprint(model) == before
    assert torch.equal(generate(model, prompts, 10)[1], stock)
    with pytest.raises(ValueError, match="not patched"):
        sfi_cuda.stats(model)


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
def test_a_block_that_is_left_in_mid_step_leaves_no_trace(error):
    model, prompts = build("deepseek_v2"), [prompt(100)]
    stock, before = generate(model, prompts, 10)[1], fingerprint(model)
    calls = iter(range(6))  # the probe's two, the prefill and three decode steps

    def fail(*_):
        if next(calls, None) is None:
            raise error

    hook = model.model.layers[1].register_forward_pre_hook(fail)
    with hook, pytest.raises(error), patch(model):
        generate(model, prompts, 10)
    assert fingerprint(model) == before
    assert torch.equal(generate(model, prompts, 10)[1], stock)


def test_a_block_restores_the_settings_before_it():
    model, prompts = build(), [prompt(100)]
    patch(model)
    with patch(model, budget=None):
        generate(model, prompts, 10)
        assert sfi_cuda.stats(model).dense_steps == 9
    generate(model, prompts, 10)
    assert sfi_cuda.stats(model).dense_steps == 0


def test_a_copy_of_a_patched_model_is_independent():
    model, prompts = build(), [prompt(100)]
    patch(model)
    expected, twin = generate(model, prompts, 10)[1], copy.deepcopy(model)
    sfi_cuda.unpatch(model)
    model.model.norm.weight.data.zero_()
    assert torch.equal(generate(twin, prompts, 10)[1], expected)


@pytest.mark.parametrize("training", [False, True])
def test_whole_passes_keep_their_gradients(training):
    model, ids = build().train(training), torch.tensor([prompt(90), prompt(90)])
    mask = (torch.arange(90) < torch.tensor([[90], [60]])).long()

    def gradient():
        loss = model(ids, attention_mask=mask, labels=ids).loss
        return torch.autograd.grad(loss, model.model.layers[0].self_attn.k_proj.weight)[0]

    stock = gradient()
    patch(model)
    assert model.training == training
    assert_logits(gradient(), stock)


@pytest.mark.parametrize("count", [1, 3])
def test_a_gradient_through_the_cache_is_refused(count):
    model, cache = build(), DynamicCache()
    patch(model)
    feed(model, cache, [prompt(60)])
    logits = model(torch.tensor([prompt(count)]), **{cache_name(): cache}).logits
    with pytest.raises(RuntimeError, match="keeps no gradients"):
        logits.sum().backward()


def musicgen():
    kind = transformers.MusicgenForCausalLM
    return kind(kind.config_class(hidden_size=64, ffn_dim=8, num_hidden_layers=1))


def t5():
    return transformers.T5ForConditionalGeneration(transformers.T5Config(d_model=8, num_layers=1))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (t5, "encoder-decoder"),
        (musicgen, "no single vocabulary"),
        (lambda: build().model, "does not generate"),
        (lambda: build("bloom"), "ALiBi"),
        (lambda: build("gpt_neox_japanese"), "attention code of its own"),
        (lambda: build(head_dim=528), "head_dim 528"),
        (lambda: build().double(), "dtype"),
        (lambda: build("mistral", sliding_window=16), "no full-attention layer"),
    ],
)
def test_models_that_cannot_be_patched_stay_as_they_were(make, message):
    model = make()
    before = fingerprint(model)
    with pytest.raises(ValueError, match=f"model cannot be patched.*{message}"):
        patch(model)
    assert fingerprint(model) == before


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "pass tokenizer="),
        ({"tokenizer": "gpt2"}, "tokenizer is a str"),
        ({"tokenizer": Tokenizer(), "budget": -1}, "budget is -1"),
        ({"tokenizer": Tokenizer(), "bugdet": 1}, "bugdet"),
        ({"tokenizer": Tokenizer(), "config": {}}, "config is a dict"),
    ],
)
def test_bad_arguments_keep_the_earlier_patch(arguments, message):
    model, prompts = build(), [prompt(100)]
    patch(model)
    expected = generate(model, prompts, 5)[1]
    with pytest.raises((TypeError, ValueError), match=message):
        sfi_cuda.patch(model, **arguments)
    assert torch.equal(generate(model, prompts, 5)[1], expected)


def test_things_that_are_no_model():
    with pytest.raises(TypeError, match="model is a Linear"):
        sfi_cuda.patch(torch.nn.Linear(1, 1))


def test_a_tokenizer_may_have_more_tokens_than_the_embedding():
    assert boundary_table(Tokenizer(), 64).nonzero().flatten().tolist() == list(range(5, 64, 10))
    patch(build(vocab_size=64))
    with pytest.raises(ValueError, match=r"no token that ends a sentence .* among the model's 5"):
        patch(build(vocab_size=5))


def test_patch_neither_asks_for_nor_runs_a_checkpoints_code(tmp_path, monkeypatch):
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')\nclass Own: ...")
    own = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": ["own.Own", None]}}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(own))
    questions, model = [], build()
    monkeypatch.setattr("builtins.input", lambda text: questions.append(text) or "y")
    model.name_or_path = str(tmp_path)
    with pytest.raises(ValueError, match="pass tokenizer="):
        sfi_cuda.patch(model)
    assert (questions, (tmp_path / "ran").exists()) == ([], False)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"use_cache": False}, "use_cache=True"),
        ({"cache_implementation": "offloaded"}, "offloaded"),
        ({"output_attentions": True}, "output_attentions"),
    ],
)
def test_calls_that_cannot_work(options, message):
    if message == "offloaded" and torch.version.cuda and not torch.cuda.is_available():
        pytest.skip("transformers cannot make that cache with a CUDA build of torch and no GPU")
    model = build()
    patch(model)
    with pytest.raises(ValueError, match=message):
        generate(model, [prompt(100)], 5, **options)


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        ([[1], [1]], {}, "2 rows, but the cache has 1"),
        ([[1]], {"attention_mask": torch.ones(1, 1)}, "attention_mask has shape"),
        ([[1]], {"attention_mask": torch.ones(1, 1, 1, 101)}, "2D padding mask"),
        ([[1]], {"attention_mask": torch.arange(101)[None] > 3}, "other padding"),
        ([[1]], {"is_causal": False}, "more than causal"),
        ([[1000]], {}, "index out of range"),
    ],
)
def test_bad_steps_leave_the_cache_as_it_was(rows, options, message):
    model, cache = build(), DynamicCache()
    patch(model, SMALL)
    feed(model, cache, [prompt(100)])
    expected = feed(model, copy.deepcopy(cache), [[1]])
    with pytest.raises((ValueError, IndexError), match=message):
        feed(model, cache, rows, **options)
    assert torch.equal(feed(model, cache, [[1]]), expected)


def test_a_quantized_cache_is_refused():
    class Quantized(transformers.cache_utils.QuantizedLayer):
        _quantize = _dequantize = None

    model = build()
    patch(model)
    with pytest.raises(ValueError, match="with a Quantized"):
        feed(model, transformers.Cache(layers=[Quantized(), Quantized()]), [prompt(9)])


def test_continuous_batching_runs_as_stock_and_says_so_once():
    model, prompts = build(), [prompt(60), prompt(75)]
    config = transformers.GenerationConfig(max_new_tokens=5, do_sample=False, eos_token_id=-1)
    room = transformers.ContinuousBatchingConfig(num_blocks=8, max_batch_tokens=256)

    def batch():
        results = model.generate_batch(prompts, config, room, progress_bar=False)
        return [x.generated_tokens for x in results.values()]

    expected = batch()
    patch(model)
    with pytest.warns(UserWarning, match="sfi_cuda does not speed it up") as warned:
        assert batch() == batch() == expected
    assert [len(x) for x in expected] == [5, 5]
    assert sum("sfi_cuda" in str(x.message) for x in warned) == 1
    generate(model, prompts, 5)
    assert sfi_cuda.stats(model).fast_steps


def test_boundary_rule():
    ends = [
        ".",
        " ?",
        "!",
        ";",
        "\n",
        '."',
        ".\n\n",
        "\n    ",
        ");",
        "?”",
        "。",
        "...",
        ".)",
        ".**",
    ]
    others = ["a", ",", ":", ".com", ".,", "._", "", " ", '"', "<|end|>", "!="]

    class Words:
        def get_vocab(self):
            return {word: i for i, word in enumerate(ends + others)}

        def decode(self, ids):
            return (ends + others)[ids[0]]

    assert boundary_table(Words(), 40).nonzero().flatten().tolist() == list(range(len(ends)))
