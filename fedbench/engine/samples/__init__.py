"""Benchmarks on torch datasets, with a fixed test set at each silo."""
