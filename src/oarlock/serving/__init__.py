"""Scoring with a stored model, in one process."""
