"""What a model predicts: each task has its labels, loss, output and metrics."""
