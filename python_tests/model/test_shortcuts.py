"""Replay, chunks, checkpoints and reuse happen only for code that is known to be safe."""

import copy
import functools
import json
import types

import numpy as np
import peft
import pytest
import safetensors.torch
import torch
import transformers
from oracle import cache_name
from peft.mapping import PEFT_TYPE_TO_CONFIG_MAPPING
from tiny import EXPERTS, build, feed, generate, patch, prompt
from tolerances import LOGITS_FP8, assert_logits
from torchao import quantization as ao
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, DynamicCache

import sfi_cuda
from sfi_cuda.integrations.transformers import chunks

ALL = {"chunks", "replay", "prefix cache", "given cache"}
TARGETS = ["q_proj", "k_proj", "v_proj"]
INVOCATION = [125, 126, 127]


@pytest.fixture(autouse=True)
def _quick(monkeypatch):
    monkeypatch.setattr(chunks, "CPU_TOKENS", 32)
    monkeypatch.setattr("peft.tuners.boft.layer.get_fbd_cuda", lambda: None)  # It would run nvcc.


def shortcuts_of(make, rounds_activations=False, **options):
    """Checks each shortcut's situation against the stock model. Returns those that were taken."""
    models = []
    for _ in "ab":
        torch.manual_seed(0)
        models.append(make())
    stock, ours = models
    patch(ours, budget=None, prefix_cache=1024)
    text = [min(x, 120) for x in prompt(80)] + INVOCATION + [7] * 6
    edited, taken = [*text[:60], 121, *text[61:]], set()
    options["prefix_allowed_tokens_fn"] = lambda _, so_far: [len(so_far)]

    def compare(text, count, caches=(None, None)):
        pairs = zip(models, caches, strict=True)
        expected, logits = (generate(x, [text], count, own, **options)[1] for x, own in pairs)
        if rounds_activations:  # The last bit of one number can then change its 8-bit code.
            assert (logits - expected).norm() < LOGITS_FP8 * expected.norm()
        else:
            assert_logits(logits, expected)
        return sfi_cuda.stats(ours)

    with pytest.MonkeyPatch.context() as spy:
        counts, split = [], chunks.chunks

        def counted(*arguments):
            counts.append(len((result := split(*arguments))[0]))
            return result

        spy.setattr("sfi_cuda.integrations.transformers.forward.chunks", counted)
        stats = compare(text, 10)
    taken |= {"chunks"} if max(counts) > 1 else set()
    taken |= {"replay"} if stats.replayed_steps else set()
    taken |= {"prefix cache"} if compare(edited, 2).reused_tokens else set()
    # Stock transformers continues a cache too. Only a changed prompt needs a shortcut.
    caches = [DynamicCache(config=stock.config) for _ in models]
    compare(text[:70], 1, caches)
    assert compare(text, 2, caches).reused_tokens == 70
    taken |= {"given cache"} if compare(edited, 2, (None, caches[1])).reused_tokens else set()
    assert (stats.whole_prefill is None) == taken.issuperset(ALL - {"replay"})
    return taken


def adapted(config, model=None):
    """Every weight of the adapter is moved, since most start as the identity."""
    model = build() if model is None else model
    known = {id(x) for x in model.parameters()}
    model = peft.get_peft_model(model, config).eval()
    for x in model.parameters():
        if id(x) not in known and x.is_floating_point():
            x.data = x.data + 0.05 * torch.randn(x.shape)
    return model


def lora(**settings):
    return peft.LoraConfig(**{"target_modules": TARGETS, "task_type": "CAUSAL_LM"} | settings)


# What a method needs beyond the modules that it adapts.
PEFT_SETTINGS = {
    "ADALORA": {"total_step": 9},
    "C3A": {"block_size": 16},
    "FOURIERFT": {"n_frequency": 50},
    "IA3": {"feedforward_modules": []},
    "LN_TUNING": {"target_modules": ["input_layernorm"]},
    "MISS": {"r": 8},
    "SHIRA": {"r": 4},
    "ROAD": {"group_size": 16},
    "TRAINABLE_TOKENS": {"target_modules": ["embed_tokens"], "token_indices": [7, 121]},
    "VBLORA": {"vector_length": 16},
    "WAVEFT": {"n_frequency": 50},
}
PROMPT_LEARNING = ["CARTRIDGE", "CPT", "MULTITASK_PROMPT_TUNING", "P_TUNING", "PREFIX_TUNING"]
PROMPT_LEARNING += ["PROMPT_TUNING"]
REFUSED = dict.fromkeys(PROMPT_LEARNING, "prompt-learning PEFT adapter")
# These work only through PEFT's own model, which `patch` does not run.
REFUSED |= {"POLY": "cannot be patched: task_ids", "SHADOW": "cannot be patched: .ShadowCarrier"}
REFUSED["XLORA"] = "needs the KV cache"


def with_peft(method, folder):
    kind = PEFT_TYPE_TO_CONFIG_MAPPING[method]
    settings = {"task_type": "CAUSAL_LM", "target_modules": TARGETS, "num_virtual_tokens": 4}
    settings |= {"adapter_len": 4, "adapter_layers": 1}
    if method == "XLORA":
        adapted(lora()).save_pretrained(folder)
        settings |= {"hidden_size": 96, "adapters": dict.fromkeys("01", str(folder))}
    if method == "ADAPTION_PROMPT":
        del settings["target_modules"]
    settings = {name: x for name, x in settings.items() if name in kind.__dataclass_fields__}
    model = build(use_cache=method != "XLORA")
    return adapted(kind(**settings | PEFT_SETTINGS.get(method, {})), model)


DECORATORS = {
    "no decorator": lambda hook: hook,
    "no_grad": torch.no_grad(),
    "enable_grad": torch.enable_grad(),
    "inference_mode": torch.inference_mode(False),
    "set_grad_enabled": lambda hook: torch.set_grad_enabled(False)(hook),
    "autocast": torch.autocast("cpu", enabled=False),
    "record_function": torch.profiler.record_function("hook"),
    "sdpa_kernel": lambda hook: torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH)(
        hook
    ),
    "compiler.disable": torch.compiler.disable,
    "compile": functools.partial(torch.compile, backend="eager"),
    "jit.ignore": torch.jit.ignore,
    "partial": functools.partial,
    "wraps": functools.wraps(torch.nn.functional.silu),
}


def with_hook(decorator):
    """The hook depends on where its pass ends, and on how often it has run."""
    model, calls = build(), torch.zeros(())

    def hook(module, inputs, output):
        calls.add_(1) if output.shape[1] < 50 else calls.zero_()
        return torch.cat([output[:, :-1], output[:, -1:] + calls.sin()], 1)

    model.model.layers[0].mlp.register_forward_hook(DECORATORS[decorator](hook))
    return model


@pytest.mark.parametrize("name", [*(x.value for x in PEFT_TYPE_TO_CONFIG_MAPPING), *DECORATORS])
def test_every_adapter_and_hook_gives_stocks_result_or_an_error(name, tmp_path):
    make = functools.partial(
        *(with_hook, name) if name in DECORATORS else (with_peft, name, tmp_path)
    )
    if name in REFUSED:
        with pytest.raises(ValueError, match=REFUSED[name]):
            shortcuts_of(make)
    else:
        assert shortcuts_of(make) == (ALL if name in ("LORA", "TRAINABLE_TOKENS") else set())


def quantized(config, model=None):
    ao.quantize_(model := build() if model is None else model, config)
    return model


def trained(model):
    model.enable_input_require_grads()
    return model


LISTED = {
    "a plain model": build,
    "hidden states were once asked for": lambda: (
        (model := build())(torch.tensor([[1]]), output_hidden_states=True),
        model,
    )[1],
    "LoRA": lambda: adapted(lora(lora_dropout=0.1), trained(build())),
    "LoRA on embeddings": lambda: adapted(lora(target_modules=["embed_tokens"])),
    "LoRA with whole modules": lambda: adapted(lora(modules_to_save=["up_proj"])),
    "DoRA": lambda: adapted(lora(use_dora=True)),
    "int8 weights": lambda: quantized(ao.Int8WeightOnlyConfig()),
    "int8 activations": lambda: quantized(ao.Int8DynamicActivationInt8WeightConfig()),
}


@pytest.mark.parametrize("name", LISTED)
def test_what_is_listed_keeps_every_shortcut(name):
    assert shortcuts_of(LISTED[name], "activations" in name) == ALL


def test_so_does_a_call_that_names_its_adapter():
    assert shortcuts_of(lambda: adapted(lora()), adapter_names=["default"]) == ALL


def test_lora_on_experts_is_split_but_not_recorded():
    config = lora(target_modules=[], target_parameters=["mlp.experts.down_proj"])
    make = lambda: adapted(copy.deepcopy(config), build("qwen3_moe", **EXPERTS))  # noqa: E731
    assert shortcuts_of(make) >= ALL - {"replay"}


class Centred(torch.nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return self.inner(x - x.mean(1, keepdim=True) / 2)


def changed(change, family="llama"):
    def make():
        change((model := build(family)).model.layers[0])
        return model

    return make


def centred(module, x):
    return type(module).forward(module, x - x.mean(1, keepdim=True) / 2)


UNLISTED = {
    "activated LoRA": lambda: adapted(lora(alora_invocation_tokens=INVOCATION)),
    "a wrapper": changed(lambda x: setattr(x, "mlp", Centred(x.mlp))),
    "a wrapper beside checkpoints": changed(
        lambda x: setattr(x, "mlp", Centred(x.mlp)), "gemma3_text"
    ),
    "another module's forward": changed(
        lambda x: setattr(x.mlp, "forward", copy.deepcopy(x.mlp).forward)
    ),
    "a decorated forward": changed(
        lambda x: setattr(x.mlp, "forward", types.MethodType(torch.no_grad()(centred), x.mlp))
    ),
    "one scale for a pass's activations": lambda: quantized(
        ao.Int8DynamicActivationInt8WeightConfig(granularity=ao.PerTensor())
    ),
}


@pytest.mark.parametrize("name", UNLISTED)
def test_what_depends_on_the_whole_pass_gets_none(name):
    assert not shortcuts_of(UNLISTED[name], "activations" in name)


def test_a_decorated_function_in_a_class(monkeypatch):
    kind = transformers.models.llama.modeling_llama.LlamaMLP
    own = kind.forward
    replaced = torch.no_grad()(functools.wraps(own)(lambda m, x: own(m, x - x.mean(1, True) / 2)))
    monkeypatch.setattr(kind, "forward", replaced)
    assert not shortcuts_of(build)


def test_a_hook_around_the_decoder_stops_only_reuse():
    def make():
        (model := build()).model.register_forward_hook(lambda *_: None)
        return model

    assert shortcuts_of(make) == {"chunks", "replay"}


def test_new_tokens_alone_draw_the_warning_beside_a_hook_too():
    patch(model := with_hook("no_grad"))
    feed(model, cache := DynamicCache(), [[1, *prompt(30)]])
    with pytest.warns(UserWarning, match="pass the whole prompt"):
        generate(model, [[2, 3]], 1, cache)


def test_stats_name_the_cause():
    patch(model := with_hook("no_grad"))
    generate(model, [prompt(90)], 9)
    stats = sfi_cuda.stats(model)
    assert "layers.0.mlp has a hook" in stats.whole_prefill
    assert any("layers.0.mlp has a hook" in x for x in stats.eager_steps)


@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
def test_outputs_that_the_config_asks_for_cover_the_whole_prompt(family):
    model, seen = build(family), []
    model.config.output_hidden_states = True
    patch(model, budget=None, prefix_cache=1024)
    for text in [prompt(90)] * 2:
        options = {"max_new_tokens": 1, "return_dict_in_generate": True}
        model.generate(torch.tensor([text]), **options)
        seen.append(sfi_cuda.stats(model))
    assert [(x.reused_tokens, "output_hidden_states" in x.whole_prefill) for x in seen] == [
        (0, True)
    ] * 2


def checkpoint(folder, kind):
    build(hidden_size=128, num_attention_heads=4).save_pretrained(folder)
    if kind.startswith("bitsandbytes"):
        bits = {"load_in_8bit" if kind.endswith("8") else "load_in_4bit": True}
        options = {"quantization_config": BitsAndBytesConfig(**bits)}
        return lambda: AutoModelForCausalLM.from_pretrained(folder, device_map="cpu", **options)
    number = "float" if kind.endswith("weights") else "int"
    weights = safetensors.torch.load_file(folder / "model.safetensors")
    for name in [x for x in weights if x.endswith("proj.weight")]:
        scale = weights[f"{name}_scale"] = weights[name].abs().amax(1, keepdim=True) / 127
        codes = (weights[name] / scale).round()
        weights[name] = codes.to(torch.int8 if number == "int" else torch.float8_e4m3fn)
    safetensors.torch.save_file(weights, folder / "model.safetensors", {"format": "pt"})
    eight = {"num_bits": 8, "type": number, "symmetric": True}
    group = {"targets": ["Linear"], "weights": eight | {"strategy": "channel"}}
    if (strategy := kind.split()[-1]) != "weights":
        group["input_activations"] = eight | {"strategy": strategy, "dynamic": True}
    scheme = {"quant_method": "compressed-tensors", "format": f"{number}-quantized"}
    scheme |= {"quantization_status": "compressed", "ignore": ["lm_head"]}
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = scheme | {"config_groups": {"group_0": group}}
    (folder / "config.json").write_text(json.dumps(config))
    return lambda: AutoModelForCausalLM.from_pretrained(folder, device_map="cpu")


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        ("bitsandbytes 4", ALL),
        ("bitsandbytes 8", set()),  # It finds its outlier columns over the whole pass.
        ("compressed-tensors weights", ALL),
        ("compressed-tensors token", ALL),
        ("compressed-tensors tensor", set()),
    ],
)
def test_quantized_checkpoints(kind, expected, tmp_path):
    assert (
        shortcuts_of(checkpoint(tmp_path, kind), kind.endswith(("8", "token", "tensor")))
        == expected
    )


def two_adapters():
    model = adapted(lora())
    model.add_adapter("other", lora(init_lora_weights=False))
    return model.eval()


def layers_of(model):
    return [x.self_attn.k_proj for x in model.base_model.model.model.layers]


def opposite_scales(model):
    for layer, step in zip(layers_of(model), (0.5, -0.5), strict=True):
        layer.scaling["default"] += step


def one_number(model):
    layers_of(model)[0].lora_B["default"].weight.data[5, 3] += 1


ADAPTER_CHANGES = {
    "the call's adapter_names": lambda model: {"adapter_names": ["other"]},
    "the call's base model": lambda model: {"adapter_names": ["__base__"]},
    "scales with the same sum": opposite_scales,
    "one layer is off": lambda model: layers_of(model)[0].enable_adapters(False),
    "one layer has another": lambda model: layers_of(model)[0].set_adapter("other"),
    "one number": one_number,
    "a numpy scale": lambda model: layers_of(model)[0].scaling.update(default=np.float32(3)),
    "a tensor scale": lambda model: layers_of(model)[0].scaling.update(default=torch.tensor(3.0)),
}


@pytest.mark.parametrize("holder", ["cache", "prefix cache"])
@pytest.mark.parametrize("name", ADAPTER_CHANGES)
def test_after_any_change_of_the_adapters_a_prompt_is_read_again(name, holder, tmp_path):
    stock, text = two_adapters(), prompt(60)
    patch(ours := copy.deepcopy(stock), budget=None, prefix_cache=1024)
    cache = DynamicCache() if holder == "cache" else None
    generate(ours, [text], 1, cache)
    sfi_cuda.save_cache(ours, sfi_cuda.prefill(ours, torch.tensor([text])), tmp_path / "cache")
    options, _ = (ADAPTER_CHANGES[name](x) or {} for x in (stock, ours))
    if not options:
        with pytest.raises(ValueError, match="saved with another model"):
            sfi_cuda.load_cache(ours, tmp_path / "cache")
    expected = generate(stock, [text], 2, **options)[1]
    for reused in (0, 59):
        assert_logits(generate(ours, [text], 2, cache, **options)[1], expected)
        assert sfi_cuda.stats(ours).reused_tokens == reused


def test_rows_with_different_adapters_share_nothing():
    stock, texts = two_adapters(), [prompt(60)] * 2
    patch(ours := copy.deepcopy(stock), budget=None, prefix_cache=1024)
    options = {"adapter_names": ["default", "other"]}
    expected = generate(stock, texts, 2, **options)[1]
    for _ in "ab":
        assert_logits(generate(ours, texts, 2, **options)[1], expected)


def test_an_adapter_that_is_off_does_not_count():
    patch(model := adapted(lora()), budget=None)
    feed(model, cache := DynamicCache(), [text := prompt(60)])
    model.add_adapter("other", lora(target_modules=["k_proj", "up_proj"]))
    generate(model.eval(), [text], 1, cache)
    assert sfi_cuda.stats(model).reused_tokens == 59


@pytest.mark.parametrize("decorator", ["no_grad", "compiler.disable"])
def test_a_decorated_hook_on_mlas_projection_is_refused(decorator):
    patch(model := build("deepseek_v2"))
    hook = DECORATORS[decorator](lambda *x: x[2].cumsum(-2))
    model.model.layers[0].self_attn.kv_b_proj.register_forward_hook(hook)
    with pytest.raises(ValueError, match="kv_b_proj cannot be absorbed"), torch.no_grad():
        model(torch.tensor([prompt(9)]), **{cache_name(): DynamicCache()})


def test_replay_follows_a_new_weight_in_a_compressed_model(tmp_path):
    load, results = checkpoint(tmp_path, "compressed-tensors weights"), []
    for replay in (False, True):
        patch(model := load(), budget=None, replay=replay)
        feed(model, cache := DynamicCache(), [[3, 4]])
        for _ in range(8):
            feed(model, cache, [[5]])
        assert bool(sfi_cuda.stats(model).replayed_steps) == replay
        del (norm := model.model.norm)._parameters["weight"]
        norm._parameters["weight"] = torch.nn.Parameter(torch.full((128,), 2.0))
        results.append(feed(model, cache, [[5]]))
    assert_logits(*results)
