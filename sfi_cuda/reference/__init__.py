"""Every op of `sfi_cuda.ops` in plain PyTorch, to read beside the paper and to test against.

The functions compute in the dtype of their inputs: pass float64 for exact results. They check
nothing, and take one row at a time. For MLA, `v_cache` is the number `v_dim`.
"""

from sfi_cuda.config import Config as Config
from sfi_cuda.ops import Packed as Packed
from sfi_cuda.ops import Plan as Plan
from sfi_cuda.reference._cache import *
from sfi_cuda.reference._decode import *
from sfi_cuda.reference._fp8 import *
from sfi_cuda.reference._layer import *
from sfi_cuda.reference._scout import *
from sfi_cuda.reference._selection import *
