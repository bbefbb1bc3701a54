"""Which linear layers of a patched model use the kernel, and when."""

import copy
import gc
import weakref
from concurrent.futures import ThreadPoolExecutor
from pydoc_data.topics import topics
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from accelerate import cpu_offload
from accelerate.hooks import ModelHook, add_hook_to_module
from oracle import cache_name
from peft import LoraConfig, inject_adapter_in_model
from tiny import build, feed, generate, patch, prompt
from tolerances import assert_logits
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torchao import quantization as torchao
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache, StaticCache

import sfi_cuda
from sfi_cuda._native import kernels
from sfi_cuda._tools.driver import divergence
from sfi_cuda.integrations.transformers import linear

EVERY = 2 * 7 + 1


@pytest.fixture
def kernel():
    with mock.patch.object(kernels, "_linear", wraps=kernels._linear) as counted:
        yield counted


def step(model, kernel, batch=2):
    """The logits of a decode step, and how many layers used the kernel in it."""
    cache = DynamicCache()
    feed(model, cache, [[3, 4, 5]] * batch)
    kernel.reset_mock()
    return feed(model, cache, [[6]] * batch), kernel.call_count


@pytest.mark.parametrize("budget", [None, 24])
@pytest.mark.parametrize("tied", [False, True])
def test_decode_steps_use_the_kernel(kernel, budget, tied):
    model = build(tie_word_embeddings=tied, attention_bias=True)
    nn.init.normal_(model.model.layers[0].self_attn.q_proj.bias)
    expected, _ = step(model, kernel, 16)
    patch(model, budget=budget)
    logits, count = step(model, kernel, 16)
    assert count == EVERY
    assert_logits(logits, expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_prompts_logits_are_as_close_to_fp32_as_stocks(kernel, dtype, monkeypatch):
    monkeypatch.setattr(linear, "_torch_is_faster", lambda _: False)
    model, ids = build().to(dtype), torch.tensor([prompt(300)])
    with torch.no_grad():
        exact, stock = copy.deepcopy(model).float()(ids).logits, model(ids).logits
        patch(model, budget=None)
        kernel.reset_mock()
        ours = model(ids).logits
    assert kernel.call_count == EVERY
    assert (ours - exact).norm() < 1.05 * (stock - exact).norm()


class Doubling(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        return func(*args, **kwargs or {}) * 2 if func is F.linear else func(*args, **kwargs or {})


class Halving(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        return result / 2 if op is torch.ops.aten.mm.default else result


@pytest.mark.parametrize("is_late", [False, True])
@pytest.mark.parametrize(
    "override",
    [
        Doubling,
        Halving,
        lambda: mock.patch.object(F, "linear", lambda x, w, b: x @ w.T.tanh()),
        lambda: mock.patch.object(nn.Linear, "forward", lambda self, x: x @ self.weight.T * 1.5),
    ],
)
def test_the_users_override_is_obeyed(override, is_late):
    model, prompts = build(), [prompt(40)]
    plain = generate(model, prompts, 12)[1]
    with override():
        expected = generate(model, prompts, 12)[1]
        if not is_late:
            patch(model, budget=None)
    if is_late:
        patch(model, budget=None)
    with override():
        assert_logits(generate(model, prompts, 12)[1], expected)
    assert_logits(generate(model, prompts, 12)[1], plain)
    assert not torch.allclose(plain, expected, atol=0.1)


def test_draft_tokens_use_it_too(kernel):
    model = build()
    patch(model)
    generate(model, [prompt(9) * 4], 30, prompt_lookup_num_tokens=3)
    assert any(call.args[0].shape[1] > 1 for call in kernel.call_args_list)


def test_it_can_be_turned_off(kernel):
    model = build()
    patch(model, linear=False)
    assert step(model, kernel)[1] == 0
    with pytest.raises(TypeError, match="linear is 'no'"):
        patch(model, linear="no")


def test_unpatch_restores_every_layer(kernel):
    model = build()
    before = [set(vars(x)) for x in model.modules()], [x.data_ptr() for x in model.parameters()]
    with patch(model):
        step(model, kernel)
    assert [set(vars(x)) for x in model.modules()] == before[0]
    assert [x.data_ptr() for x in model.parameters()] == before[1]
    assert step(model, kernel)[1] == 0


def hook(model):
    model.model.layers[0].mlp.up_proj.register_forward_hook(lambda _, __, out: 2 * out)


def offload_hook(model):
    add_hook_to_module(model.model.layers[0].mlp.up_proj, ModelHook())


def adapter(model):
    torch.manual_seed(1)
    config = LoraConfig(target_modules=["up_proj"], layers_to_transform=0, init_lora_weights=False)
    inject_adapter_in_model(config, model)


def parametrization(model):
    nn.utils.parametrize.register_parametrization(model.lm_head, "weight", nn.Tanh())


def transposed_weight(model):
    model.lm_head.weight.data = model.lm_head.weight.data.T.contiguous().T


def bias_as_attribute(model):
    del model.lm_head.bias
    model.lm_head.bias = torch.arange(128.0)


def quantized(config):
    return lambda model: torchao.quantize_(model, config, lambda x, _: x is model.lm_head)


CHANGES = [hook, offload_hook, adapter, parametrization, transposed_weight, bias_as_attribute]
CHANGES += [
    quantized(torchao.Int8DynamicActivationInt8WeightConfig(granularity=torchao.PerTensor())),
    quantized(torchao.Int8WeightOnlyConfig(granularity=torchao.PerGroup(32))),
]


@pytest.mark.parametrize("is_late", [False, True])
@pytest.mark.parametrize("change", CHANGES)
def test_a_layer_that_is_not_plain_keeps_its_own_code(kernel, change, is_late):
    """Hooks and adapters run around the product, which the kernel still does."""
    model = build()
    stock = copy.deepcopy(model)
    change(stock)
    for action in (patch, change) if is_late else (change, patch):
        action(model)
    logits, count = step(model, kernel)
    assert count == {hook: EVERY, offload_hook: EVERY, adapter: EVERY + 2}.get(change, EVERY - 1)
    assert_logits(logits, step(stock, kernel)[0])


def test_no_layer_is_changed_between_steps(kernel):
    model = build()
    patch(model)
    assert step(model, kernel)[1] == EVERY
    assert not any("forward" in vars(x) for x in model.modules() if type(x) is nn.Linear)
    kernel.side_effect = KeyboardInterrupt
    with pytest.raises(KeyboardInterrupt):
        step(model, kernel)
    assert not any("forward" in vars(x) for x in model.modules() if type(x) is nn.Linear)


def test_offloading_after_the_patch_outlives_a_nested_one(kernel):
    model = build()
    patch(model)
    expected, _ = step(model, kernel)
    cpu_offload(model.model.layers[0].mlp, execution_device=torch.device("cpu"))
    with patch(model, budget=None):
        pass
    assert_logits(step(model, kernel)[0], expected)


def test_a_replaced_layer_is_freed(kernel):
    model = build()
    patch(model)
    step(model, kernel)
    mlp = model.model.layers[0].mlp
    weight, mlp.up_proj = weakref.ref(mlp.up_proj.weight), copy.deepcopy(mlp.up_proj)
    kernel.reset_mock()
    gc.collect()
    assert weight() is None
    assert step(model, kernel)[1] == EVERY


@pytest.mark.parametrize(
    "part", [pytest.param("model", marks=pytest.mark.slow), "modules", "methods"]
)
def test_compiled_layers_share_their_graphs(kernel, part):
    def graphs(linear):
        torch.compiler.reset()
        model, made = build(num_hidden_layers=3), []
        patch(model, linear=linear)
        options = {"backend": lambda graph, _: made.append(graph) or graph.forward}
        for mlp in (layer.mlp for layer in model.model.layers):
            if part == "modules":
                mlp.compile(**options)
            elif part == "methods":
                mlp.forward = torch.compile(mlp.forward, **options)
        cache = DynamicCache()
        feed(model, cache, [[3, 4, 5]])
        model = torch.compile(model, **options) if part == "model" else model
        for _ in range(2):
            feed(model, cache, [[6]])
        return len(made)

    assert graphs(True) == graphs(False) > 0


def int8(model):
    torchao.quantize_(model, torchao.Int8WeightOnlyConfig())


def graph_break(model):
    @torch.compiler.disable
    def outside_the_trace(*_):
        assert nn.functional.linear is torch._C._nn.linear

    model.model.layers[0].register_forward_hook(outside_the_trace)


@pytest.mark.parametrize(
    "change",
    [nn.Module.float, int8, hook, adapter, pytest.param(graph_break, marks=pytest.mark.slow)],
)
def test_a_compiled_static_step_keeps_the_compilers_own_linear_layers(change):
    torch.compiler.reset()
    model, graphs, text = build(attention_bias=True), [], prompt(102)
    change(model)
    patch(model, budget=None)
    compiled = torch.compile(
        model,
        fullgraph=change is not graph_break,
        backend=lambda x, _: graphs.append(x) or x.forward,
    )

    def logits(run):
        feed(model, cache := StaticCache(model.config, max_cache_len=128), [text[:90]])
        return torch.cat([feed(run, cache, [[token]]) for token in text[90:]])

    assert_logits(logits(compiled), logits(model))
    assert graphs
    assert not any("sfi_cuda._linear" in graph.code for graph in graphs)


def test_threads_that_overlap_both_keep_the_kernel(kernel):
    model, caches = build(), [DynamicCache(), DynamicCache()]
    patch(model)
    for cache in caches:
        feed(model, cache, [[3, 4, 5]])

    def a_whole_step_meanwhile(*_):
        handle.remove()
        with ThreadPoolExecutor(1) as pool:
            pool.submit(feed, model, caches[1], [[6]]).result()

    handle = model.model.layers[0].register_forward_hook(a_whole_step_meanwhile)
    kernel.reset_mock()
    feed(model, caches[0], [[6]])
    assert kernel.call_count == 2 * EVERY


@pytest.mark.parametrize("is_late", [False, True])
def test_torchao_int8_weights(kernel, is_late):
    model = build(attention_bias=True)
    nn.init.normal_(model.model.layers[0].self_attn.q_proj.bias)
    stock = copy.deepcopy(model)
    if is_late:
        patch(model)
    for each in (model, stock):
        torchao.quantize_(each, torchao.Int8WeightOnlyConfig())
    if not is_late:
        patch(model)
    logits, count = step(model, kernel)
    assert count == EVERY
    assert {call.args[1].dtype for call in kernel.call_args_list} == {torch.int8}
    assert_logits(logits, step(stock, kernel)[0])


@pytest.mark.parametrize("tokens", [1, 40])
def test_int8_activations_lose_no_more_than_torchaos(kernel, tokens):
    exact = build(hidden_size=384, intermediate_size=512)
    stock, ids = copy.deepcopy(exact), [prompt(tokens) for _ in range(8)]
    torchao.quantize_(stock, torchao.Int8DynamicActivationInt8WeightConfig())
    patch(model := copy.deepcopy(stock))
    kernel.reset_mock()
    meant, theirs, ours = (feed(x, DynamicCache(), ids) for x in (exact, stock, model))
    assert [call.args[4] for call in kernel.call_args_list] == [True] * EVERY
    assert (ours - meant).norm() < (theirs - meant).norm()


@pytest.mark.real_model
def test_a_real_model_loses_far_less_than_with_torchaos_activations():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    ids = AutoTokenizer.from_pretrained(name)(topics["while"], return_tensors="pt").input_ids[
        :, :96
    ]
    exact = AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)
    stock = copy.deepcopy(exact)
    torchao.quantize_(stock.model, torchao.Int8DynamicActivationInt8WeightConfig())
    sfi_cuda.patch(model := copy.deepcopy(stock), budget=None)
    with torch.no_grad():
        meant, theirs, ours = (x(ids).logits[0] for x in (exact, stock, model))
    assert sum(divergence(meant, ours)) < sum(divergence(meant, theirs)) / 2


def test_changed_weights_are_seen_and_a_copy_has_its_own(kernel):
    model = build()
    patch(model)
    before, twin = step(model, kernel)[0], copy.deepcopy(model)
    model.lm_head.weight.data.mul_(2)
    assert torch.equal(step(model, kernel)[0], 2 * before)
    model.lm_head.weight = nn.Parameter(model.lm_head.weight * 2)
    assert torch.equal(step(model, kernel)[0], 4 * before)
    logits, count = step(twin, kernel)
    assert torch.equal(logits, before)
    assert count == EVERY


def test_gradients_and_autocast_stay_with_torch(kernel):
    model, cache = build(), DynamicCache()
    patch(model)
    with torch.autocast("cpu"):
        assert step(model, kernel)[1] == 0
    model.requires_grad_(False).lm_head.requires_grad_(True)
    feed(model, cache, [[3, 4, 5]])
    kernel.reset_mock()
    model(torch.tensor([[6]]), **{cache_name(): cache}).logits.sum().backward()
    assert kernel.call_count == EVERY - 1
    assert model.lm_head.weight.grad.any()


def test_autocast_that_begins_inside_a_step(kernel):
    model = build().requires_grad_(False)
    patch(model)
    last = model.model.layers[-1]
    with mock.patch.object(
        type(last.mlp), "forward", torch.autocast("cpu")(type(last.mlp).forward)
    ):
        assert step(model, kernel)[1] == EVERY - 6


def test_a_step_lends_the_kernel_to_nothing_else(kernel):
    model, cache, x = build(), DynamicCache(), torch.randn(1, 96)
    patch(model)
    feed(model, cache, [[3, 4, 5]])

    @torch.no_grad()
    def in_another_thread(*_):
        with ThreadPoolExecutor(1) as pool:
            pool.submit(torch.no_grad()(model.lm_head), x).result()

    model.model.norm.register_forward_hook(in_another_thread)
    kernel.reset_mock()
    feed(model, cache, [[6]])
    with torch.no_grad():
        model.lm_head(x)
    assert kernel.call_count == EVERY


def test_a_step_without_a_head_leaves_nothing_after_unpatch():
    model, cache = build(), DynamicCache()
    patch(model)
    with torch.no_grad():
        for ids in ([[3, 4]], [[5]]):
            model.model(torch.tensor(ids), **{cache_name(): cache})
    sfi_cuda.unpatch(model)
    assert "forward" not in vars(model.lm_head)
    weight = weakref.ref(model.lm_head.weight)
    del model, cache
    gc.collect()
    assert weight() is None
