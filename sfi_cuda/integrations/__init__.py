"""Adapters that translate a host's calls. They hold none of the method's logic."""
