"""`report.html`: one page on a finished run, which needs no network and runs no script."""

import contextlib
import os
import re
from collections.abc import Iterable, Sequence
from html import escape
from pathlib import Path
from typing import Any

from oarlock.checkpoint import nesting, redact
from oarlock.jobs import jobfile
from oarlock.jobs.config import Job
from oarlock.jobs.folder import RunFolder
from oarlock.jobs.report import summary
from oarlock.jobs.report.charts import BY_PHASE, Charts, Line
from oarlock.run.failover import losses

_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1c2430; background: #fff; max-width: 1080px; margin: 2em auto;
  padding: 0 1em; overflow-wrap: anywhere }
h1 { font-size: 1.5em } h2 { font-size: 1.1em; margin-top: 1.6em }
th { text-align: left; padding-right: 2em; color: #5b6675; font-weight: normal; white-space: pre; vertical-align: top }
.verdict { background: #f1f6fb; border-left: 4px solid #1f77b4; padding: .6em 1em; margin: 1.2em 0 }
.warning { background: #fdf3e7; border-left: 4px solid #e6a23c; padding: .6em 1em }
.verdict p { margin: .2em 0 } .verdict p:nth-child(2) { font-weight: 600 }
.charts { display: grid; grid-template-columns: repeat(auto-fill, minmax(300px, 1fr)); gap: 1em }
figure { margin: 0 } figure.wide { grid-column: 1 / -1 } figcaption { font-weight: 600; font-size: .9em }
svg { width: 100%; height: auto } svg text { font-family: system-ui, sans-serif !important }
pre { background: #f6f7f9; padding: 1em; white-space: pre-wrap }
"""
_CHARTED = {"auc": "AUC", "rmse": "RMSE", "recall@10": "recall@10"}
_ON_RESTARTS = "Grey lines are work that was lost and done again. Phases and the verdict cover the last attempt."


def render(folder: RunFolder) -> str:
    metrics = folder.read_metrics()
    history = _json_lines(folder.path / "logs" / "history.jsonl")
    findings = next(iter(_json_lines(folder.findings)), {})
    job = jobfile.read(folder.job)
    figures = "".join(
        f"<figure{' class=wide' if title == BY_PHASE else ''}><figcaption>{escape(title)}</figcaption>{svg}</figure>"
        for title, svg in _charts(history, findings).items()
    )
    verdict = "".join(f"<p>{escape(line)}</p>" for line in findings.get("verdict", ()))
    warnings = "".join(f'<p class="warning">{escape(line)}</p>' for line in findings.get("warnings", ()))
    restarts = [
        (f"Restart {line['restarts']}", f"from step {line['step']:,}, the red line at {line['seconds']:,.1f} s")
        for line in history
        if line.get("restarts")
    ]
    failovers = [
        (f"Lost {line['lost']}", f"at step {line['step']:,}, which cost {line['seconds']:.1f} s and no finished step")
        for line in losses.read(folder.path)
        if line["seconds"] is not None
    ]
    causes = _redacted(_text(folder.path / "logs" / "launcher.log"), job)
    title = escape(f"Oarlock run: {Path(os.path.abspath(folder.path)).name}")  # noqa: PTH100
    return f"""<!doctype html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>{title}</title><style>{_STYLE}</style></head><body>
<h1>{title}</h1>
{_table([*summary.results(metrics, most_slots=None), ("Restarts", str(metrics["restarts"]))])}
{warnings}
<div class="verdict">{verdict}</div>
<div class="charts">{figures}</div>
{f"<h2>Failovers</h2>{_table(failovers)}" if failovers else ""}
{f"<h2>Restarts</h2>{_table(restarts)}<p>{_ON_RESTARTS}</p>" if restarts else ""}
{f"<pre>{escape(causes)}</pre>" if causes else ""}
<h2>Job</h2><pre>{escape(jobfile.dumps(job.redacted()))}</pre>
</body></html>
"""


def _charts(history: Sequence[Line], findings: dict[str, Any]) -> dict[str, str]:
    charts = Charts()
    curves = findings.get("curves", {})
    rows = findings.get("curves_of")
    charts.over_time("Training loss", history, [line.get("values", {}).get("loss") for line in history])
    for name in dict.fromkeys(name for line in history for name in line.get("values", ())):
        kind, _, rest = name.partition("/")
        metric, _, label = rest.partition("/")
        if kind == "validation" and metric in _CHARTED:
            title = f"Validation {_CHARTED[metric]}{' of ' if label else ''}{label}"
            charts.over_time(title, history, [line.get("values", {}).get(name) for line in history])
    for key, title, x, y in (
        ("roc", "ROC", "false positive rate", "true positive rate"),
        ("calibration", "Calibration", "predicted rate", "actual rate"),
    ):
        charts.against_diagonal(f"{title} on {rows} rows", x, y, {name: own[key] for name, own in curves.items()})
    charts.over_time("Rows a second", history, [line.get("rows_per_second") for line in history])
    charts.over_time("Table rows", history, [sum(line.get("shards", ())) or None for line in history])
    charts.shards(next((line["shards"] for line in reversed(history) if "shards" in line), ()))
    charts.phases(findings.get("phases", {}))
    return charts.drawn


def _table(rows: Iterable[tuple[str, str]]) -> str:
    lines = "".join(f"<tr><th>{escape(name)}</th><td>{escape(text)}</td></tr>" for name, text in rows)
    return f"<table>{lines}</table>"


def _json_lines(path: Path) -> list[Line]:
    lines = []
    for text in _text(path).splitlines():
        with contextlib.suppress(ValueError):  # A kill can cut a line short.
            lines.append(nesting.parse_json(text))
    return lines


def _redacted(log: str, job: Job) -> str:
    """Errors name the filter and the files."""
    if command := job.data.pipe_command:
        log = log.replace(command, redact.digest(command))
    return re.sub(r"\S+://\S+", lambda match: redact.url(match[0]), log)


def _text(path: Path) -> str:
    return path.read_text("utf-8", "replace") if path.is_file() else ""
