"""`oarlock serve`: a model over HTTP."""
