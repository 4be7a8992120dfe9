"""Published benchmarks and users' own tables, read as items."""
