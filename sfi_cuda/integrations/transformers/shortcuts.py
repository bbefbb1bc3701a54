"""What runs when a model is called: only library code, or the user's own too?

A shortcut that skips or repeats Python is safe only with the first.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import partial
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as everywhere
from torch.overrides import _get_current_function_mode_stack
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from sfi_cuda.integrations.transformers.override import Override

_LIBRARIES = ("torch", "transformers", "peft", "torchao", "bitsandbytes", "kernels", "sfi_cuda")
_HELPERS = {*sys.stdlib_module_names, "typing_extensions", "numpy", "einops"}
_HELPERS |= {"huggingface_hub", "accelerate", "safetensors"}
_FUNCTIONS = (FunctionType, MethodType, partial)
# Attributes of a module that a forward pass never reads.
_IDLE = (
    "_backward",
    "_state_dict",
    "_load_state_dict",
    "_non_persistent",
    "_forward_hooks_",
    "_forward_pre_hooks_",
)


def _package_of(code: Any) -> str:
    """A wrapper takes the name of the function that it wraps, but keeps its own globals."""
    while isinstance(code, partial):
        code = code.func
    name = getattr(code, "__globals__", {}).get("__name__") or getattr(code, "__module__", "")
    return str(name).partition(".")[0]


def _is_library(code: object) -> bool:
    return _package_of(code) in _LIBRARIES


def _users_function_in(namespace: object) -> str | None:
    for name, x in vars(namespace).items():
        if type(x) in _FUNCTIONS and not (_is_library(x) or _package_of(x) in _HELPERS):
            return name
    return None


def hooks_of(module: nn.Module) -> list[Callable[..., Any]]:
    return [*module._forward_hooks.values(), *module._forward_pre_hooks.values()]


def has_users_mode() -> bool:
    """Whether a torch mode of the user's must see each op."""
    if torch.compiler.is_compiling():
        return False  # It has been traced with the rest.
    ops = _get_current_dispatch_mode_stack()
    if any(map(_is_ours, ops)):
        return False  # A step is being recorded, which it is only without one.
    calls = _get_current_function_mode_stack()
    return bool(ops) or not all(type(x) is DeviceContext or _is_ours(x) for x in calls)


def _is_ours(mode: object) -> bool:
    return type(mode).__module__.startswith("sfi_cuda.")


_LINEAR_FORWARD = nn.Linear.forward if _is_library(nn.Linear.forward) else None


def runs_stock_linear(module: Any) -> bool:
    """Whether its weight is all that it does. torchao, for one, replaces the weight alone."""
    return (
        type(module) is nn.Linear
        and type(module.weight) in (Tensor, nn.Parameter)
        and not (module.weight.is_meta or hooks_of(module) or "forward" in module.__dict__)
        and not (everywhere._global_forward_hooks or everywhere._global_forward_pre_hooks)
        and nn.Linear.forward is _LINEAR_FORWARD
        and nn.functional.linear is torch._C._nn.linear
        and not has_users_mode()
    )


def has_users_code(module: nn.Module) -> bool:
    """On it or inside it. accelerate's way to offload weights is none."""
    code = [
        *everywhere._global_forward_hooks.values(),
        *everywhere._global_forward_pre_hooks.values(),
    ]
    for part in module.modules():
        code += [*hooks_of(part), part.forward, type(part).forward]
    return not {*_LIBRARIES, "accelerate"}.issuperset(map(_package_of, code))


def users_code_in(decoder: nn.Module, cache: object) -> str | None:
    """Says where it is, if there is any. Hooks on the decoder itself run around it."""
    if everywhere._global_forward_hooks or everywhere._global_forward_pre_hooks:
        return "there is a forward hook on all modules"
    if has_users_mode():
        return "a torch mode is active"
    if decoder.training:
        return "the model is in training mode"
    own = vars(decoder).get("forward")
    while isinstance(own, Override):
        own = own.__wrapped__
    for name, module in decoder.named_modules():
        # transformers' own hooks collect hidden states, which become outputs.
        hooks = hooks_of(module) if name else []
        if not all(map(_is_library, hooks)) or (name and "forward" in vars(module)):
            return f"the module {name} has a hook, or a forward of its own"
        if not _is_library(type(module).forward if name or own is None else own):
            return f"the module {name or type(module).__name__} has code of its own"
        if module._compiled_call_impl is not None or hasattr(module, "_torchdynamo_orig_callable"):
            return f"the module {name} is compiled"
    parts = list(decoder.modules())[1:]
    for namespace in (*parts, *_definitions(parts), cache, *type(cache).__mro__, torch, Tensor):
        if function := _users_function_in(namespace):
            return f"the function {function} has been replaced"
    return None


def _definitions(modules: list[nn.Module]) -> list[object]:
    """Their classes, the Python modules of those, and torch's functions."""
    kinds = {type(module) for module in modules}
    files = {sys.modules[x.__module__] for x in kinds if x.__module__ in sys.modules}
    return [*{base for kind in kinds for base in kind.__mro__[:-1]}, *files, nn.functional]


class Watch:
    """Notices any change to what a decoder's Python reads, except to the values of its tensors."""

    def __init__(self, decoder: Any) -> None:
        modules = list(decoder.modules())
        self._live: list[Any] = [*map(vars, _definitions(modules))]
        self._live += [everywhere._global_forward_hooks, everywhere._global_forward_pre_hooks]
        for attributes in map(vars, (decoder.config, *modules)):
            self._live.append(attributes)
            self._live += [
                x
                for name, x in attributes.items()
                if isinstance(x, dict | list | set) and not name.startswith(_IDLE)
            ]
        self._seen = [x.copy() for x in self._live]
        weights = (*decoder.parameters(), *decoder.buffers())
        self._quantized = [x for x in weights if type(x) not in (Tensor, nn.Parameter)]
        self._their_parts = [vars(x).copy() for x in self._quantized]
        self._tensors = [x for weight in weights for x in plain_tensors(weight)]
        self._memory = [x.detach() for x in self._tensors]
        self.weight_bytes = sum(x.nbytes for x in self._tensors)

    def has_changed(self) -> bool:
        with torch._C.DisableTorchFunction():
            try:  # Objects are compared by identity first, so only a new array is looked at.
                return (
                    self._live != self._seen
                    or list(map(vars, self._quantized)) != self._their_parts
                    or not all(map(Tensor.is_set_to, self._tensors, self._memory))
                )
            except (RuntimeError, ValueError):
                return True


def plain_tensors(weight: Any) -> list[Tensor]:
    """A quantized weight is made of several, and so is a sparse one."""
    if hasattr(weight, "__tensor_flatten__"):
        parts = (getattr(weight, name) for name in weight.__tensor_flatten__()[0])
        return [x for part in parts for x in plain_tensors(part)]
    return [weight] if weight.layout is torch.strided else [weight.values()]


def behaviour_of(model: nn.Module) -> object:
    """Equal to an earlier one while no code, hook or plain attribute of a module has changed."""
    device = next(model.parameters()).device.type
    seen: list[object] = [nn.functional.linear, *everywhere._global_forward_hooks.values()]
    seen += everywhere._global_forward_pre_hooks.values()
    if torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device):
        seen.append(torch.get_autocast_dtype(device))
    for module in model.modules():
        own = vars(module)
        seen += [type(module).forward, own.get("forward"), *hooks_of(module)]
        seen += [x for x in own.values() if type(x) in (bool, int, float, str)]
    return seen
