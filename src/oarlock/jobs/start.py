"""Starts a job's processes. A process that only waits for others never imports torch."""

import importlib
import json
import logging
import tempfile
import threading
from pathlib import Path
from typing import Any

from oarlock import errors, launch
from oarlock.jobs import jobfile, worker
from oarlock.jobs.config import Job
from oarlock.jobs.folder import RunFolder
from oarlock.launch.processes import STOPPED
from oarlock.log import logger
from oarlock.runtime import environment, tuning


def start(job: Job, out: Path, layout: launch.Layout, *, raising: bool = False) -> dict[str, Any] | None:
    """Run this host's part of a job to its end. Return the metrics, if they are on this host.

    If the job's processes fail, they have said why, and this one exits with their code. With `raising`, it
    raises their error instead.
    """
    folder = RunFolder(out)
    # With --nnodes the user has laid the job out, and a scheduler such as srun only starts each host's launcher.
    if environment.described() and layout.nnodes == 1:
        if (layout.workers > 1 or layout.servers) and environment.current().index == 0:
            logger.warning("--workers and --servers are ignored, because this process was started as one of a job")
        environment.ask_for_replicas(layout.replicas)
        return _results(folder) if worker.run_role(job, out) else None
    # Other hosts cannot see the folder and would wait for this one, so there the workers check it together.
    if layout.nnodes == 1 and folder.has_finished(job):
        return _results(folder)
    if layout.node_rank == 0:  # This process is idle meanwhile, and matplotlib takes a second to import.
        threading.Thread(target=_report_module, name="import").start()
    with tempfile.TemporaryDirectory(prefix="oarlock-") as scratch:
        # A file, since a job with thousands of columns is too long for an argument.
        request = Path(scratch, "job.toml")
        request.write_text(jobfile.dumps(job), encoding="utf-8")
        command = ["-m", worker.__name__, str(request), str(out)]
        if code := launch.supervise(command, layout, folder=out):
            raise _error(code, Path(scratch, worker.ERROR)) if raising else SystemExit(code)
    return _results(folder) if layout.node_rank == 0 else None


def _error(code: int, report: Path) -> BaseException:
    if report.exists():
        return errors.from_name(*json.loads(report.read_text()))
    if code in STOPPED:
        return KeyboardInterrupt()
    return errors.OarlockError(f"the job's processes ended with status {code}; the log above says why")


def _results(folder: RunFolder) -> dict[str, Any]:
    if not folder.report.exists():
        folder.write_report(_report_module().render(folder))
    return folder.read_metrics()


def _report_module() -> Any:
    logging.getLogger("matplotlib").setLevel(logging.ERROR)  # It talks of its font cache, which we do not use.
    with tuning.importing():
        return importlib.import_module("oarlock.jobs.report.page")
