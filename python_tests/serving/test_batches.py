"""A toy engine drives the serving state through several layers. Rows shuffle, prompts come in
chunks, and requests come and go, but each must get what it gets alone from `patch`'s cache."""

import random
from unittest import mock

import pytest
import torch
from tolerances import assert_logits

from sfi_cuda import Config
from sfi_cuda._core.layer import AttentionOptions
from sfi_cuda._core.plan import DecodeTokens
from sfi_cuda._local.cache import LocalCache
from sfi_cuda._serving import requests
from sfi_cuda._serving.batch import Batch, Entry
from sfi_cuda._serving.pages import bytes_per_token
from sfi_cuda._serving.requests import Requests, Shape

LAYERS = 3
SHAPE = Shape(
    LAYERS, q_heads=4, kv_heads=2, dim=16, dtype=torch.float32, slots=3, context=512, chunk=512
)
OPTIONS = AttentionOptions(scale=0.25)
BOUNDARIES = torch.arange(8) == 0
SMALL = {"sink": 2, "recent": 20, "budget": 24, "min_fast_steps": 2, "max_fast_steps": 6}


class Text:
    def __init__(self, prompt, new, pages):
        self.prompt, self.length, self.done, self.pages = prompt, prompt + new, 0, pages
        self.ids = torch.randint(8, (self.length,), dtype=torch.int32)
        self.qkv = [torch.randn(self.length, LAYERS, heads, 16) for heads in (4, 2, 2)]
        self.out = torch.full_like(self.qkv[0], torch.nan)

    def alone(self, config, device):
        cache = LocalCache(config, 1, device, depth=LAYERS)
        mask, outs = torch.ones(1, self.length, dtype=torch.bool, device=device), []
        for end in range(self.prompt, self.length + 1):
            tokens = DecodeTokens(self.ids[end - 1 : end].to(device), BOUNDARIES.to(device))
            step = (
                cache.plan(mask[:, :end], end - 1, [tokens])
                if outs
                else cache.plan_prefill(mask[:, :end])
            )
            qkv = [x[None, end - step.tokens : end].transpose(1, 3).to(device) for x in self.qkv]
            cache.begin(step)
            layers = [step.attend(n, *(x[:, :, n] for x in qkv), OPTIONS)[0] for n in range(LAYERS)]
            cache.commit()
            outs.append(torch.stack(layers, 1))
        return torch.cat(outs).cpu(), cache.tally.stats()


class Engine:
    def __init__(self, config, device):
        self.state, self.device = Requests(config, SHAPE, BOUNDARIES, device), device
        size = bytes_per_token(config, 16, torch.float32) // 4
        self.memory = torch.full((LAYERS, 32, 2, 128, size), torch.nan, device=device)

    def step(self, counts, fail_after=None):
        entries, first = [], 0
        for row, (text, count) in enumerate(counts.items()):
            request = self.state.admit(id(text), text.prompt)
            entries.append(Entry(request, row, first, count, text.done + count))
            first += count
        parts = [[x[t.done : t.done + n] for x in (t.ids, *t.qkv)] for t, n in counts.items()]
        ids, *qkv = (torch.cat(x).to(self.device) for x in zip(*parts, strict=True))
        table = torch.tensor([text.pages for text in counts], device=self.device).int()
        batch, out = Batch(self.state, entries, table, ids), torch.full_like(qkv[0], torch.nan)
        for n in range(fail_after or LAYERS):
            batch.attend(n, self.memory[n], [x[:, n] for x in qkv], out[:, n], OPTIONS)
        if fail_after:
            batch.abort()
            return
        batch.commit()
        for (text, count), part in zip(
            counts.items(), out.split(list(counts.values())), strict=True
        ):
            text.out[text.done : text.done + count] = part
            text.done += count
            if text.done == text.length:
                self.state.release([id(text)])


def serve(device, settings, new):
    config, rng = Config(**SMALL | settings), random.Random(0)
    pages = torch.randperm(32).view(8, 4).tolist()
    texts = [Text(n, new, pages.pop()) for n in (250, 1, 40, 120, 380, 129, 3)]
    engine = Engine(config, device)
    while left := [text for text in texts if text.done < text.length][: SHAPE.slots]:
        chosen = rng.sample(left, rng.randint(max(len(left) - 1, 1), len(left)))
        counts = {t: max(min(t.prompt - t.done, rng.choice([1, 7, 128])), 1) for t in chosen}
        if rng.random() < 0.2:  # A step that fails halfway is repeated.
            engine.step(counts, fail_after=2)
        engine.step(counts)
    outs, stats = zip(*(text.alone(config, device) for text in texts), strict=True)
    assert_logits([text.out for text in texts], list(outs))
    assert not engine.state.running
    ours = engine.state.tally.stats()
    for name in ("slow_steps", "fast_steps", "dense_steps"):
        assert getattr(ours, name) == sum(getattr(x, name) for x in stats)
    assert (ours.fast_steps > 0) == (config.budget is not None)


@pytest.mark.parametrize(
    "settings", [{}, {"pack": False}, {"scout": 0}, {"recent": 130}, {"budget": None}], ids=str
)
@pytest.mark.parametrize("launch", [500, requests.LAUNCH_TOKENS])
def test_each_request_equals_its_solo_run(settings, launch):
    with mock.patch.object(requests, "LAUNCH_TOKENS", launch):
        serve(torch.device("cpu"), settings, 30)


def test_on_cuda(cuda):
    serve(cuda.device, {"pack": False}, 10)


def test_a_prefix_that_a_short_request_is_computing_in_the_same_step():
    config, cpu = Config(**SMALL | {"recent": 200}), torch.device("cpu")
    short, long = Text(130, 0, [3, 4, 5, 6]), Text(400, 20, [3, 7, 8, 9])
    for ours, theirs in zip(long.qkv, short.qkv, strict=True):
        ours[:128] = theirs[:128]
    engine, long.done = Engine(config, cpu), 128
    engine.step({long: 272, short: 130})
    for _ in range(20):
        engine.step({long: 1})
    assert_logits(long.out[128:], long.alone(config, cpu)[0][128:])


@pytest.mark.parametrize("pack", [False, True])
def test_the_reserve_covers_the_selections(pack):
    config, shape, cpu = Config(pack=pack), SHAPE._replace(layers=80, slots=50), torch.device("cpu")
    state = Requests(config, shape, BOUNDARIES, cpu)
    buffers = (state.slots.selection_buffers(n, shape.heads, cpu) for n in range(80))
    held = sum(x.nbytes for layer in buffers for x in layer.values())
    assert held <= shape.reserve(config, cpu) <= 1.2 * held
