"""Other libraries' kernels, on the same tokens. Each is checked against ours before it is timed."""

from __future__ import annotations

import importlib
import importlib.util
import sys
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from sfi_cuda import ops
from sfi_cuda._selftest.workload import Workload
from sfi_cuda._tools.bench.timing import Runs

Run = Callable[[], Tensor]


def peers_of(op: str, w: Workload) -> Runs:
    """The rows of `w` must be equally long."""
    if op == "topk_blocks":
        return {"torch.topk": partial(w.scores.topk, w.config.selected, sorted=False)}
    if op != "dense_decode":
        return {}
    k = _flat(w, w.k)
    if not isinstance(w.v, Tensor):
        absorbed = partial(_absorbed, w.q, k, w.v)
        return _that_work({"torch.matmul": lambda: absorbed}, w)
    v = _flat(w, w.v)
    folded, grouped = w.q.view(*k.shape[:2], -1, k.shape[3]), w.q.transpose(1, 2)
    backends = {"SDPA flash": SDPBackend.FLASH_ATTENTION}
    if w.q.is_cuda:
        backends["SDPA cuDNN"] = SDPBackend.CUDNN_ATTENTION
    makers: dict[str, Callable[[], Run]] = {}
    for name, backend in backends.items():
        makers[f"{name}, folded"] = partial(_sdpa, backend, folded, k, v)
        if w.q.is_cuda:
            makers[name] = partial(_sdpa, backend, grouped, k, v)
    if w.q.is_cuda and importlib.util.find_spec("flashinfer"):
        makers["FlashInfer"] = partial(_flashinfer, w, w.v)
    if w.q.is_cpu and importlib.util.find_spec("vllm"):
        makers["vLLM"] = partial(_vllm_cpu, w, k, v)
    return _that_work(makers, w)


def _that_work(makers: dict[str, Callable[[], Run]], w: Workload) -> Runs:
    ours, runs = ops.dense_decode(w.q, *w.cache)[0].float(), Runs()
    for name, make in makers.items():
        try:  # it may lack this dtype, or need a compiler at its first use
            run = make()
            if not (run().reshape(ours.shape) - ours).norm() <= 0.1 * ours.norm():
                raise ValueError("its result differs from ours")
            runs[name] = run
        except Exception as error:
            print(f"{name} is left out: {error}", file=sys.stderr)
    return runs


def _flat(w: Workload, pool: Tensor) -> Tensor:
    """[batch, kv_heads, tokens, head_dim]"""
    return pool[w.table].flatten(1, 2)[:, : w.lengths[0]].transpose(1, 2).contiguous()


def _absorbed(q: Tensor, latent: Tensor, v_dim: int) -> Tensor:
    weights: Tensor = (q @ latent.mT * q.shape[3] ** -0.5).softmax(3)
    return weights @ latent[..., :v_dim]


def _sdpa(backend: SDPBackend, q: Tensor, k: Tensor, v: Tensor) -> Run:
    def run() -> Tensor:
        with sdpa_kernel(backend):
            return F.scaled_dot_product_attention(q, k, v, enable_gqa=q.shape[1] != k.shape[1])

    return run


def _flashinfer(w: Workload, v: Tensor) -> Run:
    _, page_size, kv_heads, dim = w.k.shape
    layout = "NHD" if w.k.is_contiguous() else "HND"
    pools = (w.k, v) if layout == "NHD" else (w.k.transpose(1, 2), v.transpose(1, 2))
    wrapper = importlib.import_module("flashinfer").BatchDecodeWithPagedKVCacheWrapper(
        w.q.new_zeros(2**27, dtype=torch.uint8), layout, use_tensor_cores=True
    )
    starts = torch.arange(len(w.q) + 1).to(w.table) * w.table.shape[1]
    pages = (starts, w.table.flatten(), (w.lens - 1) % page_size + 1)
    wrapper.plan(*pages, w.heads.q, kv_heads, dim, page_size, q_data_type=w.q.dtype)
    return partial(wrapper.run, w.q[:, 0], pools)


def _vllm_cpu(w: Workload, k: Tensor, v: Tensor) -> Run:
    """In vLLM's own cache layout. Its plan is made once, as it is for all layers of a step."""
    from vllm import _custom_ops as vllm
    from vllm.v1.attention.backends.cpu_attn import _get_attn_isa

    pages, page_size, kv_heads, dim = w.k.shape
    isa, q = _get_attn_isa(k.dtype, page_size, dim), w.q[:, 0]
    pools = k.new_zeros(pages, kv_heads, 2 * page_size, dim).chunk(2, 2)
    slots = (w.table[..., None] * page_size + torch.arange(page_size)).flatten(1)[:, : k.shape[2]]
    for row, *tokens in zip(slots, k, v, strict=True):
        vllm.cpu_attn_reshape_and_cache(*(x.transpose(0, 1) for x in tokens), *pools, row, isa)
    starts, out = torch.arange(len(q) + 1, dtype=torch.int32), torch.empty_like(q)
    plan = vllm.cpu_attn_get_scheduler_metadata(
        len(q), w.heads.q, kv_heads, dim, w.lens, q.dtype, starts, True, -1, isa, True
    )

    def run() -> Tensor:
        vllm.cpu_attention_with_kv_cache(
            q, *pools, out, starts, w.lens, dim**-0.5, True, None, -1, w.table, 0.0, plan, None
        )
        return out

    return run
