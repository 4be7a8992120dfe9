"""A model together with its prompts: `load(...)` and `.ask(...)`."""
