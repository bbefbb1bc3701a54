"""One forward pass over a controller's cache: planned once, run by each layer, then committed."""

from __future__ import annotations

import torch
from torch import Tensor

from sfi_cuda._cache import LayerCache
from sfi_cuda._controller import Controller, State
from sfi_cuda._gradients import without_gradient
from sfi_cuda._memory import require_room
from sfi_cuda._method import Options, Rows, Tokens


class Step:
    """Tensors of tokens are [batch, n, heads, head_dim]. A step that is not committed leaves the
    sequences as they were: what it has appended lies past their lengths."""

    prefills = False

    def __init__(
        self,
        controller: Controller,
        before: State,
        mask: Tensor,
        new: Tensor,
        tokens: Tokens | None,
    ) -> None:
        """`new` is the new columns of `mask`. Without `tokens`, every long row is slow."""
        self.controller, self.before, self.tokens = controller, before, new.shape[1]
        self.width = controller.capacity or mask.shape[1]
        counts, table = new.sum(1, dtype=torch.int32), controller.table_for(self.width)
        self.rows = rows = Rows(controller.config, table, before.seq_lens + counts, counts)
        fast_left = rows.schedule(self.width, before.fast_left, tokens)
        self.after = before._replace(mask=mask, seq_lens=rows.seq_lens, fast_left=fast_left)
        self._sketches = rows.plan is not None and (self.prefills or rows.needs_sketching())
        self.layers: dict[int, LayerCache] = {}
        self._by_device: dict[torch.device, Rows] = {}

    def attend(
        self, number: int, q: Tensor, k: Tensor, v: Tensor | None, options: Options
    ) -> Tensor:
        """Adds the tokens to layer `number`'s cache, and returns their attention."""
        raise NotImplementedError

    def layer(self, number: int) -> LayerCache | None:
        return self.layers.get(number) or self.controller.layers.get(number)

    def join(self) -> None:
        for rows in self._by_device.values():
            rows.overlap.join()

    def commit(self) -> None:
        self.join()
        selected = self.controller.state.selected_bytes
        if self.rows.selects:
            selected = self.rows.selected_bytes(self.layers.values())
        self.after = self.after._replace(selected_bytes=selected)
        if not self.controller.layers:
            self.controller.layers = self.layers
        self.controller.advance(self.after, self.tokens)

    def abort(self) -> None:
        """A half-replaced selection must not serve a step that is tried again."""
        self.join()
        if self.rows.selects and self.layers:
            self.controller.drop_selection()

    def _rows_at(self, layer: LayerCache) -> Rows:
        if layer.device not in self._by_device:
            self._by_device[layer.device] = self.rows.to(layer.device)
        return self._by_device[layer.device]

    def _append(self, number: int, k: Tensor, v: Tensor | None, v_dim: int | None) -> LayerCache:
        c, layer = self.controller, self.layer(number)
        if layer is None:
            layer = LayerCache(k, v_dim, c.context, fixed=c.capacity > 0)
        if not self.layers:
            require_room(c.depth * layer.growth(self.width), layer.device)
        layer.reserve(self.width)
        rows = self._rows_at(layer)
        rows.append(layer, k, v)
        if rows.plan is None or not c.config.scouted:
            if layer.records is not None:
                layer.keep_sketch(None)
        elif layer.records is None:
            sketch = layer.new_sketch()
            rows.sketch(layer.k, sketch.array, None)
            layer.keep_sketch(sketch)
        elif self._sketches:
            rows.sketch(layer.k, layer.records, self.tokens)
        self.layers[number] = layer
        return layer


class Decode(Step):
    """At most one new token in each row. Nothing here reads the device."""

    def spoil(self, rows: Tensor) -> None:
        """Gives rows a length that stays impossible: kernels report it, and return NaN."""
        self.rows.seq_lens = self.rows.seq_lens.masked_fill(rows, -(2**30))
        self.after = self.after._replace(seq_lens=self.rows.seq_lens)

    def attend(
        self, number: int, q: Tensor, k: Tensor, v: Tensor | None, options: Options
    ) -> Tensor:
        if q.requires_grad or k.requires_grad or (v is not None and v.requires_grad):
            out = self.attend(
                number, q.detach(), k.detach(), v if v is None else v.detach(), options
            )
            return without_gradient(out, q, k, v)
        layer = self._append(number, k, v, options.v_dim)
        return self._rows_at(layer).attend(layer, q, options)

    def commit(self) -> None:
        self.after = self.after._replace(prefilled=torch.zeros_like(self.rows.counts))
        super().commit()
        self.rows.count(self.controller.tally, self.layers.values(), self.after.selected_bytes)
