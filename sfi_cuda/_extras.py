"""Optional dependencies, which load only when they are used."""

_OLDEST_TRANSFORMERS = (5, 17)


def require_transformers() -> None:
    advice = "run `pip install '.[transformers]'` in sfi_cuda's source folder"
    try:
        import transformers
    except ModuleNotFoundError as error:
        raise ImportError(f"this needs transformers ({error}): {advice}") from error
    version = transformers.__version__
    if tuple(int(part) for part in version.split(".")[:2]) < _OLDEST_TRANSFORMERS:
        raise ImportError(f"this needs transformers 5.17 or later, not {version}: {advice}")
