"""A cache that an engine owns, with continuous batching: a slot for each request."""
