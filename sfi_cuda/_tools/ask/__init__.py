"""Answering prompts, for `generate`, `chat` and `compare`."""
