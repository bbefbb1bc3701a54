"""A transformers cache whose full-attention layers are paged."""
