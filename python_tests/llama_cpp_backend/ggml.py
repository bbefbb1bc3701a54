"""Enough of ggml, through ctypes, to run attention nodes on torch's memory as llama.cpp does."""

import ctypes
import os
from ctypes import c_bool, c_char_p, c_float, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path

import torch

LLAMA_CPP = Path(os.environ["SFI_TEST_LLAMA_CPP"])
BACKEND = os.environ["SFI_TEST_BACKEND"]
TYPES = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 30}


class Arena(ctypes.Structure):
    _fields_ = (("bytes", c_size_t), ("memory", c_void_p), ("no_alloc", c_bool))


_library = ctypes.CDLL(str(LLAMA_CPP / "build/bin/libggml.so"))
P = c_void_p
_SIGNATURES = {
    "init": (P, Arena),
    "free": (None, P),
    "new_tensor_1d": (P, P, c_int, c_int64),
    "view_4d": (P, P, P, *[c_int64] * 4, *[c_size_t] * 4),
    "set_name": (P, P, c_char_p),
    "get_data": (P, P),
    "flash_attn_ext": (P, P, P, P, P, P, c_float, c_float, c_float),
    "flash_attn_ext_add_sinks": (None, P, P),
    "soft_max_ext": (P, P, P, P, c_float, c_float),
    "new_graph": (P, P),
    "build_forward_expand": (None, P, P),
    "backend_load": (P, c_char_p),
    "backend_reg_get_proc_address": (P, P, c_char_p),
    "backend_init_by_name": (P, c_char_p, c_char_p),
    "backend_free": (None, P),
    "backend_supports_op": (c_bool, P, P),
    "backend_graph_compute": (c_int, P, P),
    "backend_cpu_buffer_from_ptr": (P, P, c_size_t),
    "backend_buffer_free": (None, P),
    "backend_tensor_alloc": (c_int, P, P, P),
    "backend_view_init": (c_int, P),
}
for _name, (_result, *_arguments) in _SIGNATURES.items():
    _function = getattr(_library, f"ggml_{_name}")
    _function.restype, _function.argtypes = _result, _arguments


def call(name, *arguments):
    return getattr(_library, f"ggml_{name}")(*arguments)


REGISTRY = call("backend_load", BACKEND.encode())
assert REGISTRY
set_threads = ctypes.CFUNCTYPE(None, P, c_int)(
    call("backend_reg_get_proc_address", REGISTRY, b"ggml_backend_set_n_threads")
)


class Graph:
    def __enter__(self):
        self.context, self.buffers, self.bases = call("init", Arena(1 << 20, None, True)), [], {}
        return self

    def __exit__(self, *_):
        for buffer in self.buffers:
            call("backend_buffer_free", buffer)
        call("free", self.context)

    def place(self, node, x):
        storage = x.untyped_storage()
        self.buffers.append(
            call("backend_cpu_buffer_from_ptr", storage.data_ptr(), storage.nbytes())
        )
        assert call("backend_tensor_alloc", self.buffers[-1], node, storage.data_ptr()) == 0

    def tensor(self, x):
        """Tensors that share a storage become views of one ggml tensor."""
        storage, item = x.untyped_storage(), x.element_size()
        if storage.data_ptr() not in self.bases:
            base = call("new_tensor_1d", self.context, TYPES[x.dtype], storage.nbytes() // item)
            self.place(self.bases.setdefault(storage.data_ptr(), base), x)
        x = x[(None,) * (4 - x.dim())]
        strides = (item * n for n in x.stride()[2::-1])
        base, offset = self.bases[storage.data_ptr()], item * x.storage_offset()
        view = call("view_4d", self.context, base, *x.shape[::-1], *strides, offset)
        assert call("backend_view_init", view) == 0
        return view

    def attention(self, q, k, v, mask, scale, softcap=0.0, sinks=None, max_bias=0.0, name="q"):
        """q, k and v are [streams, tokens, heads, dim], and the mask [streams, queries, cells]."""
        inputs = [self.tensor(x.transpose(1, 2)) for x in (q, k, v)]
        call("set_name", inputs[0], name.encode())
        inputs.append(None if mask is None else self.tensor(mask[:, None]))
        node = call("flash_attn_ext", self.context, *inputs, scale, max_bias, softcap)
        if sinks is not None:
            call("flash_attn_ext_add_sinks", node, self.tensor(sinks))
        return node


def attend(backend, q, k, v, *arguments, **options):
    out = torch.full((*q.shape[:3], v.shape[3]), torch.nan)
    with Graph() as g:
        node = g.attention(q, k, v, *arguments, **options)
        assert call("backend_supports_op", backend, node)
        g.place(node, out)
        graph = call("new_graph", g.context)
        call("build_forward_expand", graph, node)
        assert call("backend_graph_compute", backend, graph) == 0
    return out
