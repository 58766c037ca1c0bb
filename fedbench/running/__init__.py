"""Performing a run, and its folder."""
