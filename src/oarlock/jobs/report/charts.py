"""The report's charts, as SVG."""

import contextlib
import io
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.backends.backend_svg import FigureCanvasSVG
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator

from oarlock.profiler import phases

Line = dict[str, Any]
BY_PHASE = "Time by phase"

_STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",  # The browser draws the text, and has fonts for every language.
    "text.parse_math": False,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#8b95a1",
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#eceff2",
    "legend.frameon": False,
}
_GREY = "#8b95a1"
_LIGHT_GREY = "#b9c0c9"
_RED = "#c0392b"
_PHASE_COLOURS = "#e6a23c #2a9d8f #1f5fa8 #6c9bd2 #a9c8ea #9b59b6 #d35454 #84cfc4 #24324a #8c6d46 #c4cad1"


class Charts:
    """Each method adds a chart to `drawn`, under its title, if there is anything to show."""

    def __init__(self) -> None:
        self.drawn: dict[str, str] = {}

    def over_time(self, title: str, history: Sequence[Line], values: Sequence[float | None]) -> None:
        """One value for each line of the history. Work that a restart undid is grey."""
        if all(value is None for value in values):
            return
        with self._chart(title, "seconds", "") as axes:
            kept: list[tuple[float, float]] = []
            for line, value in zip(history, values, strict=True):
                if line.get("restarts"):
                    lost = [point for point in kept if point[0] > line["seconds"]]
                    kept = [point for point in kept if point[0] <= line["seconds"]]
                    if lost:
                        axes.plot(*zip(*kept[-1:], *lost, strict=True), color=_LIGHT_GREY, linewidth=1.2)
                    axes.axvline(line["seconds"], color=_RED, linestyle=":", linewidth=1)
                if value is not None:
                    kept.append((line["seconds"], value))
            if kept:
                axes.plot(*zip(*kept, strict=True), color="C0", linewidth=1.2, marker=_marker(kept))
            axes.set_xlim(left=0)
            if max(value or 0 for value in values) >= 1000:
                axes.set_ylim(bottom=0)
                axes.yaxis.set_major_formatter(EngFormatter(sep=""))

    def against_diagonal(self, title: str, x: str, y: str, lines: Mapping[str, Sequence[Sequence[float]]]) -> None:
        if not (lines := {name: line for name, line in lines.items() if line[0]}):
            return
        with self._chart(title, x, y) as axes:
            top = max(max(values) for line in lines.values() for values in line) or 1.0
            axes.plot([0, top], [0, top], color=_GREY, linestyle="--", linewidth=1)
            drawn = [axes.plot(*line, marker=_marker(line[0]))[0] for line in lines.values()]
            if len(lines) > 1:
                axes.legend(drawn, list(lines), loc="lower right", frameon=True, edgecolor="none")

    def shards(self, rows: Sequence[int]) -> None:
        if len(rows) < 2 or not any(rows):
            return
        title = f"Rows by shard (largest {max(rows) * len(rows) / sum(rows):.2f} times the mean)"
        with self._chart(title, "shard", "") as axes:
            axes.bar(range(len(rows)), rows, width=0.6)
            axes.set_xlim(-1, len(rows))
            axes.set_xticks([k for k in MaxNLocator(integer=True).tick_values(0, len(rows)) if k in range(len(rows))])
            axes.yaxis.set_major_formatter(EngFormatter(sep=""))

    def phases(self, workers: Mapping[str, Mapping[str, float]]) -> None:
        if not workers:
            return
        height = 1.3 + 0.3 * len(workers)
        with self._chart(BY_PHASE, "milliseconds for each step", "", (10.8, height), (0.75, 0.55)) as axes:
            starts = [0.0] * len(workers)
            for phase, colour in zip(phases.ALL, _PHASE_COLOURS.split(), strict=True):
                if any(widths := [1000 * times[phase] for times in workers.values()]):
                    axes.barh(list(workers), widths, 0.7, starts, color=colour, label=phase)
                    starts = [start + width for start, width in zip(starts, widths, strict=True)]
            axes.invert_yaxis()
            axes.grid(False, axis="y")
            axes.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=6, handlelength=1, borderaxespad=0.2)

    @contextlib.contextmanager
    def _chart(
        self,
        title: str,
        x: str,
        y: str,
        size: tuple[float, float] = (3.6, 2.5),
        margins: tuple[float, float] = (0.6, 0.1),
    ) -> Iterator[Axes]:
        """`margins` are the left and the top one, in inches. Fixed ones spare the automatic layout's second drawing."""
        with matplotlib.rc_context(_STYLE | {"svg.hashsalt": title}), warnings.catch_warnings(action="ignore"):
            width, height = size
            left, top = margins
            figure = Figure(size)
            axes = figure.add_axes((left / width, 0.45 / height, 1 - (left + 0.1) / width, 1 - (top + 0.45) / height))
            axes.set(xlabel=x, ylabel=y)
            axes.locator_params(nbins=5)
            yield axes
            text = io.StringIO()
            FigureCanvasSVG(figure).print_svg(text, metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
        self.drawn[title] = "<svg" + text.getvalue().partition("<svg")[2]


def _marker(points: Sequence[Any]) -> str:
    return "." if len(points) < 30 else ""
