"""Starts a job's processes. A process that only waits for others never imports torch."""

import tempfile
from pathlib import Path
from typing import Any

from oarlock import cluster, launch
from oarlock.jobs import jobfile, worker
from oarlock.jobs.config import Job
from oarlock.jobs.folder import RunFolder


def start(job: Job, out: Path, layout: launch.Layout) -> dict[str, Any] | None:
    """Run this host's part of a job to its end. Return the metrics, if they are on this host.

    If the job's processes fail, they have said why, and this one exits with their code.
    """
    folder = RunFolder(out)
    if cluster.described():
        return folder.read_metrics() if worker.play(job, out) else None
    # Other hosts cannot see the folder and would wait for this one, so there the workers check it together.
    if layout.nnodes == 1 and folder.holds(job):
        return folder.read_metrics()
    with tempfile.TemporaryDirectory(prefix="oarlock-") as scratch:
        # A file, since a job with thousands of columns is too long for an argument.
        request = Path(scratch, "job.toml")
        request.write_text(jobfile.dumps(job), encoding="utf-8")
        if code := launch.supervise(["-m", worker.__name__, str(request), str(out)], layout, folder=out):
            raise SystemExit(code)
    return folder.read_metrics() if layout.node_rank == 0 else None
