"""The files that a job adds to its run's folder: `job.toml`, `model/`, `state/`, `metrics.json` and `report.html`."""

import contextlib
import json
import re
from pathlib import Path
from typing import Any

from oarlock import checkpoint
from oarlock.checkpoint import disk, nesting, redact
from oarlock.data.io.files import find_files
from oarlock.data.io.fingerprint import fingerprint, scripts_of
from oarlock.errors import ConfigError, PeerError, StoreError
from oarlock.jobs import jobfile
from oarlock.jobs.config import RECORD, Job
from oarlock.jobs.sections import FILE_KEYS
from oarlock.log import logger
from oarlock.run.changes import file_changes, indented, shown
from oarlock.transport import storage

# Keys that decide nothing about the model. Bad rows keep their places in the batches, whatever the allowance.
_MAY_CHANGE = (
    "train.checkpoint_every",
    "train.tensorboard",
    "train.device",
    "table.gpu_memory",
    "table.memory",
    "table.folder",
    "data.max_bad_rows",
)
_OWN_FILES = re.compile(
    r"job\.toml|(metrics|status|trace)\.json|report\.html|(model|state|checkpoints|tensorboard)/.*"
    r"|logs/(run\.log|launcher\.log|history\.jsonl|findings\.json)"
)


class RunFolder:
    """A run's folder. Only the first worker, and the launcher on its host, may touch it."""

    def __init__(self, path: Path) -> None:
        disk.check_local(path)
        self.path = path
        self.job = path / "job.toml"
        self.model = path / "model"
        self.state = path / "state"
        self.metrics = path / "metrics.json"
        self.findings = path / "logs" / "findings.json"
        self.report = path / "report.html"

    def has_job(self) -> bool:
        """Whether a job has begun here."""

        def first_line() -> bytes:
            with self.job.open("rb") as file:
                return file.readline(1000)

        try:
            return storage.retrying(first_line, self.job) == jobfile.HEADER.encode()
        except OSError:
            return False

    def owns(self, file: Path) -> bool:
        """Whether a file below this folder is one that a run writes."""
        return bool(_OWN_FILES.fullmatch(file.relative_to(self.path).as_posix()))

    def has_finished(self, job: Job) -> bool:
        """Whether `job` has finished here. Refuses a folder where running it would overwrite other work."""
        if self.path.exists() and not self.path.is_dir():
            raise ConfigError(f"{self.path} is a file; give --out a folder")
        if not self.has_job():
            for path in (self.job, self.model, self.state, self.metrics, self.report):
                if path.exists():
                    raise ConfigError(f"this run would overwrite {path}, which no job wrote; give --out another folder")
            return False
        if not self.metrics.exists():
            return False
        if (record := checkpoint.Reader(self.model).meta.get(RECORD)) is None:
            raise ConfigError(f"{self.model} has been replaced since the job ended; give --out another folder")
        before = fixed_keys(record["job"])
        chosen = record["chosen"]
        if "unknown_ids" not in record:  # An older run, whose model and pooling had fixed defaults.
            chosen = [*chosen, "table.pooling"]
            job = job.filled({"model.name": "dnn"}) if job.is_auto else job
        now = fixed_keys(job.to_dict())
        if job.is_auto and "model.name" in chosen:
            del now["model.name"]
        differences = [
            f"{key} was {shown(before.get(key))} and is now {shown(now.get(key))}"
            for key in before | now
            if before.get(key) != now.get(key) and (key in now or key not in chosen)
        ]
        self._refuse("of a different job", differences)
        changes = {key: file_changes(key, record["files"][key], found) for key, found in fingerprints(job).items()}
        self._refuse("of different code", changes.pop("model.name", []))
        self._refuse("on different data", [line for lines in changes.values() for line in lines])
        logger.info("%s has already finished this job. To train again, delete it or give another --out.", self.path)
        return True

    def checkpointed_job(self) -> dict[str, Any] | None:
        """The `job` that `fleet.Run` stored in the newest checkpoint that opens, if there is one."""
        for path in sorted(self.path.glob("checkpoints/step-*[0-9]"), reverse=True):
            with contextlib.suppress(StoreError):
                return dict(checkpoint.Reader(path).meta["identity"]["job"])
        return None

    def _refuse(self, what: str, differences: list[str]) -> None:
        if differences:
            advice = "Give --out another folder, or delete this one."
            raise ConfigError(f"{self.path} holds a finished run {what}:\n{indented(differences)}\n{advice}")

    def write_job(self, job: Job) -> None:
        """Record the resolved job. It can be run again, so it keeps any password, and is then for its owner's eyes."""
        _publish(self.job, jobfile.dumps(job), private=job != job.redacted())

    def write_results(self, metrics: dict[str, Any], findings: dict[str, Any]) -> None:
        """Record what the report shows, and then the metrics, which marks the run as finished."""
        self.report.unlink(missing_ok=True)
        _publish(self.findings, json.dumps(findings))
        _publish(self.metrics, json.dumps(metrics, indent=2, allow_nan=False) + "\n")

    def write_report(self, page: str) -> None:
        _publish(self.report, page)

    def read_metrics(self) -> dict[str, Any]:
        """The results of a finished run."""
        try:
            return dict(nesting.parse_json(storage.retrying(self.metrics.read_bytes, self.metrics)))
        except (OSError, ValueError, TypeError) as error:
            raise StoreError(f"cannot read {self.metrics}: {error}. Delete it and run the job again.") from None


def fixed_keys(job: dict[str, Any]) -> dict[str, Any]:
    """The dotted keys and values of a job that must stay the same from one attempt to the next."""
    flat = {f"{section}.{key}": value for section, keys in job.items() for key, value in keys.items()}
    # Data may move. Its fingerprints say whether it is the same.
    flat |= {f"data.{key}": "files" for key in FILE_KEYS if isinstance(job["data"].get(key), list)}
    return {key: value for key, value in redact.commands(flat).items() if key not in _MAY_CHANGE}


def fingerprints(job: Job) -> dict[str, Any]:
    """What tells the files of `data.train`, `data.valid`, `data.test` and `model.name` from others."""
    sources = {f"data.{key}": getattr(job.data, key) for key in FILE_KEYS}
    sources["model.name"] = job.model.file and [job.model.file]
    scripts = {"data.train": scripts_of(job.data.pipe_command, job.data.pipe_folder)}
    listed = {key: paths for key, paths in sources.items() if isinstance(paths, list)}
    return {key: fingerprint(find_files(paths), scripts.get(key, ())) for key, paths in listed.items()}


def _publish(path: Path, text: str, *, private: bool = False) -> None:
    try:
        disk.replace_file(path, text, private=private)
    except OSError as error:
        kind = PeerError if storage.is_transient(error) else StoreError
        raise kind(f"cannot write {path}: {error.strerror}") from None
