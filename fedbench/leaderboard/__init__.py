"""Runs on disk, their verification, and the boards that rank them."""
