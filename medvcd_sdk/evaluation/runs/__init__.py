"""Running a grid of models, methods and datasets into a folder that can be resumed."""
