"""One process of a job: `python -m oarlock.jobs.worker JOB.toml FOLDER`."""

import importlib
import json
import sys
from pathlib import Path

from oarlock import fleet
from oarlock.checkpoint import disk
from oarlock.errors import OarlockError, PeerError
from oarlock.jobs import jobfile
from oarlock.jobs.config import Job
from oarlock.runtime import tuning

# The file beside the job's in which a mistake is left for the process that started the job.
ERROR = "error.json"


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


def main(request: Path, out: Path) -> None:
    try:
        run_role(jobfile.read(request), out)
    except OarlockError as error:
        if not isinstance(error, PeerError):
            disk.replace_file(request.with_name(ERROR), json.dumps([type(error).__name__, str(error)]))
        raise


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
