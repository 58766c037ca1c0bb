"""A study across processes: in a simulator, or at hospitals."""
