"""The controller for engines with continuous batching, which own the cache and its block tables."""
