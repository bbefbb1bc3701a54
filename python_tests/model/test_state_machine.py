"""Any order of the things that a user can do to a cache.

With a covering budget the patched model must equal the stock model, which gets the same calls. With
a small one, each row must equal the oracle, which sees only that row's tokens. With fp8, a
cache must equal one that never shares a page and is never saved.
"""

import contextlib
import copy
import io
import tempfile
from collections import Counter
from pathlib import Path

import pytest
import torch
from hypothesis import Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    precondition,
    rule,
    run_state_machine_as_test,
)
from oracle import Oracle, cache_name
from tiny import BOUNDARIES, SCOUTING, VOCABULARY, build, interrupt_at, patch, watching
from tolerances import assert_logits
from transformers import DynamicCache

import sfi_cuda
from sfi_cuda.integrations.transformers.cache.paged import find_state

WORDS = st.integers(0, 2**16)
PATTERN = ["sliding_attention", "full_attention"] * 2


class Stock:
    def __init__(self, model, batch):
        self.model, self.cache = model, new_cache(model)

    def feed(self, ids, mask, picks):
        return forward(self.model, self.cache, ids, mask)[:, -1]

    def edit(self, name, *args):
        edit_cache(self.cache, name, *args)


class Unshared(Stock):
    def edit(self, name, *args):
        super().edit(name, *args)
        if name == "reorder" and (found := find_state(self.cache)):
            found.kv.unshare()


class Row:
    """One sequence in the oracle."""

    def __init__(self, model):
        self.oracle, self.prompt = Oracle(model, SCOUTING, BOUNDARIES), []
        self.oracle.cache = DynamicCache()  # It keeps every token, so any crop works.

    def feed(self, tokens, columns, prefill, picks):
        self.oracle.columns, self.oracle.picks = columns, picks
        if not prefill:
            self.prompt = []
            return self.oracle.feed(tokens)
        # A prompt that comes in chunks selects as it would in one piece.
        self.oracle.cache.crop(-len(self.prompt)) if self.prompt else None
        self.prompt = self.prompt + tokens
        return self.oracle.feed(self.prompt, prefill=True)

    def forget(self):
        self.oracle.kept, self.prompt = {}, []


class Oracles:
    def __init__(self, model, batch):
        self.rows, self.mask = [Row(model) for _ in range(batch)], torch.zeros(batch, 0)

    def feed(self, ids, mask, picks):
        self.mask, logits = mask, torch.full((len(ids), VOCABULARY), torch.nan)
        for b, row in enumerate(self.rows):
            if tokens := ids[b][mask[b, -ids.shape[1] :] > 0].tolist():
                logits[b] = row.feed(tokens, mask[b].nonzero()[:, 0], ids.shape[1] > 1, picks)
        return logits

    def edit(self, name, *args):
        if name == "reorder":
            rows = [self.rows[b] for b in args[0]]
            self.rows = [copy.deepcopy(x, {id(x.oracle.model): x.oracle.model}) for x in rows]
            self.mask = self.mask[args[0]]
        elif name == "assign" or args[0]:
            for row, mask in zip(self.rows, self.mask, strict=True):
                own = args if name == "assign" else [int(mask[-args[0] :].sum())]
                if own[0] or name == "assign":
                    edit_cache(row.oracle.cache, name, *own)
                row.forget()
            self.mask = self.mask if name == "assign" else self.mask[:, : -args[0]]


def new_cache(model):
    cache = DynamicCache(config=model.config)
    cache.activate_past_recording()  # Sliding windows can then take back their last pass.
    return cache


@torch.no_grad()
def forward(model, cache, ids, mask):
    positions = (mask.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :]
    return model(ids, attention_mask=mask, position_ids=positions, **{cache_name(): cache}).logits


def edit_cache(cache, name, *args):
    if name == "crop":
        cache.crop(-args[0])
    elif name == "reorder":
        cache.reorder_cache(torch.tensor(args[0]))
    else:
        layer, part = cache.layers[args[0]], args[1]
        setattr(layer, part, getattr(layer, part) * 0.9)


class Machine(RuleBasedStateMachine):
    def __init__(self, stock, patched, reference, seen):
        super().__init__()
        self.stock, self.model, self.kind, self.seen = stock, patched, reference, seen
        self.has_windows = stock.config.model_type != "llama"
        self.others = []  # Copies that stay alive, and so keep their pages.

    @initialize(lengths=st.lists(st.integers(30, 290), min_size=1, max_size=3), words=WORDS)
    def start(self, lengths, words):
        self.cache, self.reference = new_cache(self.model), self.kind(self.stock, len(lengths))
        self.mask = torch.zeros(len(lengths), 0, dtype=torch.long)
        self.run_pass(lengths, max(lengths), words)

    @rule(steps=st.integers(1, 6), words=WORDS)
    def decode(self, steps, words):
        for step in range(steps):
            self.run_pass([1] * len(self.mask), 1, words + step)

    @rule(live=st.lists(st.integers(0, 1), min_size=3, max_size=3), words=WORDS)
    def decode_with_masked_rows(self, live, words):
        self.run_pass(live[: len(self.mask)], 1, words)

    @rule(
        counts=st.lists(st.integers(0, 24), min_size=3, max_size=3),
        cropped=st.sampled_from([0, 0, 1, 2]),
        words=WORDS,
    )
    def prompt(self, counts, cropped, words):
        self.run_pass(counts[: len(self.mask)], max(*counts, 2), words, cropped=cropped)

    @precondition(lambda self: self.kind is not Unshared)  # A repeated step may be a slow one.
    @rule(width=st.sampled_from([1, 1, 5]), when=st.floats(0, 1), words=WORDS)
    def interrupt(self, width, when, words):
        self.run_pass([width] * len(self.mask), width, words, when=when)

    @precondition(lambda self: not self.has_windows)
    @rule(count=st.integers(1, 60))
    def crop(self, count):
        shortest_prompt = int(self.mask.argmax(1).max()) + 1
        self.edit("crop", min(count, self.mask.shape[1] - shortest_prompt))

    @rule(rows=st.lists(st.integers(0, 5), min_size=1, max_size=3))
    def reorder(self, rows):
        self.edit("reorder", [row % len(self.mask) for row in rows])

    @rule(layer=st.sampled_from([1, 3]), part=st.sampled_from(["keys", "values"]))
    def assign(self, layer, part):
        self.edit("assign", layer, part)

    @rule(go_on_with_copy=st.booleans(), words=WORDS)
    def copy(self, go_on_with_copy, words):
        other = copy.deepcopy(self.cache)
        if go_on_with_copy:
            self.cache, other = other, self.cache
        if not self.has_windows:  # It then writes into a page that both have held.
            other.crop(-(self.mask.shape[1] // 2))
        ids, mask = self.inputs([3] * len(self.mask), 3, words)
        forward(
            self.model, other, ids, torch.cat([mask[:, : other.get_seq_length()], mask[:, -3:]], 1)
        )
        self.others = [*self.others[-1:], other]

    @rule(as_pickle=st.booleans())
    def save_and_load(self, as_pickle):
        if as_pickle:
            torch.save(self.cache, file := io.BytesIO())
            self.cache = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
        elif find_state(self.cache):
            with tempfile.TemporaryDirectory() as folder:
                sfi_cuda.save_cache(self.model, self.cache, Path(folder, "cache"))
                self.cache = sfi_cuda.load_cache(self.model, Path(folder, "cache"))
            self.cache.activate_past_recording()
            self.seen["loaded"] += 1

    def edit(self, name, *args):
        edit_cache(self.cache, name, *args)
        self.reference.edit(name, *args)
        if name == "crop":
            self.mask = self.mask[:, : self.mask.shape[1] - args[0]]
        elif name == "reorder":
            self.mask = self.mask[args[0]]

    def inputs(self, counts, width, words):
        random = torch.Generator().manual_seed(words)
        ids = torch.randint(1, VOCABULARY, (len(counts), width), generator=random)
        new = torch.arange(width, 0, -1) <= torch.tensor(counts)[:, None]
        return ids, torch.cat([self.mask, new.long()], 1)

    def run_pass(self, counts, width, words, cropped=0, when=None):
        ids, mask = self.inputs(counts, width, words)
        with watching(self.model) as picks:
            logits = (
                forward(self.model, self.cache, ids, mask)
                if when is None
                else self.interrupted(ids, mask, when)
            )
        self.seen["fast"] += len(picks)
        self.seen["shared"] += find_state(self.cache).kv.layers.lease.shares_pages()
        expected, live = self.reference.feed(ids, mask, picks), mask[:, -1] > 0
        if logits is not None:
            assert_logits(logits[live, -1], expected[live])
        self.mask = mask
        self.edit("crop", cropped)

    def interrupted(self, ids, mask, when):
        """Interrupts a pass at a share of its lines. Returns no logits if its tokens are kept."""
        before = copy.deepcopy(self.cache)
        twin = copy.deepcopy(before)
        with interrupt_at(None) as lines:
            forward(self.model, twin, ids, mask)
        with contextlib.suppress(KeyboardInterrupt), interrupt_at(int(when * len(lines))):
            forward(self.model, self.cache, ids, mask)
        try:
            copy.deepcopy(self.cache)
        except ValueError:
            with pytest.raises(ValueError, match="reset the cache"):
                forward(self.model, self.cache, ids, mask)
            self.cache = before
        (length,) = {int(layer.get_seq_length()) for layer in self.cache.layers}
        self.seen["repeated"] += length < mask.shape[1]
        return forward(self.model, self.cache, ids, mask) if length < mask.shape[1] else None


@pytest.mark.parametrize("reference", [Stock, Oracles, Unshared])
@pytest.mark.parametrize("family", ["gemma3_text", "llama"])
def test_any_order_of_calls(family, reference):
    layers = {"layer_types": PATTERN} if family == "gemma3_text" else {}
    stock, seen = build(family, num_hidden_layers=4, **layers), Counter()
    patched = stock if reference is Unshared else copy.deepcopy(stock)
    dtype = "fp8" if reference is Unshared else None
    patch(patched, sfi_cuda.Config() if reference is Stock else SCOUTING, cache_dtype=dtype)
    wanted = {"shared", "loaded", "repeated", "fast"}
    wanted -= {Unshared: {"repeated"}, Stock: {"fast"}}.get(reference, set())
    # Hypothesis also draws constants from the imported modules, so a seed alone does not fix what
    # a run covers. Further runs make up for one that misses a case.
    for number in range(6):
        run_state_machine_as_test(
            seed(number)(lambda: Machine(stock, patched, reference, seen)),
            settings=settings(max_examples=12, stateful_step_count=16, phases=[Phase.generate]),
        )
        if set(+seen) >= wanted:
            break
    assert set(+seen) == wanted
