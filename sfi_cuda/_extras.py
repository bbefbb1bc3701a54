"""Optional dependencies, which load only when they are used."""

import importlib
from types import ModuleType

_OLDEST_TRANSFORMERS = (5, 17)


def require(module: str, extra: str, purpose: str = "this") -> ModuleType:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ImportError(f"{purpose} needs {module} ({error}): {_advice(extra)}") from error


def require_transformers() -> None:
    version = require("transformers", "transformers").__version__
    if tuple(int(part) for part in version.split(".")[:2]) < _OLDEST_TRANSFORMERS:
        raise ImportError(
            f"this needs transformers 5.17 or later, not {version}: {_advice('transformers')}"
        )


def _advice(extra: str) -> str:
    return f"run `pip install '.[{extra}]'` in sfi_cuda's source folder"
