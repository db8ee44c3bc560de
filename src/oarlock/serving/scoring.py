"""Scores files with a saved model, in one plain process."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from numpy.typing import NDArray

from oarlock import fleet
from oarlock.checkpoint import Reader
from oarlock.errors import ConfigError, DataError
from oarlock.jobs import modules
from oarlock.jobs.config import RECORD, Data
from oarlock.jobs.data.datasets import open_to_measure, open_to_score, text_sample
from oarlock.jobs.evaluation import measure, probabilities
from oarlock.jobs.report import summary
from oarlock.log import logger
from oarlock.metrics import unknown_ids
from oarlock.parallel import inputs
from oarlock.serving import loading


def evaluate(path: Path, files: Sequence[str], *, module: str | None = None, **options: Any) -> dict[str, Any]:
    """What `measure` gives for the model on `files`. The options are those of `open_to_score`."""
    data, model, usual = _load(path, module)
    with _recalling_filter(data, options.get("pipe_command")):
        scores = measure(model, open_to_measure(data, files, **options))
    sample = functools.partial(text_sample, data, files, **options)
    for line in unknown_ids.warnings(model, scores["unknown_ids"], usual, scores["rows"], sample):
        logger.warning("%s", line)
    if scores["rows"] and scores["auc"] is None:
        hint = f" Labels other than {' or '.join(map(str, data.positive))} count as 0." if data.positive else ""
        logger.warning("These rows have only one class, so there is no AUC.%s", hint)
    return scores


def predict(
    path: Path, files: Sequence[str], keep: Sequence[str] = (), *, module: str | None = None, **options: Any
) -> Iterator[str]:
    """Yield text with a line for each row, in order: its probabilities and the `keep` columns, separated by tabs."""
    if options.get("max_bad_rows") and not keep:
        raise ConfigError(
            "--max-bad-rows needs --keep COLUMN: once rows are skipped, a line's place no longer names it"
        )
    data, model, usual = _load(path, module)
    schema = data.to_schema().replace(keep=keep)
    counter = unknown_ids.UnknownIds(model, schema.slot_names)
    rows = 0
    with _recalling_filter(data, options.get("pipe_command")):
        dataset = open_to_score(data, files, keep=keep, labels="optional", file_order="given", **options)
        inputs.follow(model, dataset)
        for batch in dataset:
            if len(batch):
                rows += len(batch)
                counter.update(batch.sparse)
                yield _lines(probabilities(model, batch, schema), [batch[name] for name in schema.keep_names])
    if shares := counter.compute():
        logger.info("Share of unknown ids: %s", summary.unknown_shares(shares))
    sample = functools.partial(text_sample, data, files, **options)
    for line in unknown_ids.warnings(model, shares, usual, rows, sample):
        logger.warning("%s", line)


def _load(path: Path, module: str | None) -> tuple[Data, torch.nn.Module, unknown_ids.Shares]:
    """Also returns the shares of unknown ids in the validation rows of the model's job, if it had any."""
    reader = Reader(loading.locate(path))
    model, schema, format, job = loading.rebuild(reader, None if module is None else modules.find(module))
    if not schema.label_names:
        raise ConfigError(f"{path} was trained without a label, so it gives no probabilities; load it with fleet.load")
    data = job.data if job else Data.model_validate(schema.to_dict() | {"train": str(path), "format": format})
    return data, fleet.load(reader.path, model).eval(), reader.meta.get(RECORD, {}).get("unknown_ids", {})


def _lines(scores: NDArray[np.float64], kept: Sequence[NDArray[Any]]) -> str:
    # Arrow writes the fewest digits that read back as the same float.
    columns = [pa.array(column).cast(pa.string()) for column in scores.reshape(len(scores), -1).T]
    for values in kept:
        column = pa.array(values, pa.string())
        for character, escape in (("\\", r"\\"), ("\t", r"\t"), ("\n", r"\n"), ("\r", r"\r")):
            column = pc.replace_substring(column, character, escape)
        columns.append(column)
    lines = pa.ListArray.from_arrays([0, len(scores)], pc.binary_join_element_wise(*columns, "\t"))
    return str(pc.binary_join(lines, "\n")[0].as_py()) + "\n"


@contextlib.contextmanager
def _recalling_filter(data: Data, given: str | None) -> Iterator[None]:
    """A model is data, so the filter that it was trained through never runs unless the user names it again."""
    try:
        yield
    except DataError as error:
        if given or not data.pipe_command:
            raise
        hint = "The model was trained through a pipe_command. If these files need that too, give --pipe-command."
        raise DataError(f"{error}\n{hint}") from None
