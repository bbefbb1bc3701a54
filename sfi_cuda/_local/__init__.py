"""A cache that the library owns: its pages, their growth, and crops and reorders."""
