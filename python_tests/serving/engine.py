"""A toy engine that drives the serving state through several layers, as vLLM does."""

import torch
from emulator import Graph

from sfi_cuda._core.layer import AttentionOptions
from sfi_cuda._core.layout import HeadShape
from sfi_cuda._core.plan import DecodeTokens
from sfi_cuda._local.cache import LocalCache
from sfi_cuda._native import graphs
from sfi_cuda._serving.batch import Batch, Step
from sfi_cuda._serving.pages import bytes_per_token
from sfi_cuda._serving.requests import Entry, Requests
from sfi_cuda._serving.sizes import LayerShape, Sizes
from sfi_cuda._serving.tokens import Tokens

ROWS, PAGES = 4, 32
PLAIN = LayerShape(4, HeadShape(2, 16, torch.float32))
OPTIONS = AttentionOptions(scale=0.25)
BOUNDARIES = torch.arange(8) == 0
SMALL = {"sink": 2, "recent": 20, "budget": 24, "min_fast_steps": 2, "max_fast_steps": 6}


class Text:
    """One request's tokens for each layer: q, k and v, then the result."""

    def __init__(self, prompt, new, pages, layers):
        self.prompt, self.length, self.done, self.pages = prompt, prompt + new, 0, pages
        self.ids, self.layers = torch.randint(8, (self.length,), dtype=torch.int32), layers
        self.qkv = [
            [torch.randn(self.length, *x).to(s.heads.dtype) for x in widths(s)] for s in layers
        ]
        for own, shape in zip(self.qkv, layers, strict=True):
            if shape.source is not None:
                own[1:3] = self.qkv[shape.source][1:3]
            own[3].fill_(torch.nan)

    def results(self):
        return [own[3].float() for own in self.qkv]

    def alone(self, config, device):
        """The results and the statistics of `patch`'s cache, where each layer has its own keys."""
        cache = LocalCache(config, 1, device, depth=len(self.layers))
        mask, outs = torch.ones(1, self.length, dtype=torch.bool, device=device), []
        for end in range(self.prompt, self.length + 1):
            tokens = DecodeTokens(self.ids[end - 1 : end].to(device), BOUNDARIES.to(device))
            step = (
                cache.plan(mask[:, :end], end - 1, [tokens])
                if outs
                else cache.plan_prefill(mask[:, :end])
            )
            cache.begin(step)
            new = [
                [x[None, end - step.tokens : end].transpose(1, 2).to(device) for x in own[:3]]
                for own in self.qkv
            ]
            outs.append([step.attend(n, *own, OPTIONS)[0] for n, own in enumerate(new)])
            cache.commit()
        return [torch.cat(x).float().cpu() for x in zip(*outs, strict=True)], cache.tally.stats()


def widths(shape):
    kv, dim, out = shape.heads.kv_heads, shape.heads.dim, shape.heads.out_dim
    return (shape.q_heads, dim), (kv, dim), (kv, out), (shape.q_heads, out)


class Engine:
    """Odd layers have a block table of their own. With `graph_rows`, it replays what it can."""

    def __init__(self, config, device, layers, slots=ROWS, graph_rows=(), flash=None):
        self.sizes = Sizes(config, tuple(layers), device, ROWS, context=512, chunk=2048)
        self.state, self.device, self.flash = Requests(self.sizes, slots, BOUNDARIES), device, flash
        self.memory, self.inputs = [], []
        for shape in layers:
            size = (PAGES, shape.heads.kv_heads, 128, bytes_per_token(config, shape.heads))
            own = torch.full(size, -1, dtype=torch.int8, device=device)  # NaN in every dtype
            self.memory.append(own if shape.source is None else self.memory[shape.source])
            room = {"dtype": shape.heads.dtype, "device": device}
            self.inputs.append([torch.zeros(2048, *x, **room) for x in widths(shape)])
        self.tables = torch.zeros(2, ROWS, 4, dtype=torch.int32, device=device)
        self.graphs, self.replays = {rows: self.capture(rows) for rows in graph_rows}, 0

    def capture(self, rows):
        batches = [Batch.for_graph(self.state, table[:rows]) for table in self.tables]
        self.forward(batches, rows)  # vLLM warms up first.
        record = graphs.record if self.device.type == "cuda" else Graph.record
        return record(lambda: self.forward(batches, rows), self.device)[0]

    def forward(self, batches, count, depth=None):
        for n, shape in enumerate(self.sizes.layers[:depth]):
            q, k, v, out = (x[:count] for x in self.inputs[n])
            k, v = (k, v) if shape.source is None else (None, None)
            batch = batches[(n if shape.source is None else shape.source) % 2]
            batch.attend(n, self.memory[n], Tokens(q, k, v, out, OPTIONS), self.flash)

    def step(self, counts, fail_after=None):
        entries, first = [], 0
        self.tables.fill_(-1)
        for row, (text, count) in enumerate(counts.items()):
            request = self.state.admit(id(text), text.prompt)
            entries.append(Entry(request, row, first, count, text.done + count))
            self.tables[:, row] = torch.tensor([text.pages, [PAGES - 1 - x for x in text.pages]])
            for inputs, own in zip(self.inputs, text.qkv, strict=True):
                for x, new in zip(inputs, own, strict=True):
                    x[first : first + count] = new[text.done : text.done + count]
            first += count
        ids = torch.cat([t.ids[t.done : t.done + n] for t, n in counts.items()]).to(self.device)
        step = Step(self.state, entries, self.tables[0], ids)
        rows = min((rows for rows in self.graphs if rows >= len(entries)), default=None)
        if rows and step.fits_graph(rows):
            self.graphs[rows]()
            self.replays += 1
        else:
            self.forward([Batch(self.state, step, x) for x in self.tables], first, fail_after)
        if fail_after:
            self.state.release(map(id, counts))
            return
        for (text, count), entry in zip(counts.items(), entries, strict=True):
            for inputs, own in zip(self.inputs, text.qkv, strict=True):
                own[3][text.done : text.done + count] = inputs[3][entry.first :][:count]
            text.done += count
            if text.done == text.length:
                self.state.release([id(text)])

    def finish(self, *texts):
        while left := [text for text in texts if text.done < text.length]:
            self.step({text: max(text.prompt - text.done, 1) for text in left})
