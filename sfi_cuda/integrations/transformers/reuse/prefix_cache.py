"""Keeps the rows of earlier `generate` calls, so that a later one starts from its best match."""

from __future__ import annotations

import heapq
import threading
from bisect import bisect
from collections.abc import Iterator
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from sfi_cuda._core.layout import PAGE_SIZE, pages_for
from sfi_cuda._local.cache import LocalCache
from sfi_cuda._local.table import named_pages
from sfi_cuda._local.transcript import UNKNOWN, Checkpoint, least_useful
from sfi_cuda.integrations.transformers.passes import Setup
from sfi_cuda.integrations.transformers.reuse import checkpoints
from sfi_cuda.integrations.transformers.reuse.media import Media
from sfi_cuda.integrations.transformers.reuse.rewind import Prompt
from sfi_cuda.integrations.transformers.shortcuts import rotates_alike

_ID = np.dtype(np.int32)


@dataclass(eq=False)
class _Entry:
    kv: LocalCache
    """One row without padding. The state of its unpaged layers is its last checkpoint."""
    ids: bytes
    batch_length: int
    """Of the longest row in its batch, on which the rotary embedding may depend."""


class Match(NamedTuple):
    kv: LocalCache
    state: Checkpoint
    common: int
    """The columns that were equal. `kv` has fewer if it had to go back to a checkpoint."""


class PrefixCache:
    """Entries share their pages with each other and with the calls that start from them."""

    def __init__(self, tokens: int, model_config: Any, setup: Setup, media: Media) -> None:
        self._tokens, self._model_config = tokens, model_config
        self._setup, self._media = setup, media
        self._entries: list[_Entry] = []
        """The least recently used comes first."""
        self._key: object = None
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return PrefixCache, (self._tokens, self._model_config, self._setup, self._media)

    def find(self, key: object, prompt: Prompt, most: int) -> Match | None:
        """`key` is equal to an earlier one only if the model computes the same."""
        on_host = prompt._replace(ids=prompt.ids.cpu(), mask=prompt.mask.cpu())
        pairs = zip(on_host.ids, on_host.mask, strict=True)
        rows = [(_packed(ids[real]), int((~real).sum())) for ids, real in pairs]
        with self._lock:
            if key != self._key:
                self._key, self._entries = key, []
            best, entry = (0, Checkpoint({}, []), 0), None
            for bound, candidate in self._closest_first(rows[0][0]):
                if min(bound + rows[0][1], most) <= best[0]:
                    break
                common = min(most, *(pad + _shared(candidate.ids, ids) for ids, pad in rows))
                if (reach := self._reach(candidate, on_host, common))[::2] > best[::2]:
                    best, entry = reach, candidate
            if entry is None or not all(map(self._is_usable, on_host.mask)):
                return None
            self._entries.append(self._entries.pop(self._entries.index(entry)))
            width, state, common = best
            kv = entry.kv.branch([0] * len(rows), prompt.mask[:, :width])
        if not prompt.media:
            kv.transcript = kv.transcript._replace(media="", shifts=None)
        return Match(kv, state._replace(rows=state.rows * len(rows)), common)

    def last_resorts(self, width: int) -> set[int]:
        """A prompt that may not fit needs earlier checkpoints, whose own size is not yet known."""
        fits = width <= self._tokens // 2
        return set() if fits else {self._tokens * eighths // 8 for eighths in (4, 7)}

    def keep(self, key: object, kv: LocalCache, layers: list[Any]) -> None:
        unpaged, mask = checkpoints.unpaged_tensors(layers, kv.width), kv.mask.cpu()
        with self._lock:
            if key != self._key:
                return
            for row in (n for n in range(kv.batch) if self._is_usable(mask[n])):
                held = kv.transcript.take_rows([row]).checkpoints
                own = {width: _alone(x) for width, x in held.items()}
                if unpaged:
                    own[kv.width] = checkpoints.checkpoint_of(unpaged, slice(row, row + 1))
                self._add(kv, row, mask.sum(1).tolist(), own)
            self._evict()
            # An entry leaves a pool that has become too large. If one stays, so do the others.
            for pool in self._pools():
                if all(entry.kv.layers.shrink(2 * pages_for(self._tokens)) for entry in pool):
                    self._evict()  # They share no pages any more.

    def _is_usable(self, real: Tensor) -> bool:
        """Whether a row with this padding has the keys that it would have without."""
        return bool(real.all() or (self._setup.allows_padding and (real[1:] >= real[:-1]).all()))

    def _closest_first(self, ids: bytes) -> Iterator[tuple[int, _Entry]]:
        """Each with its common prefix, which shrinks to both sides of `ids` in sorted order."""
        entries = sorted(self._entries, key=attrgetter("ids"))
        place = bisect(entries, ids, key=attrgetter("ids"))
        sides = (entries[:place][::-1], entries[place:])
        matches = [((_shared(x.ids, ids), x) for x in side) for side in sides]
        return heapq.merge(*matches, key=lambda match: -match[0])

    def _reach(self, entry: _Entry, prompt: Prompt, common: int) -> tuple[int, Checkpoint, int]:
        """The width that all rows can start from, the state there, and the common width."""
        transcript, (ids, mask, media), nothing = entry.kv.transcript, prompt, Checkpoint({}, [])
        if media or transcript.media:
            places = self._media.places(ids)
            if media != transcript.media or places[:, common:].any():
                common = 0 if media or places.any() else common
        if not rotates_alike(self._model_config, entry.batch_length, int(mask.sum(1).max())):
            common = 0
        if not transcript.checkpoints:
            return common, nothing, common
        width, state = checkpoints.nearest(transcript.checkpoints, common)
        if media and self._media.places(ids)[:, width:].any():
            return 0, nothing, 0
        return width, state, common

    def _add(
        self, kv: LocalCache, row: int, lengths: list[int], held: dict[int, Checkpoint]
    ) -> None:
        """Of a row that is too large, it keeps the start."""
        room, page = pages_for(self._tokens), kv.layers.lease.page_bytes()
        length, is_hybrid = min(lengths[row], room * PAGE_SIZE), bool(held)
        held = {width: x for width, x in held.items() if width <= length}
        while held:
            length = max(held)
            if pages_for(length) + sum(x.nbytes for x in held.values()) / page <= room:
                break
            del held[least_useful(sorted(held))]
        if not length or (is_hybrid and not held):
            return
        own = kv.branch([row], kv.mask.new_ones(1, length))
        own.transcript = own.transcript._replace(checkpoints=held)
        if (own.ids == UNKNOWN).any():
            return
        new = _Entry(own, _packed(own.ids[0]), max(lengths))
        self._entries = [*(old for old in self._entries if not _covers(new, old)), new]

    def _pools(self) -> list[list[_Entry]]:
        """The entries, grouped by the pool that has their pages."""
        pools: dict[int, list[_Entry]] = {}
        for entry in self._entries:
            pools.setdefault(id(entry.kv.layers.lease.layers), []).append(entry)
        return list(pools.values())

    def _evict(self) -> None:
        """A checkpoint counts as the pages that would be as large."""
        while self._entries:
            tables = ([x.kv.layers.lease.table for x in pool] for pool in self._pools())
            held = (x for entry in self._entries for x in entry.kv.transcript.checkpoints.values())
            size = sum(x.nbytes for x in {id(x.tensors): x for x in held}.values())
            pages = size / self._entries[0].kv.layers.lease.page_bytes()
            if pages + sum(len(named_pages(*x)) for x in tables) <= pages_for(self._tokens):
                return
            del self._entries[0]


def _packed(ids: Tensor) -> bytes:
    return bytes(ids.cpu().numpy().astype(_ID).tobytes())


def _shared(one: bytes, other: bytes) -> int:
    """The number of tokens before the first that differs."""
    count = min(len(one), len(other)) // _ID.itemsize
    differs = np.frombuffer(one, _ID, count) != np.frombuffer(other, _ID, count)
    return int(differs.argmax()) if differs.any() else count


def _covers(new: _Entry, old: _Entry) -> bool:
    if not new.ids.startswith(old.ids):
        return False
    ours, theirs = new.kv.transcript, old.kv.transcript
    return ours.media == theirs.media and theirs.checkpoints.keys() <= ours.checkpoints.keys()


def _alone(checkpoint: Checkpoint) -> Checkpoint:
    """It has one row, but its tensors may still hold the rest of a batch."""
    is_alone = all(len(x) == 1 for x in checkpoint.tensors.values())
    return checkpoint if is_alone else Checkpoint(checkpoint.by_row(), [0])
