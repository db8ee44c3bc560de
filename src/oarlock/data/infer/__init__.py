"""Choosing a schema for files that nobody has described."""
