"""Scores files with a saved model, in one plain process."""

import contextlib
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from oarlock.errors import ConfigError, DataError
from oarlock.jobs import recipe
from oarlock.jobs.config import Data
from oarlock.jobs.datasets import open_to_measure, open_to_score
from oarlock.jobs.evaluation import measure, probabilities

log = logging.getLogger("oarlock")


def evaluate(path: Path, files: Sequence[str], **options: Any) -> dict[str, Any]:
    """The model's `rows`, `auc` and `logloss` on `files`. The options are those of `open_to_score`."""
    job, model = recipe.load(path)
    with _recalling_filter(job.data, options.get("pipe_command")):
        scores = measure(model, open_to_measure(job.data, files, **options), job.data.to_schema())
    if scores["rows"] and scores["auc"] is None:
        hint = f" Labels other than {' or '.join(map(str, job.data.positive))} count as 0." if job.data.positive else ""
        log.warning("These rows have only one class, so there is no AUC.%s", hint)
    return scores


def predict(path: Path, files: Sequence[str], keep: Sequence[str] = (), **options: Any) -> Iterator[str]:
    """Yield text with a line for each row, in order: its probabilities and the `keep` columns, separated by tabs."""
    if options.get("max_bad_rows") and not keep:
        raise ConfigError(
            "--max-bad-rows needs --keep COLUMN: once rows are skipped, a line's place no longer names it"
        )
    job, model = recipe.load(path)
    names = job.data.to_schema().replace(keep=keep).keep_names
    with _recalling_filter(job.data, options.get("pipe_command")):
        for batch in open_to_score(job.data, files, keep=keep, labels="optional", file_order="given", **options):
            if len(batch):
                yield _lines(probabilities(model, batch), [batch[name] for name in names])


def _lines(scores: NDArray[np.float64], kept: Sequence[NDArray[Any]]) -> str:
    # Arrow writes the fewest digits that read back as the same float.
    columns = [pa.array(column).cast(pa.string()) for column in scores.reshape(len(scores), -1).T]
    for values in kept:
        column = pa.array(values, pa.string())
        for character, escape in (("\t", r"\t"), ("\n", r"\n"), ("\r", r"\r")):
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
        hint = (
            f"The model was trained through `{data.pipe_command}`. If these files need that too, give --pipe-command."
        )
        raise DataError(f"{error}\n{hint}") from None
