"""Runs a method inside transformers' own `generate`, on a twin of the model."""
