"""Experiments: datasets, runs, scores and reports. Importing this package never imports torch."""
