"""Small helpers that know nothing of benchmarks: batching, random draws, keys, files and errors."""
