"""A process's place in its job and on its host. `environment`, `tuning` and `background` import no torch."""
