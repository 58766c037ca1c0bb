"""What methods are compared with. `engine.benchmark.Reference` is their contract."""
