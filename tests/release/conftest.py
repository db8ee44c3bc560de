from jobs.conftest import ended_runs, runs  # noqa: F401
