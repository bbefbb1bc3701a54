"""Reusing and saving a KV cache. The method itself needs none of this."""
