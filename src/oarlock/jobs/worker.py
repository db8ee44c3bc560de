"""One process of a job: `python -m oarlock.jobs.worker JOB.toml FOLDER`."""

import importlib
import sys
from pathlib import Path

from oarlock import fleet
from oarlock.jobs import jobfile
from oarlock.jobs.config import Job
from oarlock.runtime import tuning


def run_role(job: Job, out: Path) -> bool:
    """Take the role that the environment gives this process, and say whether it was the first worker's."""
    with tuning.importing():
        fleet.init(job.strategy)
    if fleet.is_server():
        fleet.run_server()
        return False
    with tuning.importing():
        from oarlock.jobs.training import train

        importlib.import_module("torch._dynamo")  # The first torch optimizer would, in the midst of the job's clock.
    train(job, out)
    return fleet.is_first_worker()


if __name__ == "__main__":
    run_role(jobfile.read(Path(sys.argv[1])), Path(sys.argv[2]))
