"""The owner of one batch's state. Every step and every edit goes through it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import numpy as np
import torch
from torch import Tensor

from sfi_cuda._core.free_memory import require_room
from sfi_cuda._core.layer import SavedSelection
from sfi_cuda._core.plan import DecodeTokens
from sfi_cuda._core.prefill import QueryWindow
from sfi_cuda._core.state import SlotState
from sfi_cuda._core.stats import Tally
from sfi_cuda._local import saved as _saved
from sfi_cuda._local.layers import Layers
from sfi_cuda._local.steps import Decode, DraftSteps, Prefill, Sequences, Step, steps_of
from sfi_cuda._local.table import Ints
from sfi_cuda._local.transcript import PADDING, UNKNOWN, Transcript
from sfi_cuda._lock import LOCK
from sfi_cuda._native.device import ints, mark_static
from sfi_cuda._native.faults import CHANGED_MASK, FULL_CACHE, mark_invalid
from sfi_cuda.config import Config


class _Undo(NamedTuple):
    """What takes one decode step back: the sequences and the layers' selections before it."""

    sequences: Sequences
    selections: dict[int, SavedSelection]


class LocalCache:
    """Holds each row's real tokens from position 0 on: padding never enters the pages.

    Every change is a transaction. It clears `is_whole` first and sets it last, so an interrupt
    anywhere leaves the cache either consistent or refused.

    With a `capacity` it is static: every tensor keeps its shape and its address, and the width is
    on the device too, so that a step can be compiled or captured.
    """

    position: Tensor
    """Only in a static cache: the width."""
    _given: tuple[Config | None, int] = (None, 0)
    """What `configure` was last called with, and the batch size then."""
    _is_loaded = False

    def __init__(
        self,
        config: Config,
        batch: int,
        device: torch.device,
        capacity: int = 0,
        depth: int = 1,
    ) -> None:
        """`depth` is the number of layers."""
        self.capacity, self.is_whole = capacity, True
        self.step: Step | DraftSteps | None = None
        """The step that is running."""
        self._state = SlotState(config, batch, device, Tally(device, depth))
        self.layers = Layers(self._state, depth, capacity > 0)
        self._undo: list[_Undo] = []
        with torch.inference_mode(False):
            mask = torch.zeros(batch, capacity, dtype=torch.bool, device=device)
            seq_lens, prompt_tokens = (mask.new_zeros(batch, dtype=torch.int32) for _ in range(2))
            self.transcript = Transcript(mask.new_full(mask.shape, UNKNOWN, dtype=torch.long), {})
            self._hold(mask, seq_lens, QueryWindow(prompt_tokens, {}), 0)

    @property
    def config(self) -> Config:
        return self._state.config

    @property
    def tally(self) -> Tally:
        return self._state.tally

    @property
    def batch(self) -> int:
        return self._mask.shape[0]

    @property
    def width(self) -> int:
        return int(self.position) if self.capacity else self._mask.shape[1]

    @property
    def mask(self) -> Tensor:
        """[batch, width], False at padding."""
        return self._mask[:, : self.width] if self.capacity else self._mask

    @property
    def ids(self) -> Tensor:
        """[batch, width]. `transcript` has the ids that stand for padding and unknown tokens."""
        return self._ids_to(self.width).masked_fill(~self.mask, PADDING)

    def note_ids(self, ids: Tensor | None, count: int) -> None:
        """Those of a step's new tokens. Like the tokens, they count only once it commits."""
        held = self.transcript.ids
        ids = held.new_full((len(held), count), UNKNOWN) if ids is None else ids.to(held)
        if self.capacity:
            columns = self.position + torch.arange(count, device=held.device)
            held.index_copy_(1, columns.clamp(max=self.capacity - 1), ids)
        else:
            # Not `_replace`, of which torch 2.11's compiler makes a tuple that is too short.
            held = torch.cat([self._ids_to(self.width), ids], 1)
            self.transcript = Transcript(held, *self.transcript[1:])

    def forget_ids(self) -> None:
        held = self.transcript.ids
        held = held.fill_(UNKNOWN) if self.capacity else held[:, :0]
        self.transcript = self.transcript._replace(ids=held)

    def require_whole(self) -> None:
        if self.step is not None:
            raise ValueError("the cache cannot be read or changed while a forward pass uses it")
        if not self.is_whole:
            raise ValueError(
                "a change to the cache was interrupted halfway, or a step failed that its linear "
                "or static sliding-window layers cannot take back: reset the cache"
            )

    def require_capacity(self, width: int) -> None:
        if 0 < self.capacity < width:
            raise ValueError(
                f"the input needs {width} tokens, but the StaticCache holds {self.capacity}: give "
                "it a larger max_cache_len"
            )

    def follows(self, config: Config) -> bool:
        return self._given[0] is config and self._given[1] == self.batch

    def configure(self, config: Config, too_wide: set[int], cuda_channels: int | None) -> None:
        """`too_wide` are the layers that fp8 cannot hold. A loaded cache keeps its threshold."""
        if self.follows(config):
            return
        old = self.config
        new = config.on_cuda(cuda_channels, self.batch) if cuda_channels else config
        is_alike = _saved.selection_settings(old) == _saved.selection_settings(new)
        if is_alike and self._is_loaded:
            new = replace(new, dense_until=old.dense_until)
        if not (is_alike and old.dense_limit == new.dense_limit):
            self._forget()
            self._state.drop_selections()
        self.layers.too_wide |= too_wide
        self.layers.invalidate()
        self._state.config, self._given = new, (config, self.batch)

    def count_into(self, tally: Tally) -> None:
        """Makes later steps add to another cache's statistics."""
        self._state.tally = tally

    def plan_prefill(self, mask: Tensor) -> Prefill:
        """`mask` covers the cached tokens and the new ones."""
        before = self._prepare(mask, is_prompt=True)
        return Prefill(self.config, self.layers, before, mask)

    def plan(
        self,
        mask: Tensor,
        prompt_end: int,
        tokens: list[DecodeTokens | None],
        faults: Tensor | None = None,
        later: int = 0,
        selects: bool = True,
    ) -> Step | DraftSteps:
        """New columns below `prompt_end` are a prefill. Each later one is a decode step."""
        config, end = self.config, mask.shape[1]
        before = self._prepare(mask, prompt_end > self.width)
        if faults is not None:
            before = before._replace(seq_lens=mark_invalid(before.seq_lens, faults))
        steps: list[Step] = []
        if prompt_end > before.mask.shape[1]:
            steps.append(Prefill(config, self.layers, before, mask[:, :prompt_end], later, selects))
        for column, ids in enumerate(tokens, prompt_end):
            so_far = mask if column + 1 == end else mask[:, : column + 1]
            before = steps[-1].after if steps else before
            steps.append(Decode(config, self.layers, before, so_far, mask[:, column], ids))
        return steps[0] if len(steps) == 1 else DraftSteps(self.layers, steps)

    def reserve(self, mask: Tensor) -> None:
        """Makes room for a decode step, which may move the buffers."""
        self._prepare(mask, is_prompt=False)

    def plan_ahead(self, frozen: Decode, mask: Tensor, tokens: DecodeTokens | None) -> None:
        """Prepares a recorded step to run before `plan` and `begin`. It may never be committed."""
        slots = self.layers.slots
        frozen.plan.advance(self._seq_lens, self._fast_left(), mask[:, -1], slots, tokens)
        self._state.abort(frozen.plan)  # The rows that it marks are slow in the plan anyway.

    def plan_static(self, mask: Tensor, tokens: DecodeTokens | None) -> Decode:
        """A decode step in tensor operations only. `mask` is [batch, capacity]."""
        column = self.position.clamp(max=self.capacity - 1)[None]
        new = mask.index_select(1, column)
        changed = (mask != self._mask.index_copy(1, column, new)).any(1)
        faults = torch.where(self.position >= self.capacity, FULL_CACHE, changed * CHANGED_MASK)
        seq_lens = mark_invalid(self._seq_lens, faults.int())
        if torch.compiler.is_compiling():
            seq_lens = _begin_step(seq_lens, self.position)
        before = Sequences(self._mask, seq_lens, self._fast_left(), self._window)
        return Decode(self.config, self.layers, before, mask, new[:, 0], tokens)

    def begin(self, step: Step | DraftSteps) -> None:
        self.is_whole, self.step, self._undo = False, step, []

    def commit(self) -> None:
        """The one point at which a step's tokens become part of the sequences."""
        running, self.step = self.step, None
        assert running is not None
        undo, lengths = [], self._seq_lens
        for step in steps_of(running):
            if isinstance(step, Prefill):
                self.tally.reset()
            elif isinstance(running, DraftSteps):
                # A static cache changes these in place.
                window = QueryWindow(self._window.prompt_tokens.clone(), self._window.queries)
                before = Sequences(
                    self.mask.clone(), self._seq_lens.clone(), self._fast_left().clone(), window
                )
                undo.append(_Undo(before, running.replaced.get(step, {})))
            self._state.commit(step.plan)
            if isinstance(step, Decode) and not torch.compiler.is_compiling():
                self.tally.runs[step.eager_reason] += self.batch
            self._advance(step.after.mask, step.after.seq_lens, step.after.window, step.tokens)
        self._undo = undo
        if isinstance(running, Prefill):
            self.layers.share_equal_pages(lengths, self._seq_lens)
        if not (torch.is_grad_enabled() or self.capacity):
            self.layers.history = None  # A stock cache loses its gradient here too.
        self.layers.end_step(is_committed=True)
        self.is_whole = True

    def abort(self, unpaged_are_intact: bool) -> None:
        """Ends a failed step. If it has changed unpaged layers for good, the cache is refused."""
        running, self.step = self.step, None
        assert running is not None
        for step in steps_of(running):
            self._state.abort(step.plan)
        self.layers.end_step(is_committed=False)
        self.is_whole = unpaged_are_intact

    def crop(self, width: int, edit_unpaged: Callable[[], None] = lambda: None) -> None:
        """`edit_unpaged` does the same to the caller's own layers, first and in one transaction."""
        self.require_whole()
        self.is_whole = False
        edit_unpaged()
        if width >= self.width:
            self.is_whole = True
            return
        undone = [undo for undo in self._undo if undo.sequences.mask.shape[1] >= width]
        with LOCK:
            if undone and undone[0].sequences.mask.shape[1] == width:
                self._take_back(undone)
            else:
                self._shorten(width)
            self.transcript = self.transcript.up_to(width)
            self.layers.cropped()
        self.is_whole = True
        self._settle_static()

    def reset(self, edit_unpaged: Callable[[], None] = lambda: None) -> None:
        """Empties a static cache in place, so that a compiled step goes on using its tensors."""
        self.is_whole, self.step = False, None
        edit_unpaged()
        self.layers.history = None
        self._shorten(0)
        self.transcript = self.transcript.up_to(0)
        self.layers.cropped()
        self.is_whole = True

    def take_rows(self, rows: Tensor, edit_unpaged: Callable[[], None] = lambda: None) -> None:
        """Keeps these rows, in this order. They may repeat."""
        self.require_whole()
        taken = np.array(torch.arange(self.batch, device="cpu")[rows.cpu()].flatten().tolist())
        if not len(taken):
            raise ValueError("the indices select no row of the cache")
        self._require_room_for(len(taken) - self.batch)
        self.is_whole = False
        edit_unpaged()
        with LOCK:
            if len(taken) == self.batch:
                self.layers.move_rows(taken)
                self._copy_sequences(self, taken)
            else:
                self._copy_rows(self, taken, self.tally)
        self.is_whole = True
        self._settle_static()

    def branch(self, rows: list[int], mask: Tensor) -> LocalCache:
        """A copy of these rows' first tokens, as many as `mask` shows and padded as it says.

        It shares their pages, and has no selection. The cache must be one that grows.
        """
        self.require_whole()
        new = LocalCache(self.config, len(rows), self._mask.device, depth=self.layers.depth)
        new.tally.layers, taken, mask = self.tally.layers, np.array(rows), mask.to(self._mask)
        seq_lens = mask.sum(1, dtype=torch.int32)
        with LOCK:
            new._state = self._state.take_slots(self.layers.slots_of(taken), new.tally, False)
            new.layers = self.layers.take_rows(new._state, taken, np.array(seq_lens.tolist()))
        new._advance(mask.clone(), seq_lens, new._window, 0)
        transcript, real = self.transcript.take_rows(rows), self._mask[rows]
        tokens = self.ids[rows][real & (real.cumsum(1) <= seq_lens[:, None])]
        ids = tokens.new_full(mask.shape, PADDING).masked_scatter(mask, tokens)
        new.transcript = transcript._replace(ids=ids).up_to(mask.shape[1])
        return new

    def unshare(self) -> None:
        """Gives each row pages of its own, as rows of different prompts have."""
        self.require_whole()
        self.layers.reserve(
            self.capacity or self.width, self._seq_lens, self.mask, is_prompt=True, shares=False
        )
        self.layers.end_step(is_committed=True)

    def read(self, number: int) -> tuple[Tensor, Tensor] | None:
        """A copy of a layer's K and V, shaped as a stock cache's, with zeros at padding."""
        if self.step is None:
            self.require_whole()
        with LOCK:
            return self.layers.read(number, self._mask, self._seq_lens)

    def __deepcopy__(self, memo: dict[int, Any]) -> LocalCache:
        """During a forward pass, it copies the cache as it was before that pass."""
        if self.step is None:
            self.require_whole()
        self._require_room_for(self.batch)
        new, device = object.__new__(LocalCache), self._mask.device
        new.capacity, new.is_whole, new.step = self.capacity, True, None
        new._given, new._is_loaded = self._given, self._is_loaded
        with LOCK:
            new._copy_rows(self, np.arange(self.batch), Tally(device, self.tally.layers))
        for step in [] if self.step is None else steps_of(self.step):
            if (schedule := step.plan.schedule) is not None:  # Its selections may be half new.
                new._state.set_fast_left(new._fast_left().masked_fill(schedule.slow, 0))
        new._settle_static()
        return new

    def __getstate__(self) -> _saved.Stored:
        """Pickles hold this class's path, so it must stay importable from here."""
        self.require_whole()
        sequences = Sequences(self.mask, self._seq_lens, self._fast_left(), self._window)
        with LOCK:
            transcript = self.transcript._replace(ids=self.ids)
            return _saved.store(self.config, self.capacity, sequences, self.layers, transcript)

    def __setstate__(self, stored: _saved.Stored) -> None:
        config, self.capacity, depth, (mask, seq_lens, fast_left, window) = _saved.outline(stored)
        LocalCache.__init__(self, config, len(mask), mask.device, self.capacity, depth)
        with torch.inference_mode(False):
            transcript = _saved.transcript_of(stored)
            self.note_ids(transcript.ids, transcript.ids.shape[1])
            self.transcript = transcript._replace(ids=self.transcript.ids)
            self._advance(mask.clone(), seq_lens.clone(), window, mask.shape[1])
        _saved.fill(
            stored, self.layers, self.capacity or self.width, mask, self._seq_lens, fast_left
        )
        self._state.set_fast_left(fast_left)
        self._is_loaded = True

    def _ids_to(self, width: int) -> Tensor:
        held = self.transcript.ids
        missing = width - held.shape[1]
        if missing <= 0:
            return held[:, :width] if missing else held
        return torch.nn.functional.pad(held, (0, missing), value=UNKNOWN)

    def _fast_left(self) -> Tensor:
        return self._state.fast_left(self.layers.slots)

    def _prepare(self, mask: Tensor, is_prompt: bool) -> Sequences:
        self.require_whole()
        self.layers.reserve(self.capacity or mask.shape[1], self._seq_lens, mask, is_prompt)
        return Sequences(self.mask, self._seq_lens, self._fast_left(), self._window)

    def _settle_static(self) -> None:
        """A compiled step cannot do this for itself."""
        if self.capacity and self.layers.by_number:
            self.layers.reserve(self.capacity, self._seq_lens, self.mask)

    def _require_room_for(self, rows: int) -> None:
        """A new row has a selection and soon a page of its own, and in a static cache all pages."""
        pages = self.layers.table.shape[1] if self.capacity else 1
        each = pages * self.layers.lease.page_bytes() + self._state.slot_bytes()
        require_room(rows * each, self._mask.device)

    def _hold(self, mask: Tensor, seq_lens: Tensor, window: QueryWindow, width: int) -> None:
        self._mask, self._seq_lens, self._window = mask, seq_lens, window
        if self.capacity:
            self.position = torch.tensor(width, device=mask.device)
            for tensor in (
                mask,
                seq_lens,
                window.prompt_tokens,
                self.position,
                self.transcript.ids,
            ):
                mark_static(tensor)
            _static_caches[self.position.device, self.position.data_ptr()] = self

    def _advance(self, mask: Tensor, seq_lens: Tensor, window: QueryWindow, tokens: int) -> None:
        if not self.capacity:
            self._mask, self._seq_lens, self._window = mask, seq_lens, window
            return
        self._mask.copy_(torch.nn.functional.pad(mask, (0, self.capacity - mask.shape[1])))
        self._seq_lens.copy_(seq_lens)
        self._window.prompt_tokens.copy_(window.prompt_tokens)
        if window.queries is not self._window.queries:
            self._window = QueryWindow(self._window.prompt_tokens, window.queries)
        self.position.add_(tokens)

    def _forget(self) -> None:
        self._undo = []
        self._state.forget()
        window = QueryWindow(torch.zeros_like(self._seq_lens), {})
        self._advance(self._mask, self._seq_lens, window, 0)

    def _shorten(self, width: int) -> None:
        mask = self._mask[:, :width]
        seq_lens = mask.sum(1, dtype=torch.int32)
        if width:  # A row that a step refused has a wrong mask, so it stays refused.
            seq_lens = torch.where(self._seq_lens < 0, self._seq_lens, seq_lens)
        self._advance(mask, seq_lens, self._window, width - self.width)
        self._forget()

    def _take_back(self, undone: list[_Undo]) -> None:
        mask, seq_lens, fast_left, window = undone[0].sequences
        earliest = {n: old for undo in reversed(undone) for n, old in undo.selections.items()}
        for number, saved in earliest.items():
            self.layers.restore_selection(number, saved, seq_lens, fast_left > 0)
        self._state.set_fast_left(fast_left, self.layers.slots)
        self._advance(mask, seq_lens, window, mask.shape[1] - self.width)
        self._undo = self._undo[: -len(undone)]

    def _copy_rows(self, source: LocalCache, rows: Ints, tally: Tally) -> None:
        self._state = source._state.take_slots(source.layers.slots_of(rows), tally)
        self.layers = source.layers.take_rows(self._state, rows)
        self._copy_sequences(source, rows)

    def _copy_sequences(self, source: LocalCache, taken: Ints) -> None:
        width, window, self._undo = source.width, source._window, []
        rows = ints(taken.tolist(), source._mask)
        queries = {number: x[rows.to(x.device)] for number, x in window.queries.items()}
        with torch.inference_mode(False):
            window = QueryWindow(window.prompt_tokens[rows], queries)
            self.transcript = source.transcript.take_rows(taken.tolist())
            self._hold(source._mask[rows], source._seq_lens[rows], window, width)


_static_caches: WeakValueDictionary[object, LocalCache] = WeakValueDictionary()


@torch.library.custom_op("sfi_cuda::_begin_step", mutates_args=())
def _begin_step(seq_lens: Tensor, position: Tensor) -> Tensor:
    """Clears `is_whole` while a compiled step runs. Only a step that ends sets it again.

    The lengths pass through it, so that it runs before anything is stored.
    """
    if (cache := _static_caches.get((position.device, position.data_ptr()))) is not None:
        cache.is_whole = False
    return seq_lens.clone()


_begin_step.register_fake(lambda seq_lens, position: torch.empty_like(seq_lens))
