"""Combining the workers' dense gradients, and keeping their weights equal."""
