"""Showing how training goes: a bar on a terminal, and plain lines anywhere else."""

import sys
import time
from collections.abc import Callable, Mapping
from typing import Any

from oarlock.log import logger

_BAR_SECONDS, _LINE_SECONDS = 0.2, 10.0


class Progress:
    """For one pass over a dataset. Figures are averaged since they were last shown."""

    def __init__(self, title: str, fraction: Callable[[], float | None]) -> None:
        self._title, self._fraction = title, fraction
        self._start = self._shown = time.monotonic()
        self._values: dict[str, list[float]] = {}
        self._text = ""
        self._bar: Any = None
        if sys.stderr is not None and sys.stderr.isatty():
            from rich import console, progress

            # Markup is off because the title is the user's text.
            self._bar = progress.Progress(
                progress.TextColumn("{task.description}", markup=False),
                progress.BarColumn(20),
                progress.TextColumn("{task.fields[figures]}", markup=False),
                console=console.Console(stderr=True),
                auto_refresh=False,
                transient=True,
                redirect_stdout=False,
            )
            self._task = self._bar.add_task(title, total=None, figures="")
            self._bar.start()

    def record(self, values: Mapping[str, float]) -> None:
        for name, value in values.items():
            self._values.setdefault(name, []).append(value)

    def update(self, step: int, rows: int) -> None:
        if time.monotonic() - self._shown < (_LINE_SECONDS if self._bar is None else _BAR_SECONDS):
            return
        fraction, figures = self._fraction(), self._figures(step, rows)
        if self._bar is None:
            logger.info("%s%s: %s", self._title, "" if fraction is None else f" {fraction:.0%}", figures)
        else:
            self._bar.update(self._task, total=fraction and 1, completed=fraction, figures=figures, refresh=True)

    def finish(self, step: int, rows: int) -> None:
        logger.info("%s done: %s", self._title, self._figures(step, rows))

    def close(self) -> None:
        if self._bar is not None:
            self._bar.stop()

    def _figures(self, step: int, rows: int) -> str:
        self._shown, values, self._values = time.monotonic(), self._values, {}
        means = "".join(f"{name} {sum(series) / len(series):.4f}, " for name, series in values.items())
        self._text = means or self._text
        return f"step {step:,}, {self._text}{rows / max(self._shown - self._start, 1e-9):,.0f} rows/s"
