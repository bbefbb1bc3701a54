"""The kernels, as typed functions. docs/ops.md gives the shapes; `reference` states each op.

All are for inference: they have no gradient, and refuse inputs that ask for one. For MLA, give the
number `v_dim` in place of `v_cache`: a value is then the first `v_dim` channels of its key.
"""

from sfi_cuda._native.faults import check_faults
from sfi_cuda.ops._cache import append_tokens, pack_tokens, sketch_tokens
from sfi_cuda.ops._decode import (
    dense_decode,
    mixed_decode,
    mla_dense_decode,
    mla_scored_decode,
    mla_sparse_decode,
    scored_decode,
    sparse_decode,
)
from sfi_cuda.ops._layer import Layer, layer_step
from sfi_cuda.ops._selection import schedule_step, scout_tokens, select_tokens, topk_blocks
from sfi_cuda.ops._types import SKETCH_TOKENS, Packed, Plan, Sketch, sketch_words

__all__ = [
    "SKETCH_TOKENS",
    "Layer",
    "Packed",
    "Plan",
    "Sketch",
    "append_tokens",
    "check_faults",
    "dense_decode",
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
    "sketch_tokens",
    "sketch_words",
    "sparse_decode",
    "topk_blocks",
]
