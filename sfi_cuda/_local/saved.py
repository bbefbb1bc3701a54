"""A cache as plain values and tensors. The adapter's `reuse/file.py` describes this stored format.

It holds only what cannot be computed again. The sketch and the packed copy are rebuilt on loading,
so their layouts are free to change.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from sfi_cuda._core.layout import PAGE_SIZE, HeadShape, pages_for
from sfi_cuda._core.prefill import QueryWindow
from sfi_cuda._local.layers import Layers, require_valid
from sfi_cuda._local.steps import Sequences
from sfi_cuda._local.table import Assignment, Ints, compacted
from sfi_cuda._local.transcript import Checkpoint, Transcript
from sfi_cuda.config import Config

FORMAT = 2

Stored = dict[str, Any]
"""`header` is what JSON can hold, and `tensors` are contiguous, by name."""

CHECKPOINT = "checkpoint."
_OF_PAGES = ("k_cache", "v_cache", "scales", "key_norms")
_OF_ROWS = ("selection", "selection_lens", "value_fit", "exact_keys")


def require_format(version: object) -> None:
    if version not in range(1, FORMAT + 1):
        raise ValueError(
            f"the saved cache has format {version}, but this release reads 1 to {FORMAT}"
        )


def config_of(settings: dict[str, Any]) -> Config:
    """A file without `dense_until` has a `budget` only if it selected as soon as it could."""
    implied: dict[str, Any] = {"dense_until": 0} if "budget" in settings else {}
    return Config(**implied | settings)


def selection_settings(config: Config) -> dict[str, Any]:
    """A selection serves under all configs that agree in these."""
    idle = dict.fromkeys(("dense_until", "prefill_queries", "prompt_budget"))
    return vars(config) | {"scout": config.scouted} | idle


def store(
    config: Config, capacity: int, sequences: Sequences, layers: Layers, transcript: Transcript
) -> Stored:
    mask, seq_lens, fast_left, window = sequences
    require_valid(seq_lens)
    lengths = np.array(seq_lens.tolist())
    held = (lengths[:, None] - np.arange(pages_for(int(lengths.max()))) * PAGE_SIZE).clip(
        0, PAGE_SIZE
    )
    table, pages = compacted(np.where(held > 0, layers.lease.table[:, : held.shape[1]], -1))
    tokens = np.zeros(len(pages), dtype=np.int64)
    np.maximum.at(tokens, table[held > 0], held[held > 0])
    tensors = {"mask": mask.clone(), "fast_left": fast_left.clone()}
    tensors |= {"table": torch.from_numpy(table), "prompt_tokens": window.prompt_tokens.clone()}

    for number, own in layers.lease.layers.items():
        buffers = own.buffers()
        for name in buffers.keys() & _OF_PAGES:
            tensors[f"{number}.{name}"] = _pages(buffers[name], pages, tokens)
    slots = layers.slots_of(np.arange(len(mask)))
    for number, layer in layers.by_number.items():
        for name in _OF_ROWS:
            buffer = getattr(layer.buffers, name)
            if buffer is not None and (name == "exact_keys" or fast_left.any()):
                tensors[f"{number}.{name}"] = buffer[slots.to(buffer.device)]
        if (ring := tensors.get(f"{number}.exact_keys")) is not None:
            layer.clear_stale_keys(ring, layers.table, seq_lens)
    tensors |= {f"{number}.queries": x for number, x in window.queries.items()}
    tensors["ids"] = transcript.ids.int()
    tensors |= {} if transcript.shifts is None else {"shifts": transcript.shifts.clone()}
    for width, checkpoint in transcript.checkpoints.items():
        tensors |= {f"{CHECKPOINT}{width}.{name}": x for name, x in checkpoint.by_row().items()}

    shapes = {
        str(number): own.shape._asdict() | {"dtype": str(own.shape.dtype).removeprefix("torch.")}
        for number, own in layers.lease.layers.items()
    }
    header = {"format": FORMAT, "settings": vars(config), "capacity": capacity}
    header |= {"depth": layers.depth, "layers": shapes, "too_wide": sorted(layers.too_wide)}
    header["sources"] = {str(reader): source for reader, source in layers.sources.items()}
    header |= {"media": transcript.media, "origin": transcript.origin}
    return {"header": header, "tensors": {name: x.contiguous() for name, x in tensors.items()}}


def _pages(buffer: Tensor, pages: Ints, tokens: Ints) -> Tensor:
    """As [pages, kv_heads, PAGE_SIZE, ...]. Past its tokens, a page may hold another sequence's."""
    taken = buffer.transpose(1, 2).index_select(0, torch.from_numpy(pages).to(buffer.device))
    for page in np.flatnonzero(tokens < PAGE_SIZE):
        taken[page, :, tokens[page] :].zero_()
    return _picklable(taken)


def _picklable(x: Tensor) -> Tensor:
    """Plain `pickle` cannot load an fp8 tensor."""
    return x.view(torch.uint8) if x.dtype is torch.float8_e4m3fn else x


def outline(stored: Stored) -> tuple[Config, int, int, Sequences]:
    """The settings, the capacity, the depth and the sequences."""
    header, tensors = stored["header"], stored["tensors"]
    require_format(header["format"])
    mask, parts = tensors["mask"], (name.partition(".") for name in tensors)
    queries = {int(n): tensors[f"{n}.queries"].clone() for n, _, kind in parts if kind == "queries"}
    window = QueryWindow(tensors["prompt_tokens"].clone(), queries)
    sequences = Sequences(mask, mask.sum(1, dtype=torch.int32), tensors["fast_left"], window)
    return config_of(header["settings"]), header["capacity"], header["depth"], sequences


def transcript_of(stored: Stored) -> Transcript:
    """Format 1 has none, so its tokens are unknown."""
    header, tensors, mask = stored["header"], stored["tensors"], stored["tensors"]["mask"]
    if header["format"] == 1:
        return Transcript(mask[:, :0].long(), {}, media=None)
    if tensors["ids"].shape != mask.shape:
        raise ValueError("the saved cache is damaged: its ids do not fit its mask")
    checkpoints: dict[int, Checkpoint] = {}
    for name in (name for name in tensors if name.startswith(CHECKPOINT)):
        _, width, own = name.split(".", 2)
        checkpoint = checkpoints.setdefault(int(width), Checkpoint({}, list(range(len(mask)))))
        checkpoint.tensors[own] = tensors[name].to("cpu", copy=True)
    shifts = tensors["shifts"].clone() if "shifts" in tensors else None
    return Transcript(tensors["ids"], checkpoints, header["media"], shifts, header.get("origin"))


def fill(
    stored: Stored, layers: Layers, width: int, mask: Tensor, seq_lens: Tensor, fast_left: Tensor
) -> None:
    """Gives empty layers the stored pages and selections, on the devices where those now are."""
    header, tensors, lease = stored["header"], stored["tensors"], layers.lease
    table = tensors["table"].cpu().numpy()
    count = int(table.max(initial=-1)) + 1
    needed = np.arange(table.shape[1]) * PAGE_SIZE < np.array(seq_lens.tolist())[:, None]
    if not np.array_equal(table >= 0, needed) or count > table.size:
        raise ValueError("the saved cache is damaged: its table does not fit its mask")
    layers.too_wide = set(header["too_wide"])
    lease.apply(Assignment(table, *np.zeros((2, 0), dtype=np.int64)), width)
    for name, fields in header["layers"].items():
        shape = HeadShape(**fields | {"dtype": getattr(torch, fields["dtype"])})
        lease.add_layer(int(name), shape, tensors[f"{name}.k_cache"].device, layers.depth)
        for kind, buffer in lease.layers[int(name)].buffers().items():
            _copy(buffer.transpose(1, 2)[:count], tensors, f"{name}.{kind}")
    layers.reserve(width, seq_lens, mask, is_prompt=True)
    for reader, source in header["sources"].items():
        layers.add_reader(int(reader), source)
    for number, layer in layers.by_number.items():
        for name in _OF_ROWS:
            buffer = getattr(layer.buffers, name)
            if buffer is not None and (name == "exact_keys" or fast_left.any()):
                _copy(buffer, tensors, f"{number}.{name}")
        if layer.buffers.selection is not None:
            layers.restore_selection(number, {}, seq_lens, fast_left > 0)
    layers.end_step(is_committed=True)


def _copy(target: Tensor, tensors: dict[str, Tensor], name: str) -> None:
    given, target = _picklable(tensors[name]) if name in tensors else None, _picklable(target)
    if given is None or (given.shape, given.dtype) != (target.shape, target.dtype):
        raise ValueError(f"the saved cache is damaged: {name} is missing, or has another shape")
    target.copy_(given)
