"""`oarlock.train`: the command of that name, for Python and notebooks."""

import dataclasses
import functools
import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import xxhash

from oarlock import log
from oarlock.checkpoint import disk
from oarlock.data.io import frames
from oarlock.errors import ConfigError, StoreError
from oarlock.jobs import jobfile, start
from oarlock.jobs.config import Job
from oarlock.jobs.data import inference, sources
from oarlock.jobs.folder import fingerprints
from oarlock.jobs.sections import FILE_KEYS
from oarlock.launch import Layout

if TYPE_CHECKING:
    from oarlock.serving.predictor import Predictor


@dataclasses.dataclass
class Trained:
    """A finished run.

    Attributes:
        path: Its folder.
        metrics: What its `metrics.json` holds.
    """

    path: Path
    metrics: dict[str, Any]
    _module: str | None = dataclasses.field(default=None, repr=False)

    @functools.cached_property
    def predictor(self) -> "Predictor":
        """Its model, which is loaded on first use."""
        from oarlock.serving.predictor import Predictor

        return Predictor(self.path, self._module)


def train(
    job_or_data: Any,
    label: str | list[str] | None = None,
    test: Any = None,
    out: str | os.PathLike[str] | None = None,
    *,
    workers: int = 1,
    servers: int = 0,
    replicas: int = 1,
    **keys: Any,
) -> Trained:
    """Train, evaluate and save a model, in processes of its own. Called again alike, it resumes or returns at once.

    Args:
        job_or_data: A job file, or data: files, or a pandas, Polars or Arrow table.
        label: The column to predict, or a list of them.
        test: Data to report on, or a fraction of the rows. With data and no job file, it is a tenth if left out.
        out: The run's folder. Left out, it is under `runs/`, with a name that follows the job and its data.
        keys: Keys of the job: by their own names, as `epochs=3`; by section, as `table={"lr": 0.1}`; or dotted.
            `model="deepfm"` is `model.name`. `valid` may be a table too.

    Examples:
        >>> run = oarlock.train("ten_rows.csv", label="clicked", ignore=["row"], model="lr", epochs=2)
        >>> run.metrics["epochs"]
        2
        >>> run.predictor.predict({"user": ["ann"], "item": [7], "price": [3.5], "tags": [""]}).shape
        (1,)
    """
    log.to_stderr()
    layout = Layout(workers, servers, replicas=replicas)
    is_job_file = isinstance(job_or_data, str | os.PathLike) and os.fspath(job_or_data).lower().endswith(".toml")
    given = {} if is_job_file else {"data.train": job_or_data, "data.test": 0.1}
    given |= {key: value for key, value in {"data.label": label, "data.test": test}.items() if value is not None}
    given |= _dotted(keys)
    tables = {}
    for key in FILE_KEYS:
        if frames.is_table(source := given.get(f"data.{key}")):
            content = frames.to_parquet(source, key)
            name = f"{key}-{xxhash.xxh3_64_hexdigest(content)}.parquet"
            tables[key] = (name, content)
            given[f"data.{key}"] = name
    values = {key: _plain(value) for key, value in given.items()}
    if is_job_file:
        job = jobfile.read(Path(job_or_data), values)
    else:
        job = jobfile.build({}, values, folder=Path(), source="oarlock.train")
    folder = Path(out) if out is not None else _default_folder(job, set(tables))
    disk.check_local(folder)
    for key, (name, content) in tables.items():
        setattr(job.data, key, [_store(folder / "data" / name, content)])
    job = inference.name_columns(sources.separate(job, folder))
    metrics = start.start(job, folder, layout, raising=True)
    return Trained(folder, metrics or {}, job.model.file and job.model.name)


def _dotted(keys: Mapping[str, Any]) -> dict[str, Any]:
    known = jobfile.all_keys()
    found: dict[str, Any] = {}
    for key, value in keys.items():
        if key in Job.model_fields and isinstance(value, Mapping):
            found |= {f"{key}.{name}": each for name, each in value.items()}
        elif key == "model":
            found["model.name"] = value
        else:
            matches = [other for other in known if other.endswith(f".{key}")]
            if len(matches) > 1:
                forms = (f'{other.partition(".")[0]}={{"{key}": ...}}' for other in matches)
                raise ConfigError(f"{key} is a key of several sections; write {' or '.join(forms)}")
            found[matches[0] if matches else key] = value
    return found


def _plain(value: Any) -> Any:
    """The value as TOML would give it."""
    if isinstance(value, Mapping):
        return {key: _plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if isinstance(value, os.PathLike):
        return os.path.abspath(value)  # noqa: PTH100 (a link such as `latest` keeps its name)
    return value.tolist() if hasattr(value, "tolist") else value


def _default_folder(job: Job, tables: set[str]) -> Path:
    """Named after the job and its data, so that a notebook's cell gets a new run once it is edited."""
    files = job.model_copy(update={"data": job.data.model_copy(update=dict.fromkeys(tables))})
    digest = xxhash.xxh32_hexdigest(f"{jobfile.dumps(job)} {fingerprints(files)}".encode())
    return Path("runs", f"{job.model.name.rpartition(':')[2]}-{digest}")


def _store(path: Path, content: bytes) -> str:
    """Workers read a table from a file, and a run resumes only on the same one."""
    try:
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            draft = disk.sibling(path, f"new-{os.getpid()}")
            draft.write_bytes(content)
            draft.replace(path)
    except OSError as error:
        raise StoreError(f"cannot write {path}: {error.strerror}") from None
    return str(path.resolve())
