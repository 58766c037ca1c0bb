"""Datasets and benchmarks for cross-silo federated learning in medicine."""
