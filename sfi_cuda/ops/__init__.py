"""The kernels, as typed functions. docs/ops.md gives the shapes; `reference` states each op.

All are for inference: they have no gradient, and refuse inputs that ask for one. For MLA, give the
number `v_dim` in place of `v_cache`: a value is then the first `v_dim` channels of its key. An fp8
cache comes with `scales`, and its packed copy with `packed_scales`.
"""

from sfi_cuda._native.faults import check_faults as check_faults
from sfi_cuda.ops import _cache, _decode, _layer, _selection, _types
from sfi_cuda.ops._cache import *
from sfi_cuda.ops._decode import *
from sfi_cuda.ops._layer import *
from sfi_cuda.ops._selection import *
from sfi_cuda.ops._types import *

__all__ = sorted(
    [
        "check_faults",
        *_cache.__all__,
        *_decode.__all__,
        *_layer.__all__,
        *_selection.__all__,
        *_types.__all__,
    ]
)
