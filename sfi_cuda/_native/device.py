"""The little that the Python side needs to know of devices."""

from __future__ import annotations

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sfi_cuda._native import extension


def is_async_device(tensor: Tensor) -> bool:
    """Whether the host runs ahead of this tensor's device, so that reading it means waiting."""
    return tensor.is_cuda


def mark_static(tensor: Tensor) -> Tensor:
    """Tells torch.compile that this tensor keeps its address, so a CUDA graph may write to it."""
    torch._dynamo.mark_static_address(tensor)
    return tensor


def ints(numbers: list[int] | list[list[int]], like: Tensor) -> Tensor:
    """Sends numbers to the device without waiting for it."""
    pin = like.is_cuda and not torch.compiler.is_compiling()
    host = torch.tensor(numbers, dtype=torch.int32, device="cpu", pin_memory=pin)
    return host.to(like.device, non_blocking=True)


def send(numbers: NDArray[np.int32], target: Tensor) -> None:
    """Writes them into `target` without waiting for its device."""
    host = torch.from_numpy(numbers)
    target.copy_(host.pin_memory() if target.is_cuda else host, non_blocking=True)


def multiprocessors(device: torch.device) -> int:
    """How many parts of the device share a kernel's work."""
    if device.type != "cuda":
        return 1
    return int(torch.cuda.get_device_properties(device).multi_processor_count)


def is_capturing(tensor: Tensor) -> bool:
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()


def choose(name: str | None) -> torch.device:
    """The device that a command was told to use, or the best one."""
    try:
        device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
    except RuntimeError as error:
        raise ValueError(f"--device is {name!r}, but must be cpu, cuda or cuda:N") from error
    if device.type == "cpu":
        return device
    if device.type != "cuda" or (device.index or 0) >= torch.cuda.device_count():
        raise ValueError(f"--device is {name!r}, but there is no such CPU or CUDA device")
    if not extension.has_cuda():
        raise ValueError("this build is CPU-only: build it with nvcc, or pass --device cpu")
    return device


def describe(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"the CPU's {extension.get_isa()} kernels"


def torch_multiplies_faster(dtype: torch.dtype) -> bool:
    """Whether large products on the CPU are torch's. Ours are tuned only for x86's vectors, and use
    neither AMX nor Arm's matrix instructions."""
    return not extension.get_isa().startswith("avx") or (
        dtype is torch.bfloat16 and extension.HAS_AMX
    )
