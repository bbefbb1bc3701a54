"""How CUDA kernels report bad data: a flag on each device, read when the host can wait."""

from __future__ import annotations

import torch
from torch import Tensor

from sfi_cuda import _device
from sfi_cuda._memory import lasting

# The bits of sfi_fault.
_CAUSES = {
    1: "a length out of range in seq_lens, recent_start, packed_lens or counts (in a patched "
    "model: an attention_mask that changes the padding of earlier tokens)",
    2: "a page out of range in block_table, or a record in sketch_table",
    4: "indices that are out of range or do not ascend",
}

_flags: dict[torch.device, Tensor] = {}


def fault_flag(tensor: Tensor) -> Tensor | None:
    if not (isinstance(tensor, Tensor) and _device.runs_ahead(tensor)):
        return None
    if tensor.device not in _flags:
        if _device.capturing(tensor):
            raise RuntimeError("run an op of sfi_cuda once on this device before capturing a graph")
        with torch.inference_mode(False):
            _flags[tensor.device] = lasting(torch.zeros(1, dtype=torch.int32, device=tensor.device))
    return _flags[tensor.device]


def check_faults() -> None:
    """Raises if a CUDA kernel has met a bad length, page or index since the last check.

    Waits for the current stream of each device that the ops have used. On the CPU there is no need
    for it: the op itself raises.
    """
    for device, flag in list(_flags.items()):
        if bits := int(flag):
            flag.zero_()
            causes = "; and ".join(cause for bit, cause in _CAUSES.items() if bits & bit)
            raise ValueError(f"a kernel on {device} met {causes}. The results it touched are NaN.")
