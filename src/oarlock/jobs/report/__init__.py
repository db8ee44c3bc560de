"""A finished job's results, in words and as a page."""
