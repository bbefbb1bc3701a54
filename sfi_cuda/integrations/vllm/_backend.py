"""vLLM's attention interfaces, over the requests that the worker's attachment holds."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionImpl,
    AttentionMetadataBuilder,
    AttentionType,
)
from vllm.v1.kv_cache_interface import FullAttentionSpec, KVCacheLayout

from sfi_cuda._core.layer import AttentionOptions
from sfi_cuda._core.layout import PAGE_SIZE
from sfi_cuda._serving.batch import Batch
from sfi_cuda._serving.pages import bytes_per_token
from sfi_cuda.integrations.vllm._support import config_of, refuse


@dataclass
class Metadata:
    batch: Batch | None
    """None in a dummy run, which must change no state."""


class Builder(AttentionMetadataBuilder):
    """Attention runs between vLLM's piecewise CUDA graphs, as the base class declares."""

    def __init__(self, spec: Any, layer_names: list[str], vllm_config: Any, device: Any) -> None:
        super().__init__(spec, layer_names, vllm_config, device)
        self._plan = vllm_config.compilation_config.static_forward_context[layer_names[0]].impl.plan

    def build(
        self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False
    ) -> Metadata:
        return Metadata(self._plan(common_attn_metadata))


class Impl(AttentionImpl):
    # The attachment sets these once the model is loaded.
    number: int
    plan: Any

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        alibi_slopes: list[float] | None,
        sliding_window: int | None,
        kv_cache_dtype: str,
        logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,
        sinks: Tensor | None = None,
        **others: Any,
    ) -> None:
        features = {
            "ALiBi": alibi_slopes is not None,
            "sliding-window layers": sliding_window is not None,
            f"kv_cache_dtype={kv_cache_dtype}": kv_cache_dtype != "auto",
            f"{attn_type} attention": attn_type != AttentionType.DECODER,
            "layers that share a cache": kv_sharing_target_layer_name is not None,
            f"heads of {head_size}": not Backend.supports_head_size(head_size),
        }
        features |= {f"attention with {name}": value is not None for name, value in others.items()}
        for feature, used in features.items():
            if used:
                refuse(feature)
        self.num_heads, self.num_kv_heads, self.head_size = num_heads, num_kv_heads, head_size
        self.scale, self.kv_cache_dtype = scale, kv_cache_dtype
        self.softcap, self._sinks = logits_soft_cap or 0.0, sinks

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: Metadata | None,
        output: Tensor,
        output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
    ) -> Tensor:
        if output_scale is not None or output_block_scale is not None:
            refuse("quantization fused into attention")
        if attn_metadata is None or attn_metadata.batch is None:
            return output.zero_()
        sinks = None if self._sinks is None else self._sinks.detach().float()
        options = AttentionOptions(self.scale, self.softcap, sinks)
        attn_metadata.batch.attend(self.number, kv_cache, [query, key, value], output, options)
        return output


class Backend(AttentionBackend):
    supported_dtypes: ClassVar = [torch.float16, torch.bfloat16, torch.float32]

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    @staticmethod
    def get_impl_cls() -> type[Impl]:
        return Impl

    @staticmethod
    def get_builder_cls() -> type[Builder]:
        return Builder

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[int]:
        return [PAGE_SIZE]

    @classmethod
    def get_supported_head_sizes(cls) -> list[int]:
        return list(range(16, 257, 16))

    @classmethod
    def supports_sink(cls) -> bool:
        return True

    @classmethod
    def supported_kv_cache_layouts(cls) -> tuple[Any, ...]:
        return (KVCacheLayout.LBHNC,)

    @classmethod
    def customize_spec(cls, spec: Any) -> Any:
        if type(spec) is not FullAttentionSpec or spec.head_size_v != spec.head_size:
            refuse(f"a cache of {spec}")
        size = bytes_per_token(config_of(get_current_vllm_config()), spec.head_size, spec.dtype)
        return replace(spec, state_content_bytes=size)
