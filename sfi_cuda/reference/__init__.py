"""Every op of `sfi_cuda.ops` in plain PyTorch, to read beside the paper and to test against.

The functions compute in the dtype of their inputs: pass float64 for exact results. They check
nothing, and take one row at a time. For MLA, `v_cache` is the number `v_dim`.
"""

from sfi_cuda.config import Config
from sfi_cuda.ops import Packed, Plan
from sfi_cuda.reference._cache import append_tokens, pack_tokens
from sfi_cuda.reference._decode import (
    dense_decode,
    evidence,
    mixed_decode,
    mla_dense_decode,
    mla_scored_decode,
    mla_sparse_decode,
    scored_decode,
    sparse_decode,
)
from sfi_cuda.reference._layer import layer_step
from sfi_cuda.reference._scout import scout_tokens, sketch_tokens
from sfi_cuda.reference._selection import schedule_step, select_tokens, selector_scores, topk_blocks

__all__ = [
    "Config",
    "Packed",
    "Plan",
    "append_tokens",
    "dense_decode",
    "evidence",
    "layer_step",
    "mixed_decode",
    "mla_dense_decode",
    "mla_scored_decode",
    "mla_sparse_decode",
    "pack_tokens",
    "schedule_step",
    "scored_decode",
    "scout_tokens",
    "select_tokens",
    "selector_scores",
    "sketch_tokens",
    "sparse_decode",
    "topk_blocks",
]
