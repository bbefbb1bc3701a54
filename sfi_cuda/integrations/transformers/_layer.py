"""Class paths in the pickled caches of releases 0.1 and 0.2."""

from sfi_cuda.integrations.transformers.cache.paged import PagedLayer, Shared

__all__ = ["PagedLayer", "Shared"]
