"""Fusion: choosing groups of nodes, and turning each into scheduled loops."""
