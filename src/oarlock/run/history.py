"""A run's figures over time: a line of JSON now and then in `logs/history.jsonl`, and TensorBoard scalars."""

import contextlib
import json
import math
import os
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch

from oarlock.checkpoint import disk
from oarlock.errors import ConfigError

# The gap between samples is this part of the time so far, within these limits, so the file grows slowly.
_GAP, _LEAST_SECONDS, _MOST_SECONDS = 0.01, 0.05, 60.0


class History:
    """Kept by worker 0. `values` are its own, averaged since the sample before."""

    def __init__(self, folder: Path, shards: Callable[[], list[int]], *, tensorboard: bool) -> None:
        self._path, self._shards = folder / "logs" / "history.jsonl", shards
        self._board = _open_board(folder / "tensorboard") if tensorboard else None
        self._values: dict[str, list[Any]] = {}
        self._since = self._due = 0.0
        self._rows = self._step = 0
        self._origin = time.monotonic()

    def begin(self, step: int, seconds: float, restarts: int) -> None:
        """An attempt begins, from a checkpoint that took `seconds` to reach."""
        self._origin = time.monotonic() - seconds
        with contextlib.suppress(OSError), self._path.open("r+b") as file:
            file.seek(-1, os.SEEK_END)
            if file.read() != b"\n":  # A line that a kill has cut short must spoil no other.
                file.write(b"\n")
        self._append({"step": step, "seconds": seconds, "restarts": restarts})

    def record(self, values: Mapping[str, float | torch.Tensor]) -> None:
        for name, value in values.items():
            # Kept as tensors until they are written, so that a GPU is not made to wait.
            self._values.setdefault(name, []).append(value.detach() if isinstance(value, torch.Tensor) else value)

    def resume(self, step: int, rows: int) -> None:
        """A loop begins. The time since the last one does not count against its speed."""
        self._since, self._step, self._rows = time.monotonic(), step, rows
        self._due = self._since + min(max((self._since - self._origin) * _GAP, _LEAST_SECONDS), _MOST_SECONDS)

    def update(self, step: int, rows: int, *, last: bool = False) -> dict[str, float] | None:
        """Write a sample if one is due, and return its values."""
        if ((now := time.monotonic()) < self._due and not last) or step == self._step:
            return None
        finite = {name: [*filter(math.isfinite, map(float, series))] for name, series in self._values.items()}
        means = {name: sum(series) / len(series) for name, series in finite.items() if series}
        speed, shards = (rows - self._rows) / max(now - self._since, 1e-9), self._shards()
        self._append(
            {"step": step, "seconds": now - self._origin, "rows_per_second": speed, "values": means, "shards": shards}
        )
        if self._board is not None:
            for name, value in (means | {"rows_per_second": speed, "table_rows": sum(shards)}).items():
                self._board.add_scalar(name, value, step)
        self._values = {}
        self.resume(step, rows)
        return means

    def close(self) -> None:
        if self._board is not None:
            self._board.close()

    def _append(self, line: dict[str, Any]) -> None:
        disk.check_claim(self._path)  # A job that has lost its folder need not train on until its next checkpoint.
        with contextlib.suppress(OSError), self._path.open("a") as file:
            file.write(json.dumps(line) + "\n")


def _open_board(folder: Path) -> Any:
    try:
        from torch.utils.tensorboard import SummaryWriter
    except ImportError:
        raise ConfigError("TensorBoard scalars need the package: pip install tensorboard") from None
    return SummaryWriter(str(folder))
