"""`oarlock export`: a built-in model for other runtimes."""
