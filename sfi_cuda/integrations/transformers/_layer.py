"""Class paths in the pickled caches of releases 0.1 and 0.2."""

from sfi_cuda.integrations.transformers.cache import paged

PagedLayer, Shared = paged.PagedLayer, paged.CacheState
