"""A training loop that checkpoints, stops when asked and resumes; and saving and loading models."""
