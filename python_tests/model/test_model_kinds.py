"""Odd heads, shared keys, linear states beside attention, and MLA with unusual projections."""

import copy
from functools import wraps

import pytest
import torch
from oracle import cache_name
from peft import LoraConfig, get_peft_model
from tiny import (
    KINDS,
    MIXED,
    SCOUTING,
    assert_follows_the_method,
    build,
    feed,
    generate,
    patch,
    prompt,
)
from tolerances import assert_logits
from transformers import AutoConfig, AutoModelForCausalLM, DynamicCache

import sfi_cuda

every_kind = pytest.mark.parametrize("kind", KINDS)


def assert_like_stock(model, count=6, device="cpu", **options):
    prompts = [prompt(70), prompt(50)]
    expected = generate(model, prompts, count, **options)[1]
    with patch(model.to(device), budget=100):
        assert_logits(generate(model, prompts, count, **options)[1], expected)


@every_kind
@pytest.mark.parametrize(
    "options",
    [{}, {"prefill_chunk_size": 32}, {"num_beams": 2}, {"cache_implementation": "static"}],
    ids=str,
)
def test_a_covering_budget_gives_the_stock_logits(kind, options):
    assert_like_stock(build(kind), **options)


@pytest.mark.parametrize("family", ["stablelm", "nemotron"])
def test_decoder_layers_that_drop_their_keywords(family):
    model = build(family, head_dim=16, partial_rotary_factor=0.5)
    assert_like_stock(model, count=9)
    assert not any(module._forward_pre_hooks for module in model.modules())
    with patch(model, SCOUTING):
        patch(model, budget=None).__exit__()
        twin = copy.deepcopy(model)
    generate(twin, [prompt(140)], 12)
    assert min(sfi_cuda.stats(twin).fast_steps, sfi_cuda.stats(twin).replayed_steps) > 0


@every_kind
def test_steps_follow_the_method(kind):
    stats = assert_follows_the_method(build(kind), [prompt(140)], 14, SCOUTING)
    assert min(stats.slow_steps, stats.fast_steps) > 0


@every_kind
def test_on_cuda(cuda, kind, monkeypatch):
    monkeypatch.setattr("sfi_cuda.integrations.transformers.support.check_once", lambda *_: None)
    assert_follows_the_method(build(kind), [prompt(50)], 3, SCOUTING, cuda.device)


@every_kind
def test_a_cache_passes_between_stock_and_patched_models(kind):
    model, parts = build(kind), [prompt(60), [1], [2], [3]]
    stock, cache = (DynamicCache(config=model.config) for _ in range(2))
    expected = [feed(model, stock, [part]) for part in parts]
    feed(model, cache, parts[:1])
    with patch(model, budget=100):
        assert_logits(feed(model, cache, parts[1:2]), expected[1])
        assert_logits(feed(model, copy.deepcopy(cache), parts[2:3]), expected[2])
    assert_logits(feed(model, cache, parts[2:3]), expected[2])
    assert_logits(feed(model, cache, parts[3:]), expected[3])


def test_layers_that_share_keys_share_their_pages():
    model = build("gemma4_text that shares keys")
    patch(model, SCOUTING)
    output = model(torch.tensor([prompt(100)]))  # with gradients
    layers = output[cache_name()].layers[1].kv.layers.by_number.values()
    assert len({layer.buffers.k_cache.data_ptr() for layer in layers}) == 1
    assert len({layer.buffers.selection.data_ptr() for layer in layers}) == 3


def test_drafts_take_their_own_steps_in_layers_that_share_keys():
    model, text = build("gemma4_text that shares keys"), prompt(20) * 6
    patch(model, SCOUTING)
    expected = generate(model, [text], 16)
    actual = generate(model, [text], 16, prompt_lookup_num_tokens=4)
    assert_logits(actual[1], expected[1])


def test_a_compiled_step_with_shared_keys_or_padded_heads():
    for kind in ("gemma4_text that shares keys", "llama with heads of 100"):
        model, prompts = build(kind), [prompt(60)]
        patch(model, SCOUTING)
        options = {"cache_implementation": "static"}
        expected = generate(model, prompts, 4, **options)[1]
        stock, compiled = (
            model.forward,
            torch.compile(model.forward, fullgraph=True, backend="eager"),
        )
        model.forward = wraps(stock)(
            lambda _stock=stock, _compiled=compiled, **x: (
                _compiled if x["input_ids"].shape[1] == 1 else _stock
            )(**x)
        )
        assert_logits(generate(model, prompts, 4, **options)[1], expected)


def quantized(model):
    torchao = pytest.importorskip("torchao.quantization")
    torchao.quantize_(model.model, torchao.Int8WeightOnlyConfig())
    return model


def adapted(model):
    return get_peft_model(
        model, LoraConfig(target_modules=["kv_b_proj"], init_lora_weights=False)
    ).eval()


@pytest.mark.parametrize("change", [quantized, adapted])
def test_mla_absorbs_what_its_projection_computes(change):
    assert_like_stock(change(build("deepseek_v3", first_k_dense_replace=2)))


def test_a_sparse_attention_of_its_own_is_refused_as_that():
    model = build("deepseek_v32", **{"num_key_value_heads": 6, "first_k_dense_replace": 2})
    with pytest.raises(ValueError, match="sparse attention of its own"):
        sfi_cuda.patch(model, budget=None)


def test_layers_that_share_keys_read_only_the_end_of_a_prompt():
    model, widths = build("gemma4_text that shares keys"), []
    if not hasattr(model.model, "_maybe_slice_kv_shared_inputs"):
        pytest.skip("this transformers runs all layers on all tokens")
    model.model.layers[-1].register_forward_hook(lambda _, x, y: widths.append(y.shape[1]))
    patch(model, SCOUTING)
    for prompts in ([prompt(90), prompt(16)], [prompt(90), prompt(15)]):
        generate(model, prompts, 1)
    assert widths[-2:] == [16, 90]


def test_gemma_4_unified_on_text():
    text = build("gemma4_unified_text", **MIXED, global_head_dim=32).config.to_dict()
    config = AutoConfig.for_model("gemma4_unified", text_config=text)
    assert config.text_config.use_bidirectional_attention == "vision"
    assert_like_stock(AutoModelForCausalLM.from_config(config).eval())


@pytest.mark.parametrize("wanted", [1, 5])
def test_gemma_4_gives_just_the_logits_that_are_asked_for(wanted):
    model, ids = build("gemma4_text that shares keys"), torch.tensor([prompt(90)])
    with torch.no_grad():
        stock = model(ids, logits_to_keep=wanted).logits
        patch(model, SCOUTING)
        assert_logits(model(ids, logits_to_keep=wanted).logits, stock)


def tuned_mla(**options):
    config = LoraConfig(target_modules=["kv_b_proj"], init_lora_weights=False, **options)
    return get_peft_model(build("deepseek_v3", first_k_dense_replace=2), config).eval()


@torch.no_grad()
def test_mla_follows_an_adapter_that_is_turned_off_between_steps():
    def last_logits():
        cache = model(ids[:, :-2]).past_key_values
        model(ids[:, -2:-1], past_key_values=cache)
        with model.disable_adapter():
            return model(ids[:, -1:], past_key_values=cache).logits

    model, ids = tuned_mla(), torch.tensor([prompt(20)])
    stock = last_logits()
    patch(model, budget=100)
    assert_logits(last_logits(), stock)


@pytest.mark.filterwarnings("ignore:.*bias")
def test_mla_refuses_what_it_cannot_absorb():
    with pytest.raises(ValueError, match="kv_b_proj has a bias"):
        patch(tuned_mla(lora_bias=True))
    patch(model := tuned_mla())
    with pytest.raises(ValueError, match="cannot be absorbed with adapter_names"):
        model(torch.tensor([prompt(9)] * 2), adapter_names=["default", "__base__"])
