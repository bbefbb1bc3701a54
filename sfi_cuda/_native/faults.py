"""How bad data is reported without waiting for a device: a flag there, read when the host can."""

from __future__ import annotations

import torch
from torch import Tensor

from sfi_cuda._native import device as _device

# The bits of sfi_fault, which the kernels set.
_KERNEL_CAUSES = {
    1: "a length out of range in seq_lens, recent_start, packed_lens or counts",
    2: "a page out of range in block_table, a record in sketch_table, or an entry of slots",
    4: "indices that are out of range or do not ascend",
}

# The bits that `mark_invalid` sets.
CHANGED_MASK, FULL_CACHE = 1 << 16, 1 << 17
STEP_CAUSES = {
    CHANGED_MASK: "attention_mask is missing or marks other padding than the cache was filled "
    "with: pass the mask of all tokens so far at every step",
    FULL_CACHE: "the StaticCache is full: give it a larger max_cache_len",
}

_IMPOSSIBLE_LENGTH = -(2**30)
_flags: dict[torch.device, Tensor] = {}


def fault_flag(tensor: Tensor) -> Tensor | None:
    if not (isinstance(tensor, Tensor) and _device.is_async_device(tensor)):
        return None
    if tensor.device not in _flags:
        if _device.is_capturing(tensor):
            raise RuntimeError("run an op of sfi_cuda once on this device before capturing a graph")
        with torch.inference_mode(False):
            flag = torch.zeros(1, dtype=torch.int32, device=tensor.device)
            _flags[tensor.device] = _device.mark_static(flag)
    return _flags[tensor.device]


def mark_invalid(seq_lens: Tensor, causes: Tensor) -> Tensor:
    """Refuses the rows whose `causes`, a union of STEP_CAUSES' bits, are not 0. It can be compiled.

    The CPU raises at once. On CUDA those rows get a length that stays impossible, so their results
    are NaN, and the next `check_faults` raises.
    """
    if (flag := fault_flag(seq_lens)) is None:
        checked: Tensor = _raise_if_invalid(seq_lens, causes)
        return checked
    flag.bitwise_or_(causes.amax())
    return seq_lens.masked_fill(causes != 0, _IMPOSSIBLE_LENGTH)


@torch.library.custom_op("sfi_cuda::_raise_if_invalid", mutates_args=())
def _raise_if_invalid(seq_lens: Tensor, causes: Tensor) -> Tensor:
    """The lengths pass through it, so that a compiler runs it before any kernel that needs them."""
    if bits := max(causes.tolist()):
        raise ValueError(_describe(STEP_CAUSES, bits))
    return seq_lens.clone()


_raise_if_invalid.register_fake(lambda seq_lens, causes: torch.empty_like(seq_lens))


def check_faults() -> None:
    """Raises if a CUDA kernel has met a bad length, page or index since the last check.

    Waits for the current stream of each device that the ops have used. On the CPU there is no need
    for it: the op itself raises.
    """
    for device, flag in list(_flags.items()):
        if bits := int(flag):
            flag.zero_()
            met = f"a kernel on {device} met {_describe(_KERNEL_CAUSES, bits)}"
            cause = _describe(STEP_CAUSES, bits) or met
            raise ValueError(f"{cause}. The results it touched are NaN.")


def _describe(causes: dict[int, str], bits: int) -> str:
    return "; and ".join(cause for bit, cause in causes.items() if bits & bit)
