"""A second device for a machine that has one: it computes on the CPU, under another name."""

import torch
from accelerate.hooks import AlignDevicesHook, add_hook_to_module
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

DEVICE = torch.device("meta")


class Elsewhere(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, held):
        tensor = cls._make_wrapper_subclass(
            cls, held.shape, held.stride(), held.storage_offset(), dtype=held.dtype, device=DEVICE
        )
        tensor.held = held
        return tensor

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        raise AssertionError("used outside SecondDevice")


def _efficient_attention(q, k, v, bias, wants_lse, dropout=0.0, is_causal=False, scale=None):
    """The CPU has no such kernel. Like CUDA's, this takes no groups, and pads its log-sum-exp."""
    assert (q.shape[1], q.shape[3] % 8, bias, wants_lse) == (k.shape[1], 0, None, True)
    attend = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    out, lse = attend(q, k, v, dropout, is_causal, scale=scale)
    padded = torch.nn.functional.pad(lse, (0, -q.shape[2] % 32), value=torch.nan)
    return out, padded, torch.tensor(0), torch.tensor(0)


def _cudnn_attention(q, k, v, bias, wants_lse, dropout=0.0, is_causal=False, scale=None):
    """Like CUDA's, this takes groups, and its log-sum-exp has a fourth dimension."""
    assert (bias, wants_lse) == (None, True)
    attend = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    out, lse = attend(q, k, v, dropout, is_causal, scale=scale)
    return out, lse[..., None], None, None, q.shape[2], k.shape[2], None, None, None


class SecondDevice(TorchDispatchMode):
    """Like a real one, it refuses every op but a copy that mixes its tensors with the CPU's."""

    def __init__(self, prefers_cudnn=False):
        super().__init__()
        self.ops, self._prefers_cudnn = set(), prefers_cudnn

    @staticmethod
    def place(module):
        for part in module.modules():
            for name, weight in part._parameters.items():
                part._parameters[name] = None if weight is None else Elsewhere(weight.detach())
        hook = AlignDevicesHook(io_same_device=True)
        add_hook_to_module(module, hook)
        hook.execution_device = DEVICE

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        tensors = [x for x in tree_leaves((args, kwargs)) if torch.is_tensor(x) and x.dim()]
        there = any(isinstance(x, Elsewhere) for x in tree_leaves((args, kwargs)))
        if op is torch.ops.aten.copy_.default:
            there = isinstance(args[0], Elsewhere)
        elif there:
            assert all(isinstance(x, Elsewhere) for x in tensors), f"{op} mixes devices"
            self.ops.add(op.overloadpacket.__name__)
        if kwargs.get("device") is not None:
            there, kwargs["device"] = kwargs["device"] == DEVICE, torch.device("cpu")
        args, kwargs = tree_map_only(Elsewhere, lambda x: x.held, (args, kwargs))
        if op is torch.ops.aten._scaled_dot_product_efficient_attention.default:
            result = _efficient_attention(*args, **kwargs)
        elif op is torch.ops.aten._scaled_dot_product_cudnn_attention.default:
            result = _cudnn_attention(*args, **kwargs)
        elif op is torch.ops.aten._fused_sdp_choice.default and there and self._prefers_cudnn:
            result = torch.nn.attention.SDPBackend.CUDNN_ATTENTION.value
        else:
            result = op(*args, **kwargs)
        return tree_map_only(torch.Tensor, Elsewhere, result) if there else result
