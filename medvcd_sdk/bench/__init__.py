"""Time and memory, as ratios to the bare model's `generate` in one interleaved run."""
