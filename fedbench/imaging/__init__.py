"""Scans: their holding, and the design of folds and then an external silo."""
