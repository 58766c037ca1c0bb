"""The kinds of data that a benchmark can have. Each has a file, and `base` has their contract."""
