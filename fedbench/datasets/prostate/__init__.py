"""Prostate biopsy cohorts: the public ones in two releases, and a synthetic stand-in."""
