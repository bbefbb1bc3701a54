"""A class path in the pickled caches of releases 0.1 and 0.2."""

from sfi_cuda.integrations.transformers.models import hybrid

PagedHybridLayer = hybrid.PagedHybridLayer
