"""Measures what settings cost in answer quality. docs/quality.md describes the tasks."""
