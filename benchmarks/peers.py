"""Other libraries' dense decode, for the same tokens."""

from __future__ import annotations

import importlib
import importlib.util
import sys
from functools import partial

import torch
import torch.nn.functional as F
from harness import Runs
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel


def dense_peers(q: Tensor, k: Tensor, v: Tensor, cache: tuple[Tensor, ...]) -> Runs:
    """`k` and `v` are [batch, kv_heads, tokens, head_dim]; `cache` holds the same, paged."""
    folded, grouped = q.view(*k.shape[:2], -1, q.shape[3]), q.transpose(1, 2)
    if q.is_cpu:
        return {"SDPA, folded": partial(F.scaled_dot_product_attention, folded, k, v)}

    def sdpa(backend: SDPBackend, query: Tensor) -> None:
        with sdpa_kernel(backend):
            F.scaled_dot_product_attention(query, k, v, enable_gqa=query is grouped)

    backends = {"FlashAttention": SDPBackend.FLASH_ATTENTION, "cuDNN": SDPBackend.CUDNN_ATTENTION}
    peers: Runs = {}
    for name, backend in backends.items():
        peers[name] = partial(sdpa, backend, grouped)
        peers[f"{name}, folded"] = partial(sdpa, backend, folded)
    for name, run in list(peers.items()):
        try:
            run()
        except RuntimeError as error:
            print(f"{name} is left out: {error}", file=sys.stderr)
            del peers[name]
    return peers | _flashinfer(q, *cache)


def _flashinfer(q: Tensor, k: Tensor, v: Tensor, table: Tensor, lens: Tensor) -> Runs:
    if importlib.util.find_spec("flashinfer") is None:
        return {}
    _, page_size, kv_heads, dim = k.shape
    layout = "NHD" if k.is_contiguous() else "HND"
    pools = (k, v) if layout == "NHD" else (k.transpose(1, 2), v.transpose(1, 2))
    workspace = torch.zeros(2**27, dtype=torch.uint8, device=q.device)
    starts = torch.arange(len(q) + 1, dtype=torch.int32, device=q.device) * table.shape[1]
    pages = (starts, table.flatten(), (lens - 1) % page_size + 1)
    try:  # it may need a compiler or a download at its first use
        wrapper = importlib.import_module("flashinfer").BatchDecodeWithPagedKVCacheWrapper(
            workspace, layout, use_tensor_cores=True
        )
        wrapper.plan(*pages, q.shape[2], kv_heads, dim, page_size, q_data_type=q.dtype)
        wrapper.run(q[:, 0], pools)
    except Exception as error:
        print(f"FlashInfer is left out: {error}", file=sys.stderr)
        return {}
    return {"FlashInfer": partial(wrapper.run, q[:, 0], pools)}
