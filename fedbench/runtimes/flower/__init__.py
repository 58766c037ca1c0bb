"""Flower as a transport: its simulation, and a SuperLink that each hospital polls."""
