"""Runs trials, from sites to scores, for every outcome, model and runtime."""
