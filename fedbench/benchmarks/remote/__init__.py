"""Benchmarks across processes: what a server and each hospital are given, and what each does with it."""
