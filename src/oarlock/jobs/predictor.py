"""Scores raw values from memory."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from oarlock.data import from_columns
from oarlock.jobs import recipe
from oarlock.jobs.evaluation import probabilities


class Predictor:
    """A model that `oarlock train` saved, in this process. It needs no `fleet.init`, server or job file.

    Args:
        path: The model's folder, or its run's.

    Attributes:
        schema: The columns that the model was trained on.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        job, self._model = recipe.load(Path(path))
        self.schema = job.data.to_schema()
        self._format = str(job.data.format)

    def predict(self, columns: Mapping[str, Any]) -> NDArray[np.float64]:
        """Probabilities: `[rows]`, or `[rows, n]` for a list of labels.

        `columns` maps each dense and sparse column's name to its raw values, one for each row.
        """
        return probabilities(self._model, from_columns(self.schema, columns, self._format))
