from jobs.conftest import clicks, ended_runs, runs  # noqa: F401
