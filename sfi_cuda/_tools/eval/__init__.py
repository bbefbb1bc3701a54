"""Measures what settings cost in answer quality. docs/commands.md describes the tasks."""
