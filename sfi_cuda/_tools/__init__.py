"""The commands: generate, bench, eval and check."""
