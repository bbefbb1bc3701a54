"""Class paths in the pickled caches of release 0.2."""

from sfi_cuda.integrations.transformers.cache.unpaged import *  # noqa: F403
