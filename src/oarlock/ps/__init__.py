"""Parameter servers, and the workers' side of them. Nothing here imports torch."""
