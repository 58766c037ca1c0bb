"""The Flower apps and NVFlare jobs that the first release wrote import these names."""
