"""Chooses the hooks for the installed vLLM."""

from __future__ import annotations

import inspect
import pkgutil
import warnings
from collections.abc import Iterator

import vllm
from packaging.version import Version

from sfi_cuda.integrations.vllm import _v0_32, _v0_36
from sfi_cuda.integrations.vllm._hooks import Hooks

_TESTED: dict[tuple[int, ...], Hooks] = {
    (0, 32): _v0_32.HOOKS,
    (0, 35): _v0_36.HOOKS,
    (0, 36): _v0_36.HOOKS,
}
_NAMES = ", ".join(f"{major}.{minor}" for major, minor in _TESTED)


def release() -> tuple[int, ...]:
    return Version(vllm.__version__).release[:2]


def find_hooks() -> Hooks:
    if release() < max(_TESTED) and release() not in _TESTED:
        raise _refusal("")
    return _TESTED.get(release(), _v0_36.HOOKS)


def check_parts() -> None:
    """A nightly build has a tested version's number, so the number alone proves nothing."""
    if lacking := list(_missing_parts(find_hooks().needs)):
        raise _refusal(f", which lacks {', '.join(lacking)}")
    if release() not in _TESTED:
        warnings.warn(
            f"sfi_cuda is tested on vLLM {_NAMES}. {vllm.__version__} has all that it relies on, "
            "but compare a few answers with stock vLLM's before you serve with it.",
            stacklevel=1,
        )


def _refusal(cause: str) -> ValueError:
    return ValueError(
        f"sfi_cuda's vLLM backend does not support vLLM {vllm.__version__}{cause}: "
        f"it runs on {_NAMES}"
    )


def _missing_parts(needs: dict[str, str]) -> Iterator[str]:
    for path, parts in needs.items():
        try:
            owner = pkgutil.resolve_name(path)
        except (ImportError, AttributeError):
            yield path
            continue
        yield from (f"{path}.{part}" for part in parts.split() if not _has(owner, part))


def _has(owner: object, part: str) -> bool:
    name, _, arguments = part.removesuffix(")").partition("(")
    if name not in {*dir(owner), *getattr(owner, "__dataclass_fields__", ())}:
        return False
    if not arguments:
        return True
    wanted = arguments.split(",")
    own = [x for x in inspect.signature(getattr(owner, name)).parameters if x != "self"]
    return own[: len(wanted)] == wanted
