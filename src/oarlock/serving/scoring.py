"""Scores files with a saved model, in one plain process."""

import contextlib
import functools
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet
import torch
from numpy.typing import NDArray

from oarlock import fleet
from oarlock.checkpoint import Reader, disk
from oarlock.data import Batch, InMemoryDataset, Schema
from oarlock.data.io.files import find_files
from oarlock.errors import ConfigError, DataError, StoreError
from oarlock.jobs import devices, modules
from oarlock.jobs.config import RECORD, Job
from oarlock.jobs.data.datasets import open_to_measure, open_to_score, text_sample, without_items
from oarlock.jobs.report import summary
from oarlock.log import logger
from oarlock.metrics import unknown_ids
from oarlock.metrics.unknown_ids import Shares
from oarlock.models.retrieval.base import Retriever
from oarlock.nn.embedding import tables_of
from oarlock.overlap import overlapped
from oarlock.parallel import inputs
from oarlock.runtime import headroom
from oarlock.serving import loading
from oarlock.serving.version import Version
from oarlock.table.cells import row_cells
from oarlock.tasks.evaluation import add_importance, measure
from oarlock.tasks.objective import Objective

_WRITERS = {".parquet": pyarrow.parquet.ParquetWriter, ".csv": pyarrow.csv.CSVWriter}


def evaluate(
    path: Path,
    files: Sequence[str],
    *,
    module: str | None = None,
    device: str = "auto",
    by: str | None = None,
    importance: bool = False,
    **options: Any,
) -> dict[str, Any]:
    """What `measure` gives for the model on `files`. The options are those of `open_to_score`."""
    job, model, objective, usual_unknown = _load(path, module, device)
    with _hinting_at_pipe_command(job, options.get("pipe_command")):
        rows = open_to_measure(job, files, keep=[by] if by else [], **options)
        scores = measure(model, objective, rows, by=by)
        if importance:
            reading = {key: options[key] for key in ("pipe_command", "max_bad_rows") if key in options}
            held = InMemoryDataset(files, rows.schema, format=rows.format, batch_size=rows.batch_size, **reading)
            add_importance(model, objective, held, scores)
    sample = functools.partial(text_sample, job, files, **options)
    for line in unknown_ids.warnings(model, scores["unknown_ids"], usual_unknown, scores["rows"], sample):
        logger.warning("%s", line)
    if scores.get("logloss") is not None and scores["auc"] is None:
        positive = job.data.positive
        hint = f" Labels other than {' or '.join(map(str, positive))} count as 0." if positive else ""
        logger.warning("These rows have only one class, so there is no AUC.%s", hint)
    return scores


def predict(path: Path, files: Sequence[str], keep: Sequence[str] = (), **options: Any) -> Iterator[str]:
    """Yield text with a line for each row, in order: its predictions and the `keep` columns, separated by tabs."""
    for scored in _score(path, files, keep, **options):
        # Arrow writes the fewest digits that read back as the same float.
        columns = [
            column.cast(pa.string()) if column.type == pa.float64() else _escaped(column) for column in scored.columns
        ]
        if len(scored):
            lines = pa.ListArray.from_arrays([0, len(scored)], pc.binary_join_element_wise(*columns, "\t"))
            yield str(pc.binary_join(lines, "\n")[0].as_py()) + "\n"


def predict_to_file(path: Path, files: Sequence[str], out: Path, keep: Sequence[str] = (), **options: Any) -> int:
    """Write what `predict` gives as Parquet or CSV, and count the rows. `out` appears only once it is whole."""
    disk.check_local(out)
    if (make_writer := _WRITERS.get(out.suffix.lower())) is None:
        raise ConfigError(f"--out {out}: the name must end in {' or '.join(_WRITERS)}")
    if out.exists() and any(Path(file.path).resolve() == out.resolve() for file in find_files(files)):
        raise ConfigError(f"--out {out} is among the files to score, and would replace that one; give another name")
    batches = _score(path, files, keep, **options)
    schema = next(batches).schema
    if len(set(schema.names)) < len(schema):
        raise ConfigError(f"the columns would be {', '.join(schema.names)}; leave the repeated one out of --keep")
    draft = disk.sibling(out, f"new-{os.getpid()}")
    rows = 0
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        with make_writer(str(draft), schema) as writer:
            for scored in batches:
                writer.write_batch(scored)
                rows += len(scored)
        draft.replace(out)
    except OSError as error:
        raise StoreError(f"cannot write {out}: {error.strerror or error}") from None
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()
    return rows


def _score(
    path: Path,
    files: Sequence[str],
    keep: Sequence[str],
    module: str | None = None,
    workers: int = 1,
    device: str = "auto",
    top: int | None = None,
    **options: Any,
) -> Iterator[pa.RecordBatch]:
    """The predictions and the kept columns, in order. The first batch has no rows."""
    if options.get("max_bad_rows") and not keep:
        raise ConfigError(
            "--max-bad-rows needs --keep COLUMN: once rows are skipped, a line's place no longer names it"
        )
    job, model, objective, usual_unknown = _load(path, module, device, for_threads=workers > 1)
    schema = job.to_schema().replace(keep=keep)
    if (top := objective.top_count(top)) is None:
        names = [f"prediction_{label}" for label in schema.label_names] if schema.has_label_list else ["prediction"]
    else:
        job = without_items(job)
        assert isinstance(model, Retriever)
        names = [f"top_{rank + 1}" for rank in range(min(top, len(model.catalogue.ids)))]
    kind = pa.float64() if top is None else pa.string()
    fields = [(name, kind) for name in names] + [(name, pa.string()) for name in schema.keep_names]
    columns = pa.schema(fields)
    yield pa.record_batch([[] for _ in fields], columns)

    def scored(batch: Batch) -> tuple[pa.RecordBatch, NDArray[np.int64]]:
        scores = objective.predict(model, batch, top).reshape(len(batch), -1)
        table = pa.record_batch([*scores.T, *(batch[name] for name in schema.keep_names)], columns)
        return table, counter.count(batch.sparse)

    counter = unknown_ids.UnknownIds(model, schema.slot_names)
    rows = 0
    with _hinting_at_pipe_command(job, options.get("pipe_command")):
        dataset = open_to_score(job, files, keep=keep, labels="optional", file_order="given", **options)
        inputs.follow(model, dataset)
        batches = filter(len, dataset)
        for table, counts in map(scored, batches) if workers == 1 else overlapped(scored, batches, workers):
            rows += len(table)
            counter.counts += counts
            yield table
    if shares := counter.compute():
        logger.info("Share of unknown ids: %s", summary.unknown_shares(shares))
    sample = functools.partial(text_sample, job, files, **options)
    for line in unknown_ids.warnings(model, shares, usual_unknown, rows, sample):
        logger.warning("%s", line)


def _load(
    path: Path, module: str | None, device: str, *, for_threads: bool = False
) -> tuple[Job, torch.nn.Module, Objective, Shares]:
    """Also returns the shares of unknown ids in the validation rows of the model's job, if it had any."""
    reader = Reader(loading.locate(path))
    module_class = None if module is None else modules.find(module)
    model, schema, format, job, objective = loading.rebuild(reader, module_class)
    if job is None and not schema.label_names:
        raise ConfigError(f"{path} was trained without a label, so it gives no probabilities; load it with fleet.load")
    if for_threads or _is_large(reader, model):
        version = Version.load(path, module_class, device)
        model = version.model
        vars(model)["_served_tables"] = version.tables  # The modules hold them only weakly.
        inputs.restore(model, reader.manifest.inputs)
    else:
        fleet.load(reader.path, model.to(devices.choose(device))).eval()
    return job or _job_of(schema, format), model, objective, reader.meta.get(RECORD, {}).get("unknown_ids", {})


def _is_large(reader: Reader, model: torch.nn.Module) -> bool:
    """Whether the model's own tables would take much of the memory, or spill to a folder of the host that trained."""
    specs = {name: module._backing.spec for name, module in tables_of(model).items()}
    stored = reader.manifest.tables
    needed = sum(stored[name].rows * 4 * row_cells(spec) for name, spec in specs.items() if name in stored)
    return any(spec.memory is not None for spec in specs.values()) or needed > headroom.available() // 2


def _job_of(schema: Schema, format: str) -> Job:
    """For a model that a script saved: a job that reads files as the script's dataset did."""
    data = schema.replace(continuous=(), nullable=()).to_dict() | {"train": "files", "format": format}
    named = schema.continuous_names | schema.nullable_names
    tasks = {name: {"loss": "mse" if name in schema.continuous_names else "bce"} for name in named}
    return Job.model_validate({"data": data, "tasks": tasks})


def _escaped(column: pa.Array) -> pa.Array:
    for character, escape in (("\\", r"\\"), ("\t", r"\t"), ("\n", r"\n"), ("\r", r"\r")):
        column = pc.replace_substring(column, character, escape)
    return column


@contextlib.contextmanager
def _hinting_at_pipe_command(job: Job, given: str | None) -> Iterator[None]:
    """Remind the user of the job's `pipe_command` after bad data. A stored command never runs unless named again."""
    try:
        yield
    except DataError as error:
        if given or not job.data.pipe_command:
            raise
        hint = "The model was trained through a pipe_command. If these files need that too, give --pipe-command."
        raise DataError(f"{error}\n{hint}") from None
