"""Flower as a transport: its simulation, and a SuperLink with a SuperNode at each hospital."""
