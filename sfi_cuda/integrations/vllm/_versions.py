"""Chooses the hooks for the installed vLLM."""

from __future__ import annotations

import pkgutil
import warnings
from collections.abc import Iterator

import vllm
from packaging.version import Version

from sfi_cuda.integrations.vllm import _v0_32, _v0_36
from sfi_cuda.integrations.vllm._hooks import Hooks

_TESTED = {(0, 32): _v0_32.HOOKS, (0, 35): _v0_36.HOOKS, (0, 36): _v0_36.HOOKS}


def find_hooks() -> Hooks:
    version = Version(vllm.__version__).release[:2]
    if version in _TESTED:
        return _TESTED[version]
    tested = ", ".join(f"{major}.{minor}" for major, minor in _TESTED)
    refusal = f"sfi_cuda's vLLM backend does not support vLLM {vllm.__version__}"
    if version < max(_TESTED):
        raise ValueError(f"{refusal}: it runs on {tested}")
    if lacking := list(missing_parts()):
        raise ValueError(f"{refusal}, which lacks {', '.join(lacking)}: it runs on {tested}")
    warnings.warn(
        f"sfi_cuda is tested on vLLM {tested}. {vllm.__version__} has all that it relies on, "
        "but compare a few answers with stock vLLM's before you serve with it.",
        stacklevel=1,
    )
    return _v0_36.HOOKS


def missing_parts() -> Iterator[str]:
    for path, names in _v0_36.NEEDS.items():
        try:
            owner = pkgutil.resolve_name(path)
        except (ImportError, AttributeError):
            yield path
            continue
        known = {*dir(owner), *getattr(owner, "__dataclass_fields__", ())}
        yield from (f"{path}.{name}" for name in names.split() if name not in known)
