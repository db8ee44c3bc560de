"""Showing how training goes: a bar or plain lines, `logs/history.jsonl`, and TensorBoard. Used on worker 0 alone."""

import contextlib
import json
import math
import os
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch

from oarlock.checkpoint import disk
from oarlock.errors import ConfigError
from oarlock.log import logger

# The gap between samples is this share of the time so far, within these limits, so the history grows slowly.
_GAP_SHARE = 0.01
_LEAST_GAP_SECONDS = 0.05
_MOST_GAP_SECONDS = 60.0
_BAR_SECONDS = 0.2
_LINE_SECONDS = 10.0


class History:
    """A sample now and then of the speed, the tables' size, and the mean of each value that has been logged."""

    def __init__(self, folder: Path, shard_rows: Callable[[], list[int]], *, tensorboard: bool) -> None:
        self._path = folder / "logs" / "history.jsonl"
        self._shard_rows = shard_rows
        self._tensorboard = _open_tensorboard(folder / "tensorboard") if tensorboard else None
        self._values: dict[str, list[Any]] = defaultdict(list)
        self._run_began = time.monotonic()
        self.begin_sample(0, 0)

    def begin_attempt(self, step: int, seconds: float, restarts: int) -> None:
        """The attempt starts from a checkpoint that took `seconds` to reach."""
        self._run_began = time.monotonic() - seconds
        with contextlib.suppress(OSError), self._path.open("r+b") as file:
            file.seek(-1, os.SEEK_END)
            if file.read() != b"\n":  # A line that a kill has cut short must spoil no other.
                file.write(b"\n")
        self._append({"step": step, "seconds": seconds, "restarts": restarts})

    def log(self, values: Mapping[str, float | torch.Tensor]) -> None:
        for name, value in values.items():
            # Kept as tensors until they are written, so that a GPU is not made to wait.
            self._values[name].append(value.detach() if isinstance(value, torch.Tensor) else value)

    def log_now(self, step: int, values: Mapping[str, float]) -> None:
        self._append({"step": step, "seconds": time.monotonic() - self._run_began, "values": dict(values)})
        if self._tensorboard is not None:
            for name, value in values.items():
                self._tensorboard.add_scalar(name, value, step)
            self._tensorboard.flush()

    def begin_sample(self, step: int, rows: int) -> None:
        """Measure the next speed from here."""
        self._since = time.monotonic()
        self._step = step
        self._rows = rows
        gap = (self._since - self._run_began) * _GAP_SHARE
        self._due = self._since + min(max(gap, _LEAST_GAP_SECONDS), _MOST_GAP_SECONDS)

    def sample(self, step: int, rows: int, *, even_if_early: bool = False) -> dict[str, float]:
        """Write a sample if one is due, and return its means."""
        now = time.monotonic()
        if step == self._step or (now < self._due and not even_if_early):
            return {}
        means = _take_means(self._values)
        speed = (rows - self._rows) / max(now - self._since, 1e-9)
        shards = self._shard_rows()
        seconds = now - self._run_began
        self._append({"step": step, "seconds": seconds, "rows_per_second": speed, "values": means, "shards": shards})
        if self._tensorboard is not None:
            for name, value in (means | {"rows_per_second": speed, "table_rows": sum(shards)}).items():
                self._tensorboard.add_scalar(name, value, step)
        self.begin_sample(step, rows)
        return means

    def close(self) -> None:
        if self._tensorboard is not None:
            self._tensorboard.close()

    def _append(self, line: dict[str, Any]) -> None:
        disk.check_claim(self._path)  # A job that has lost its folder need not train on until its next checkpoint.
        with contextlib.suppress(OSError), self._path.open("a") as file:
            file.write(json.dumps(line) + "\n")


class Progress:
    """Feeds one loop to the history, and shows it. `fraction` gives how much of the loop is done, if that is known."""

    def __init__(self, history: History, title: str, fraction: Callable[[], float | None], step: int, rows: int):
        self._history = history
        self._title = title
        self._fraction = fraction
        self._rows_before = rows
        self._began = time.monotonic()
        self._shown = self._began
        self._values: dict[str, list[float]] = defaultdict(list)
        self._means: dict[str, float] = {}
        self._bar = _start_bar(title) if sys.stderr is not None and sys.stderr.isatty() else None
        history.begin_sample(step, rows)  # The time between loops does not count against the speed.

    def update(self, step: int, rows: int) -> None:
        self._keep(self._history.sample(step, rows))
        if time.monotonic() - self._shown < (_LINE_SECONDS if self._bar is None else _BAR_SECONDS):
            return
        fraction = self._fraction()
        figures = self._figures(step, rows)
        if self._bar is None:
            logger.info("%s%s: %s", self._title, "" if fraction is None else f" {fraction:.0%}", figures)
        else:
            task = self._bar.task_ids[0]
            self._bar.update(task, total=fraction and 1, completed=fraction, figures=figures, refresh=True)

    def finish(self, step: int, rows: int) -> None:
        self._keep(self._history.sample(step, rows, even_if_early=True))
        logger.info("%s done: %s", self._title, self._figures(step, rows))

    def remove_bar(self) -> None:
        if self._bar is not None:
            self._bar.stop()

    def _keep(self, means: Mapping[str, float]) -> None:
        for name, value in means.items():
            self._values[name].append(value)

    def _figures(self, step: int, rows: int) -> str:
        """The text to show now. Its values are means since the last time."""
        self._shown = time.monotonic()
        self._means = _take_means(self._values) or self._means
        means = [f"{name} {mean:.4f}" for name, mean in self._means.items()]
        speed = (rows - self._rows_before) / max(self._shown - self._began, 1e-9)
        return ", ".join([f"step {step:,}", *means, f"{speed:,.0f} rows/s"])


def _take_means(values: dict[str, list[Any]]) -> dict[str, float]:
    """Empty `values`, and return the mean of each one's finite numbers."""
    finite = {name: list(filter(math.isfinite, map(float, series))) for name, series in values.items()}
    values.clear()
    return {name: statistics.fmean(series) for name, series in finite.items() if series}


def _start_bar(title: str) -> Any:
    from rich import console, progress

    # Markup is off because the title is the user's text.
    bar = progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(20),
        progress.TextColumn("{task.fields[figures]}", markup=False),
        console=console.Console(stderr=True),
        auto_refresh=False,
        transient=True,
        redirect_stdout=False,
    )
    bar.add_task(title, total=None, figures="")
    bar.start()
    return bar


def _open_tensorboard(folder: Path) -> Any:
    try:
        from torch.utils.tensorboard import SummaryWriter
    except ImportError:
        raise ConfigError("TensorBoard scalars need an extra: pip install 'oarlock[tensorboard]'") from None
    return SummaryWriter(str(folder))
