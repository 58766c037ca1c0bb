"""Scores, gaps and intervals."""
