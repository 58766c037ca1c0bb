"""Runtimes carry a strategy's calls from the server to the silos."""
