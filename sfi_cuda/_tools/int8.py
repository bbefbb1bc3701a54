"""`--int8`: gives a model torchao's int8 weights, without ever holding all its 16-bit ones."""

from __future__ import annotations

import ctypes
import re
from typing import Any

import torch
from torch import Tensor, nn

from sfi_cuda._extras import require
from sfi_cuda._tools import memory
from sfi_cuda._tools.terminal import note

# Adapters, and layers whose matrix is used outside them: by MLA, and by Mamba.
_KEPT = re.compile(r"\.(lora_|kv_b_proj|dt_proj)")
_PIECE = 1 << 20  # numbers that are quantized at a time; torchao makes several fp32 copies of them
_PIECES_BETWEEN_TRIMS = 8  # The allocator does not always reuse those copies' memory.
_MADV_PAGEOUT = 21
_FOLIO = 1 << 21  # Linux holds a file in pieces of up to so many bytes, and drops only whole ones.


def require_torchao() -> Any:
    return require("torchao.quantization", "int8", "--int8")


def quantize(model: Any, is_dynamic: bool) -> None:
    """Applies `Int8DynamicActivationInt8WeightConfig` to all but the head, or else
    `Int8WeightOnlyConfig` to all.

    transformers maps a checkpoint's files, so a weight takes memory only from when it is read.
    """
    # In SmolLM3, rounding the head costs more accuracy than rounding all other layers.
    head = set(model.get_output_embeddings().modules()) if is_dynamic else set()
    total, done = model.num_parameters(), 0
    for name, layer in model.named_modules():
        is_wanted = type(layer) is nn.Linear and layer not in head and not _KEPT.search(name)
        if is_wanted and layer.weight.dtype is model.dtype:  # Some routers stay in fp32.
            layer.weight = nn.Parameter(_quantized(layer.weight, is_dynamic), requires_grad=False)
            done += layer.weight.numel()
    if done < total / 3:
        note(f"--int8 covers only {done / total:.0%} of the weights: those of plain linear layers.")


@torch.no_grad()
def _quantized(weight: Tensor, is_dynamic: bool) -> Any:
    torchao = require_torchao()
    kind: Any = (
        torchao.Int8DynamicActivationInt8WeightConfig
        if is_dynamic
        else torchao.Int8WeightOnlyConfig
    )
    outputs, inputs = weight.shape
    codes, scales = torch.empty_like(weight, dtype=torch.int8), weight.new_empty(outputs, 1).float()
    rows, piece = max(_PIECE // inputs, 1), nn.Linear(inputs, 1, bias=False)
    for first in range(0, outputs, rows):
        part = slice(first, first + rows)
        piece.weight = nn.Parameter(weight[part])
        torchao.quantize_(piece, kind(set_inductor_config=False))
        made: Any = piece.weight
        codes[part], scales[part] = made.qdata, made.scale
        _page_out(weight[part])
        if first // rows % _PIECES_BETWEEN_TRIMS == 0:
            memory.trim()
    own = {"zero_point": codes.new_zeros(outputs, 1), "act_quant_kwargs": made.act_quant_kwargs}
    return torchao.Int8Tensor(codes, scales, made.block_size, weight.dtype, **own)


def _page_out(x: Tensor) -> None:
    """Tells Linux that the pages up to this tensor's end are not needed. No contents change."""
    first, end = (at // _FOLIO * _FOLIO for at in (x.data_ptr(), x.data_ptr() + x.nbytes))
    if x.is_cpu:
        ctypes.CDLL(None).madvise(*map(ctypes.c_size_t, (first, end - first, _MADV_PAGEOUT)))
