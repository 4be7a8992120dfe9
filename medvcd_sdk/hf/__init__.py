"""Glue for transformers. Every private name of it that we rely on is in this package."""
