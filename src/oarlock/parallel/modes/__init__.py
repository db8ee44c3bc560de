"""What a step does in each mode, around the dense optimizer's own update."""
