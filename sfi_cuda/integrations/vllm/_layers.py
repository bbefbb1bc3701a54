"""Gives a model's full-attention layers our backend, and leaves the others their own."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import vllm
from vllm.model_executor.layers.attention import Attention, MLAAttention
from vllm.platforms import current_platform
from vllm.v1.attention import selector

from sfi_cuda._core.layout import HeadShape
from sfi_cuda._serving.sizes import LayerShape
from sfi_cuda.config import Config
from sfi_cuda.integrations.vllm._backend import Adopted, Backend, LatentBackend
from sfi_cuda.integrations.vllm._hooks import Hooks
from sfi_cuda.integrations.vllm._support import FP8, refuse


@contextmanager
def choosing_backends(hooks: Hooks) -> Iterator[None]:
    """`backend_per_kind` would be the public way, but the CPU platform ignores a backend's name.

    Another engine in this process stays stock.
    """
    stock = current_platform.get_attn_backend_cls

    def choose(selected: Any, attn_selector_config: Any, **options: Any) -> Any:
        wanted = attn_selector_config
        if wanted.has_sliding_window and not hooks.is_current:
            refuse(f"sliding-window layers on vLLM {vllm.__version__}")
        if wanted.has_sliding_window or wanted.attn_type != "decoder":
            return stock(selected, attn_selector_config=wanted, **options)
        if wanted.use_sparse:
            refuse("a model with a sparse attention of its own")
        if wanted.use_mm_prefix:
            refuse("bidirectional attention over images: pass --language-model-only")
        return f"{Backend.__module__}.{(LatentBackend if wanted.use_mla else Backend).__name__}"

    selector._cached_get_attn_backend.cache_clear()
    current_platform.get_attn_backend_cls = choose
    try:
        yield
    finally:
        del current_platform.get_attn_backend_cls
        selector._cached_get_attn_backend.cache_clear()


def our_layers(vllm_config: Any) -> dict[str, Any]:
    """By their names, in the model's order. A pipeline's stage may have none."""
    layers = {}
    for name, layer in vllm_config.compilation_config.static_forward_context.items():
        is_plain = isinstance(layer, Attention | MLAAttention)
        if isinstance(getattr(layer, "impl", None), Adopted):
            if not is_plain or layer.get_attn_backend() not in (Backend, LatentBackend):
                refuse(f"layers of {type(layer).__name__}")
            layers[name] = layer
        elif is_plain and _is_full(layer):
            refuse(f"a model that chooses {layer.get_attn_backend().__name__} by itself")
    return layers


def _is_full(layer: Any) -> bool:
    is_decoder = getattr(layer, "attn_type", "decoder") == "decoder"
    return is_decoder and not (layer.sliding_window or hasattr(layer, "attention_chunk_size"))


def shape_of(layer: Any, names: list[str], vllm_config: Any, config: Config) -> LayerShape:
    is_fp8 = layer.kv_cache_dtype in FP8 or config.cache_dtype == "fp8"
    dtype = vllm_config.model_config.dtype
    heads = HeadShape(layer.num_kv_heads, layer.head_size, dtype, is_fp8=is_fp8)
    if isinstance(layer, MLAAttention):
        heads = heads._replace(v_dim=layer.kv_lora_rank)
        return LayerShape(layer.num_heads, heads, expanded_dim=layer.qk_head_dim)
    if layer.head_size_v != layer.head_size:
        heads = heads._replace(v_head_dim=layer.head_size_v)
    target = layer.kv_sharing_target_layer_name
    if target is not None and target not in names:
        refuse("a full-attention layer that reads the keys of another kind of layer")
    source = None if target is None else names.index(target)
    return LayerShape(layer.num_heads, heads, bool(layer.impl.softcap), source)
