"""The one rule for shortcuts: they are taken only where all code is known to be safe.

Replay skips the model's Python. Chunked prefill, checkpoints and prefix reuse show it a prompt in
parts. Both are right only for code that has no side effects and treats each token alike, wherever a
pass begins or ends. No inspection can prove that, so such code is listed here by name, and each
adapter and quantizer has a test in test_shortcuts.py. Anything else runs as in a stock model.

The check trusts what is listed, so a torch module that mixes tokens passes if a user inserts one.
It does not look at transformers' registries, such as a replaced attention or experts function, or
at objects that a listed module merely holds.

The functions return the reason against a shortcut, which `stats` shows, or None.
"""

from __future__ import annotations

import sys
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as global_hooks
from torch.overrides import _get_current_function_mode_stack
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

# Each entry is the start of a full name. timm has the vision towers of some transformers models.
MODULES = (
    *("torch.nn.", "transformers.", "timm.", "bitsandbytes.nn.modules.Linear4bit"),
    *(f"peft.tuners.lora.{x}" for x in ("layer.", "dora.", "torchao.", "bnb.Linear4bit")),
    *("peft.utils.other.", "peft.tuners.trainable_tokens.", "peft.tuners._buffer_dict."),
)
_LORA_VARIANTS = ("peft.tuners.lora.variants.Dora",)
_WEIGHTS = ("torch.Tensor", "torch.nn.", "torchao.", "bitsandbytes.nn.modules.Params4bit")
_HOOKS = (
    "sfi_cuda.",
    "transformers.utils.output_capturing.output_capturing_hook",
    "transformers.modeling_utils.make_inputs_require_grads",
    "peft.tuners.lora.model._adapter_names_pre_forward_hook",
)
_WRAPPERS = (
    *("sfi_cuda.", "compressed_tensors.offload.module.forward"),
    "compressed_tensors.quantization.lifecycle.forward.quantized_forward",
)
# These change no result either. But they cannot be recorded, and each pass through them is costly.
_RUNNERS = ("torch._dynamo.", "accelerate.hooks.new_forward", "accelerate.hooks.AlignDevicesHook")
# The listed classes and their files hold functions of these packages. Another one was put there.
_PACKAGES = {"torch", "transformers", "timm", "peft", "torchao", "bitsandbytes", "sfi_cuda"}
_PACKAGES |= {"accelerate", "einops", "huggingface_hub", "kernels", "numpy", "safetensors"}
_PACKAGES |= {"compressed_tensors", "typing_extensions", *sys.stdlib_module_names}
_HARMLESS = ("use_cache", "return_dict", "tokenizer")  # arguments
_COMPILED = ("__compiled_fn", "__resume_at")  # torch.compile leaves these in a model's file.


_is_own_program = False


@contextmanager
def own_program() -> Iterator[None]:
    """For the commands, in whose process no user's code runs. A function that has been replaced
    there is a profiler's or a test's. Modules, hooks and weights come from a checkpoint, and count.
    """
    global _is_own_program
    before, _is_own_program = _is_own_program, True
    try:
        yield
    finally:
        _is_own_program = before


def why_not_skip(module: nn.Module, cache: object, is_decoder: bool) -> str | None:
    """The rule. Replay and chunks happen inside the decoder's pass, and reuse around the model."""
    parts = list(module.modules())
    if module.training or any(isinstance(x, nn.Dropout) and x.training and x.p for x in parts):
        return "the model is in training mode"
    if reason := active_mode() or unknown_part(module, is_decoder):
        return reason
    for namespace in (*parts, *definitions(parts), cache, *type(cache).__mro__, torch, Tensor):
        for name, x in vars(namespace).items():
            if not callable(x) or isinstance(x, type) or name.startswith(_COMPILED):
                continue
            is_wrapper = name in ("forward", "generate") and isinstance(namespace, nn.Module)
            if not (is_wrapper or is_library_function(x)):
                return f"the function {name} has been replaced"
    return None


def why_not_split(decoder: Any, arguments: dict[str, Any], known: Collection[str]) -> str | None:
    """What a prompt in parts needs beside `why_not_skip`. The caller splits `known` arguments."""
    config = decoder.config
    for name, x in arguments.items():
        if not (x is None or x is False or name in (*_HARMLESS, *known)):
            return f"the call has {name}"
    for name, x in vars(config).items():
        if name.lstrip("_").startswith("output_") and x is True:
            return f"the config has {name}"
    is_bidirectional = getattr(config, "use_bidirectional_attention", None) in (True, "all")
    if is_bidirectional or not getattr(config, "is_causal", True):
        return "the attention is not causal"
    # Without position_ids, RoBERTa and its like number a pass's tokens by skipping their padding.
    counts = any(hasattr(type(x), "create_position_ids_from_input_ids") for x in decoder.modules())
    if counts and arguments.get("position_ids") is None:
        return "the model counts positions by its padding tokens"
    return None


def rotates_alike(config: Any, one: int, other: int) -> bool:
    """Whether passes that end at these lengths give a token the same rotary embedding."""
    rope = getattr(config, "rope_parameters", None) or {}
    for own in (rope, *(x for x in rope.values() if isinstance(x, dict))):
        if "dynamic" in str(own.get("rope_type")):
            if max(one, other) > config.max_position_embeddings:
                return False
        elif own.get("rope_type") == "longrope" or "long_mscale" in own:
            limit = own["original_max_position_embeddings"]
            if (one > limit) != (other > limit):
                return False
    return True


def unknown_part(
    root: nn.Module, is_decoder: bool = False, modules: tuple[str, ...] = MODULES
) -> str | None:
    """The first module, hook or weight that is not listed."""
    if global_hooks._global_forward_hooks or global_hooks._global_forward_pre_hooks:
        return "there is a forward hook on all modules"
    known_wrappers = _WRAPPERS if is_decoder else _WRAPPERS + _RUNNERS
    for path, module in root.named_modules():
        own, subject = vars(module), f"the module {path or type(module).__name__}"
        is_compiled = _name_of(module) == "torch._dynamo.eval_frame.OptimizedModule"
        if is_decoder and (is_compiled or module._compiled_call_impl is not None):
            return f"{subject} is compiled"
        held = own["_parameters"]  # compressed-tensors has a mapping that may load them on access.
        devices = {str(getattr(held, name, "")) for name in ("onload_device", "offload_device")}
        if is_decoder and len(devices) > 1:
            return f"{subject} is offloaded"
        is_listed = _name_of(module).startswith(modules) or is_compiled
        if not (is_listed and is_library_function(type(module).forward)):
            return f"{subject} has code of its own"
        # Hooks on the decoder itself run around the shortcut.
        hooks = hooks_of(module) if path or not is_decoder else []
        wrappers = [] if is_compiled else [*_wrappers(module)]
        if not (_all_in(hooks, _HOOKS) and _all_in(wrappers, known_wrappers)):
            return f"{subject} has a hook, or a forward of its own"
        if not _all_in(own.get("lora_variant", {}).values(), _LORA_VARIANTS):
            return f"{subject} has a variant of LoRA"
        if modules is MODULES and not _has_known_weights(module):
            return f"{subject} has weights or a quantization of an unknown kind"
    return None


def active_mode() -> str | None:
    if torch.is_grad_enabled():
        return "gradients are enabled"
    return "a torch mode is active" if has_users_mode() else None


def has_users_mode() -> bool:
    """Whether a torch mode of the user's must see each op."""
    if torch.compiler.is_compiling():
        return False  # It has been traced with the rest.
    ops, calls = _get_current_dispatch_mode_stack(), _get_current_function_mode_stack()
    if any(_name_of(x).startswith("sfi_cuda.") for x in ops):
        return False  # A step is being recorded, which happens only without a user's mode.
    return bool(ops) or not _all_in(calls, ("sfi_cuda.", "torch.utils._device.DeviceContext"))


def hooks_of(module: nn.Module) -> list[Any]:
    return [*module._forward_hooks.values(), *module._forward_pre_hooks.values()]


def definitions(modules: list[nn.Module]) -> list[object]:
    """The namespaces in which the modules look up their code."""
    kinds = {type(module) for module in modules}
    files = {sys.modules[x.__module__] for x in kinds if x.__module__ in sys.modules}
    return [*{base for kind in kinds for base in kind.__mro__[:-1]}, *files, nn.functional]


def plain_tensors(weight: Any) -> list[Tensor]:
    """The tensors that make up a quantized or a sparse weight."""
    if hasattr(weight, "__tensor_flatten__"):
        parts = (getattr(weight, name) for name in weight.__tensor_flatten__()[0])
        return [x for part in parts for x in plain_tensors(part)]
    return [weight] if weight.layout is torch.strided else [weight.values()]


def _has_known_weights(module: nn.Module) -> bool:
    """Activations may be quantized too, but not with a scale that spans a pass's tokens."""
    scheme = vars(module).get("quantization_scheme")  # compressed-tensors'
    kinds = [scheme.input_activations, scheme.output_activations] if scheme else []
    if any(x and x.dynamic and x.strategy not in ("token", "group") for x in kinds):
        return False
    for x in (*module._parameters.values(), *module._buffers.values()):
        if x is None or type(x) in (Tensor, nn.Parameter):
            continue
        if not _name_of(x).startswith(_WEIGHTS) or hasattr(x, "input_quant_func"):
            return False
        if (activations := getattr(x, "act_quant_kwargs", None)) is not None:  # torchao's
            granularity = type(getattr(activations, "granularity", None)).__name__
            if granularity not in ("PerRow", "PerToken", "PerGroup"):
                return False
    return True


def _wrappers(module: nn.Module) -> Iterator[Any]:
    """What has been put around the forward method of this one module, from the outside in."""
    if (hook := vars(module).get("_hf_hook")) is not None:  # accelerate's wrapper calls it.
        yield from getattr(hook, "hooks", [hook])
    forward = vars(module).get("forward", type(module).forward)
    while forward not in (type(module).forward, MethodType(type(module).forward, module)):
        yield forward
        if forward is None:  # The last one does not say what it calls, so it counts as unknown.
            return
        forward = getattr(forward, "__wrapped__", None)


def _all_in(objects: Iterable[Any], listed: tuple[str, ...]) -> bool:
    return all(_name_of(x).startswith(listed) for x in objects)


def is_library_function(code: Any) -> bool:
    """A library's decorator proves nothing about the function inside it."""
    while code is not None and not _is_own_program:
        if _name_of(code).partition(".")[0] not in _PACKAGES:
            return False
        if isinstance(code, partial):
            return all(map(is_library_function, filter(callable, (code.func, *code.args))))
        code = getattr(code, "__dict__", {}).get("__wrapped__")
    return True


def _name_of(code: Any) -> str:
    """Where it was really defined. `functools.wraps` changes only the names that are shown."""
    while isinstance(code, partial | MethodType):
        code = code.func if isinstance(code, partial) else code.__func__
    if isinstance(code, FunctionType):
        return f"{code.__globals__.get('__name__')}.{code.__code__.co_name}"
    return f"{type(code).__module__}.{type(code).__qualname__}"
