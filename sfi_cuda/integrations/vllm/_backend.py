"""vLLM's attention interfaces, over the requests that the worker's planner holds."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, ClassVar, Protocol

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionCGSupport,
    AttentionImpl,
    AttentionMetadataBuilder,
    MLAAttentionImpl,
)
from vllm.v1.kv_cache_interface import KVCacheLayout, MLAAttentionSpec

from sfi_cuda._core.latent import Projection
from sfi_cuda._core.layer import AttentionOptions
from sfi_cuda._core.layout import PAGE_SIZE, HeadShape
from sfi_cuda._serving.batch import Batch
from sfi_cuda._serving.flash import Flash
from sfi_cuda._serving.pages import bytes_per_token
from sfi_cuda._serving.tokens import Tokens
from sfi_cuda.integrations.vllm._support import FP8, config_of, refuse
from sfi_cuda.integrations.vllm._versions import find_hooks

# vLLM zeroes each new block if the layers' dtypes differ, and no stock layer has this one. A stock
# kernel would otherwise meet the bits of our norms and sketch in a reused block, and some are NaN.
_RAW = torch.int8


class Planner(Protocol):
    def plan(self, common: Any) -> Batch | None: ...
    def plan_graph(self, common: Any) -> Batch: ...
    def skip_layer(self) -> None: ...


@dataclass
class Metadata:
    batch: Batch | None
    """None in a dummy run, which must change no state."""
    num_actual_tokens: int
    # With no decode tokens, vLLM's MLA layer hands all of a step to `forward_mha`.
    num_decodes = num_decode_tokens = num_prefills = 0
    prefill = decode = None


class Builder(AttentionMetadataBuilder):
    def __init__(self, spec: Any, layer_names: list[str], vllm_config: Any, device: Any) -> None:
        super().__init__(spec, layer_names, vllm_config, device)
        layer = vllm_config.compilation_config.static_forward_context[layer_names[0]]
        self._planner: Planner = layer.impl.planner

    @classmethod
    def get_cudagraph_support(cls, vllm_config: Any, kv_cache_spec: Any) -> Any:
        kinds = AttentionCGSupport
        return kinds.UNIFORM_SINGLE_TOKEN_DECODE if find_hooks().is_current else kinds.NEVER

    def build(
        self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False
    ) -> Metadata:
        common = common_attn_metadata
        return Metadata(self._planner.plan(common), common.num_actual_tokens)

    def build_for_cudagraph_capture(self, common_attn_metadata: Any) -> Metadata:
        common = common_attn_metadata
        return Metadata(self._planner.plan_graph(common), common.num_actual_tokens)


class Adopted:
    """What the worker sets once the model is loaded."""

    number: int
    planner: Planner
    flash: Flash | None


def _refuse_any(kv_cache_dtype: str, alibi_slopes: object, others: dict[str, Any]) -> None:
    if alibi_slopes is not None:
        refuse("ALiBi")
    if kv_cache_dtype not in Backend.supported_kv_cache_dtypes:
        refuse(f"kv_cache_dtype={kv_cache_dtype}")
    for name, value in others.items():
        if value is not None:
            refuse(f"attention with {name}")


class Impl(Adopted, AttentionImpl):
    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        alibi_slopes: list[float] | None,
        sliding_window: None,
        kv_cache_dtype: str,
        logits_soft_cap: float | None = None,
        attn_type: str = "decoder",
        kv_sharing_target_layer_name: str | None = None,
        sinks: Tensor | None = None,
        **others: Any,
    ) -> None:
        _refuse_any(kv_cache_dtype, alibi_slopes, others)
        self.num_heads, self.num_kv_heads, self.head_size = num_heads, num_kv_heads, head_size
        self.scale, self.kv_cache_dtype = scale, kv_cache_dtype
        self.softcap, self.sinks = logits_soft_cap or 0.0, sinks
        self._stores = kv_sharing_target_layer_name is None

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
            self.planner.skip_layer()
            return output.zero_()
        sinks = None if self.sinks is None else self.sinks.detach().float()
        k, v = (key, value) if self._stores else (None, None)
        tokens = Tokens(query, k, v, output, AttentionOptions(self.scale, self.softcap, sinks))
        attn_metadata.batch.attend(self.number, kv_cache, tokens, self.flash)
        return output


class LatentImpl(Adopted, MLAAttentionImpl):
    layer: Any
    softcap = 0.0

    def __init__(self, **given: Any) -> None:
        absent = ("indexer", "kv_sharing_target_layer_name", "logits_soft_cap")
        others = {name: given.get(name) for name in absent}
        _refuse_any(given["kv_cache_dtype"], given["alibi_slopes"], others)
        for name in ("num_heads", "num_kv_heads", "head_size", "scale", "kv_cache_dtype"):
            setattr(self, name, given[name])

    def reserve_workspace(self) -> None:
        self.planner.skip_layer()

    def do_kv_cache_update(self, *args: Any, **kwargs: Any) -> None:
        """A token is stored in the call that attends."""

    def forward_mqa(self, *args: Any, **kwargs: Any) -> Any:
        refuse("a model that calls MLA's decode kernel by itself")

    def forward_mha(
        self,
        q: Tensor,
        latent: Tensor,
        rotated: Tensor,
        kv_cache: Tensor,
        attn_metadata: Metadata,
        k_scale: Tensor,
        output: Tensor,
        output_scale: Tensor | None = None,
    ) -> None:
        if attn_metadata.batch is None:
            self.planner.skip_layer()
            output.zero_()
            return
        k = torch.cat([latent[:, None], rotated], 2)
        out, options = output.unflatten(1, (q.shape[1], -1)), AttentionOptions(self.scale)
        tokens = Tokens(q, k, None, out, options, Projection(self.layer.W_UK_T, self.layer.W_UV))
        attn_metadata.batch.attend(self.number, kv_cache, tokens, None)


class Backend(AttentionBackend):
    supported_dtypes: ClassVar = [torch.float16, torch.bfloat16, torch.float32]
    supported_kv_cache_dtypes: ClassVar = ["auto", "float16", "bfloat16", *FP8]

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    @staticmethod
    def get_impl_cls() -> type[Adopted]:
        return Impl

    @staticmethod
    def get_builder_cls() -> type[Builder]:
        return Builder

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[int]:
        """vLLM cuts a hybrid model's larger blocks into pages of this size."""
        return [PAGE_SIZE]

    @classmethod
    def supports_head_size_v(cls, head_size: int, head_size_v: int) -> bool:
        return True

    @classmethod
    def supports_sink(cls) -> bool:
        return True

    @classmethod
    def supported_kv_cache_layouts(cls) -> tuple[Any, ...]:
        return (KVCacheLayout.LBHNC,)

    @classmethod
    def customize_spec(cls, spec: Any) -> Any:
        vllm_config = get_current_vllm_config()
        config, is_mla = config_of(vllm_config), isinstance(spec, MLAAttentionSpec)
        is_fp8 = spec.dtype.itemsize == 1 or config.cache_dtype == "fp8"
        v_dim, v_head_dim = (spec.head_size, None) if is_mla else (None, spec.head_size_v)
        dtype = vllm_config.model_config.dtype
        heads = HeadShape(1, spec.head_size, dtype, v_dim, v_head_dim, is_fp8)
        size, block_size = bytes_per_token(config, heads), spec.block_size
        # vLLM pads all blocks to the largest. That must not be a sliding layer's, since ours are
        # the many.
        if block_size >= PAGE_SIZE:
            block_size *= max(-(-_sliding_bytes(vllm_config) // (size * spec.num_kv_heads)), 1)
        return replace(spec, state_content_bytes=size, dtype=_RAW, block_size=block_size)


class LatentBackend(Backend):
    @staticmethod
    def get_impl_cls() -> type[Adopted]:
        return LatentImpl

    @classmethod
    def is_mla(cls) -> bool:
        return True


def _sliding_bytes(vllm_config: Any) -> int:
    """Of one token, in the largest sliding-window layer."""
    sizes: list[int] = [
        x.num_kv_heads * (x.head_size + x.head_size_v) * x.kv_cache_torch_dtype.itemsize
        for x in vllm_config.compilation_config.static_forward_context.values()
        if getattr(x, "sliding_window", None) and hasattr(x, "kv_cache_torch_dtype")
    ]
    return max(sizes, default=0)
