"""Training one model on many workers. `oarlock.fleet` gives its public names."""
