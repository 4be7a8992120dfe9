"""The contracts for adapters, loaders and methods, and their discovery through pluggy."""
