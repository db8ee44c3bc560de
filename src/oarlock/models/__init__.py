"""The built-in models, which `registry` lists. Each maps a `Batch` to outputs shaped like its label."""
