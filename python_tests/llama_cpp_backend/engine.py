"""A stand-in for llama.cpp's cache, and float64 attention to compare with."""

import ggml
import torch

HEADS, KV_HEADS, LAYERS = 4, 2, 3


def exact(q, k, v, mask, scale, softcap=0.0, sinks=None, dtype=torch.float64):
    """Takes the arguments of `ggml.attend`. Like ggml, it rounds q to the cache's dtype."""
    is_seen = mask.isfinite().any(1)[:, :, None, None]
    k, v = (x.where(is_seen, 0).repeat_interleave(q.shape[2] // x.shape[2], 2) for x in (k, v))
    q, k, v = (x.to(k.dtype).to(dtype).transpose(1, 2) for x in (q, k, v))
    logits = q @ k.mT * scale
    logits = (softcap * torch.tanh(logits / softcap) if softcap else logits) + mask[:, None].to(
        dtype
    )
    sinks = torch.full((q.shape[1],), -1e4) if sinks is None else sinks
    sinks = sinks.to(dtype)[:, None, None].expand(*q.shape[:3], 1)
    return (torch.cat([logits, sinks], 3).softmax(3)[..., :-1] @ v).transpose(1, 2)


def mask_of(rows, cells):
    mask = torch.full((1, len(rows), cells), -torch.inf, dtype=torch.float16)
    for i, row in enumerate(rows):
        mask[0, i, row] = 0
    return mask


class Engine:
    """Sequences that share one cache. A new token takes the lowest free cell, as in llama.cpp.

    A sequence is the list of its cells. Each query is aimed at one of its keys, so a sparse step
    gives the dense result only if it finds that key as it now is.
    """

    def __init__(self, context, cells=4096, is_mla=False):
        self.context, self.sequences, self.is_mla = context, {}, is_mla
        shape = (LAYERS, 1, cells, *((1, 96) if is_mla else (KV_HEADS, 64)))
        self.k = torch.full(shape, torch.nan, dtype=torch.float16)
        self.v = self.k[..., :64] if is_mla else self.k.clone()

    def write(self, cells, layers=slice(None)):
        for x in (self.k,) if self.is_mla else (self.k, self.v):
            x[layers, :, cells] = torch.randn_like(x[layers, :, cells])

    def append(self, name, count=1):
        """Without attention, as a restored state comes."""
        used = {cell for cells in self.sequences.values() for cell in cells}
        new = [cell for cell in range(self.k.shape[2]) if cell not in used][:count]
        self.sequences.setdefault(name, []).extend(new)
        self.write(new)

    def batch(self, names, aim=None):
        """One token for each name. They look at the position `aim`, or at random ones."""
        rows = []
        for name in names:
            self.append(name)
            rows.append(list(self.sequences[name]))
        targets = [row[torch.randint(len(row), ()) if aim is None else aim] for row in rows]
        cells = max(max(row) for row in rows) // 256 * 256 + 256
        mask = mask_of(rows, cells)
        for layer in range(LAYERS):
            # Each layer's K and V is a tensor of its own for ggml.
            k = torch.from_numpy(self.k[layer].numpy())[:, :cells]
            v = k[..., :64] if self.is_mla else torch.from_numpy(self.v[layer].numpy())[:, :cells]
            q = k[:, targets].float().repeat_interleave(HEADS // k.shape[2], 2)
            out = ggml.attend(self.context.handle, q, k, v, mask, 0.5, name=f"Qcur-{layer}")
            torch.testing.assert_close(out.double(), exact(q, k, v, mask, 0.5), atol=0.02, rtol=0)
        return out

    def decode(self, names, steps, aim=None):
        for _ in range(steps):
            self.batch(names, aim)
