"""Dense attention over a chunk of a prompt."""

from unittest import mock

import pytest
import torch
from backends import Cpu
from tiny import build, generate, patch, prompt
from tolerances import assert_as_accurate, assert_logits
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import CompileConfig, StaticCache

from sfi_cuda._core import dense, layer
from sfi_cuda._core.layer import AttentionOptions
from sfi_cuda._native import kernels

DEVICES = ["cpu", *([pytest.param("cuda", marks=pytest.mark.gpu)] * torch.cuda.is_available())]


def masked_attention(q, k, v, seen, options):
    k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    logits = q @ k.mT * options.scale
    if options.softcap:
        logits = options.softcap * torch.tanh(logits / options.softcap)
    hidden = torch.arange(k.shape[2]) >= torch.tensor(seen)[:, None]
    sinks = torch.full((q.shape[1],), -1e4) if options.sink_logits is None else options.sink_logits
    sinks = sinks.to(q.dtype)[:, None, None].expand(*q.shape[:3], 1)
    return torch.cat([logits.masked_fill(hidden, -torch.inf), sinks], 3).softmax(3)[..., :-1] @ v


class Watch(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.ops, self.largest = set(), 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        self.ops.add(op.overloadpacket.__name__)
        if not (op.is_view or op._schema.is_mutable):
            sizes = (x.numel() for x in tree_leaves(result) if torch.is_tensor(x))
            self.largest = max([self.largest, *sizes])
        return result


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("feature", ["plain", "softcap", "sinks"])
@pytest.mark.parametrize("earlier", [0, 70])
@pytest.mark.parametrize("real", ["1" * 41, "0011101" * 5 + "100", "000"], ids=len)
def test_a_chunk(monkeypatch, device, dtype, feature, earlier, real):
    monkeypatch.setattr(dense, "TILE_QUERIES", 16)
    monkeypatch.setattr(dense, "TILE_KEYS", 12)
    seen = torch.tensor(list(map(int, real))).cumsum(0).tolist()
    q = torch.randn(1, 6, len(real), 32).to(dtype)
    k, v = (torch.randn(1, 2, earlier + seen[-1], dim).to(dtype) for dim in (32, 24))
    sinks = torch.randn(6) if feature == "sinks" else None
    options = AttentionOptions(0.3, 2.0 * (feature == "softcap"), sinks)

    keys, values = k.to(device), v.to(device)
    slabs = zip(*(x[:, :, :earlier].split(32, 2) for x in (keys, values)), strict=True)
    new = (q.to(device), keys[:, :, earlier:], values[:, :, earlier:])
    there = options._replace(sink_logits=sinks if sinks is None else sinks.to(device))
    out = dense.causal_attention(*new, seen, there, slabs if earlier else None).cpu()
    seen = [earlier + n for n in seen]
    exact = masked_attention(q.double(), k.double(), v.double(), seen, options)
    assert_as_accurate(out, exact, masked_attention(q, k, v, seen, options))


@pytest.mark.parametrize("sinks", [None, torch.ones(4)], ids=["plain", "sinks"])
def test_a_padded_first_chunk_keeps_its_gradient(sinks):
    q, k, v = (torch.randn(1, *shape, 16, requires_grad=True) for shape in [(4, 7), (2, 4), (2, 4)])
    inputs = (q, k, v, [0, 1, 2, 2, 3, 4, 4], AttentionOptions(0.3, 0.0, sinks))
    ours, theirs = (
        torch.autograd.grad(attend(*inputs).square().sum(), (q, k, v))
        for attend in (dense.causal_attention, masked_attention)
    )
    torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize(
    ("dtype", "dim", "kernel"),
    [
        (torch.bfloat16, 128, "flash"),
        (torch.float32, 64, "efficient"),
        (torch.half, 576, "efficient"),
    ],
)
def test_cuda_takes_a_fused_kernel_for_a_later_chunk(dtype, dim, kernel):
    """On fake tensors, which check the kernels' arguments and shapes."""
    with FakeTensorMode(), Watch() as watch:
        q, k = (torch.empty(1, heads, 50, dim, dtype=dtype, device="meta") for heads in (8, 2))
        options = AttentionOptions(0.1, 0.0, torch.empty(8, device="meta"))
        out = dense.causal_attention(q, k, k, list(range(1, 51)), options, [(k, k)] * 2)
    assert (out.shape, out.dtype) == (q.shape, dtype)
    assert {x for x in watch.ops if "dot_product" in x or "mm" in x} == {
        f"_scaled_dot_product_{kernel}_attention"
    }


@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt_oss"])
@torch.no_grad()
def test_a_later_chunk_needs_no_memory_for_the_context(monkeypatch, family):
    monkeypatch.setattr(layer, "SLAB_TOKENS", 128)
    model, ids = build(family, max_position_embeddings=4096), torch.tensor([prompt(2040)])
    expected = model(ids).logits[:, 2020:]
    with patch(model, budget=None):
        output = model(ids[:, :2020])
        name = "cache" if "cache" in output else "past_key_values"
        with Watch() as watch:
            assert_logits(model(ids[:, 2020:], **{name: output[name]}).logits, expected)
    assert watch.largest <= 6 * 20 * 128  # The keys alone are 2 x 2040 x 16 numbers.


@pytest.mark.parametrize("by_the_user", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_prompt_is_not_compiled_even_if_its_last_chunk_is_one_token(by_the_user):
    torch.compiler.reset()
    model, text = build(), [prompt(81)]
    options = {"cache_implementation": "static", "prefill_chunk_size": 40}
    patch(model)
    expected = generate(model, text, 8, **options)[1]
    if by_the_user:
        model.forward = torch.compile(model.forward, backend="eager")
    else:  # A prompt cannot compile as one graph.
        options["compile_config"] = CompileConfig(fullgraph=True, backend="eager", mode=None)
        options["compile_config"]._compile_all_devices = True
    assert_logits(generate(model, text, 8, **options)[1], expected)


def test_an_empty_static_cache_gives_its_memory_up_before_ours_is_taken():
    model = build()
    cache = StaticCache(model.config, max_cache_len=128)
    cache.early_initialization(1, 2, 16, torch.float32, "cpu")
    stock, held = list(cache.layers), []
    patch(model)
    model.model.layers[0].register_forward_pre_hook(lambda *_: held.extend(x.keys for x in stock))
    generate(model, [prompt(20)], 1, cache)
    assert held == [None, None]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_the_portable_kernels_leave_a_prompt_to_torch(dtype):
    patch(model := build().to(dtype), budget=None)
    with (
        Cpu("portable").active(),
        mock.patch.object(kernels, "_prefill_attention") as attention,
        mock.patch.object(kernels, "_linear", wraps=kernels._linear) as linear,
    ):
        generate(model, [prompt(70)], 2)
    assert not attention.called
    assert {call.args[0].shape[1] for call in linear.call_args_list} == {1}


@torch.no_grad()
def test_a_later_mla_chunk_on_torchs_kernels(monkeypatch):
    monkeypatch.setattr(dense, "_suits_the_cpu_kernel", lambda *_: False)
    model, text = build("deepseek_v2"), [prompt(70)]
    expected = generate(model, text, 2)[1]
    patch(model, budget=None)
    assert_logits(generate(model, text, 2, prefill_chunk_size=30)[1], expected)
