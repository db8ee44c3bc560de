"""The commands that train and score: `train`, `evaluate`, `predict` and `demo`."""

import json
import os
import shlex
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from oarlock.cli.options import Master, MaxRestarts, Nnodes, NodeRank, Profile, Replicas, Servers, Workers
from oarlock.errors import ConfigError
from oarlock.runtime import environment

if TYPE_CHECKING:
    from oarlock.jobs.config import Job
    from oarlock.launch import Layout


def _without_job(metavar: str, text: str) -> Any:
    return typer.Option(metavar=metavar, help=text, rich_help_panel="Without a job file")


def _with_tabs(text: str | None) -> str | None:
    return text and text.replace(r"\t", "\t")


Model = Annotated[Path, typer.Argument(metavar="MODEL", help="A model's folder, or its run's.")]
Files = Annotated[list[str], typer.Argument(metavar="DATA...", help="Files, folders or globs.")]
Format = Annotated[str | None, typer.Option(metavar="NAME", help="The files' format, if it is not the model's.")]
Separator = Annotated[
    str | None,
    typer.Option(metavar="TEXT", help="What divides a CSV row's fields, such as :: or \\t.", callback=_with_tabs),
]
Quoting = Annotated[
    bool | None, typer.Option(help='Whether " quotes a CSV field, or is ordinary text.', show_default=False)
]
Encoding = Annotated[str | None, typer.Option(metavar="NAME", help="That of the text, such as gbk or cp1252.")]
PipeCommand = Annotated[str | None, typer.Option(metavar="COMMAND", help="A shell command to filter each file.")]
Module = Annotated[
    str | None, typer.Option(metavar="FILE.py:CLASS", help="The code of a model that is not built in. It is run.")
]
Device = Annotated[str, typer.Option(metavar="auto|cpu|cuda", help="Where the model runs.")]
MaxBadRows = Annotated[int, typer.Option(min=0, help="How many unreadable rows to skip.")]
Overrides = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Override a job's key, as in train.epochs=3.")
]


def train(
    source: Annotated[list[str], typer.Argument(metavar="JOB.toml | DATA...", help="A job file, or training data.")],
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="The run's folder.", show_default="runs/NAME")] = None,
    overrides: Overrides = None,
    init_from: Annotated[
        Path | None, typer.Option(metavar="RUN", help="Go on from a finished run, such as yesterday's.")
    ] = None,
    label: Annotated[str | None, _without_job("NAME", "The column to predict.")] = None,
    test: Annotated[list[str] | None, _without_job("DATA", "Data to report on. Left out: a tenth of the rows.")] = None,
    sparse: Annotated[list[str] | None, _without_job("A,B", "Columns that are ids, whatever they look like.")] = None,
    dense: Annotated[list[str] | None, _without_job("A,B", "Columns that are quantities.")] = None,
    ignore: Annotated[list[str] | None, _without_job("A,B", "Columns to leave out.")] = None,
    columns: Annotated[list[str] | None, _without_job("A,B", "Every column's name, if there is no header.")] = None,
    positive: Annotated[list[str] | None, _without_job("A,B", "The label values that mean 1.")] = None,
    format: Annotated[str | None, _without_job("NAME", "The files' format. Left out, it is guessed.")] = None,
    separator: Separator = None,
    quoting: Quoting = None,
    encoding: Encoding = None,
    workers: Workers = 1,
    servers: Servers = 0,
    replicas: Replicas = 1,
    nnodes: Nnodes = 1,
    node_rank: NodeRank = 0,
    master: Master = None,
    max_restarts: MaxRestarts = 3,
    profile: Profile = False,
) -> None:
    """Train, evaluate and save a model. Run again on the same folder, it resumes."""
    from oarlock.jobs import jobfile
    from oarlock.jobs.data import inference, sources
    from oarlock.launch import Layout

    layout = Layout(workers, servers, nnodes, node_rank, master, max_restarts, replicas)
    keys: dict[str, Any] = {"label": label, "test": test, "ignore": _split(ignore), "columns": _split(columns)}
    keys |= {"positive": _split(positive), "format": format}
    keys |= {"separator": separator, "quoting": quoting, "encoding": encoding}
    keys = {key: value for key, value in keys.items() if value or value is False}
    if len(source) == 1 and source[0].lower().endswith(".toml"):
        if given := [*keys, *(role for role, names in (("sparse", sparse), ("dense", dense)) if names)]:
            key = given[0]
            raise ConfigError(f"--{key} is for training without a job file; with one, use --set data.{key}=VALUE")
        job = jobfile.read(Path(source[0]), overrides or ())
    elif label:
        values = {"data": {"train": source, "test": 0.1} | keys}
        job = jobfile.build(values, overrides or (), folder=Path(), source="the command line")
    else:
        raise ConfigError("give one job file whose name ends in .toml, or data and --label NAME, the column to predict")
    if init_from is not None:
        job.train.init_from = os.path.abspath(init_from)  # noqa: PTH100 (a link such as `latest` keeps its name)
    out = out or _default_folder(source[0])
    job = inference.name_columns(sources.separate(job, out), sparse=_split(sparse), dense=_split(dense))
    _run(job, out, layout, profile=profile)


def demo(
    out: Annotated[Path, typer.Option(metavar="DIR", help="The run's folder.")] = Path("runs/demo"),
    overrides: Overrides = None,
    workers: Workers = 2,
    servers: Servers = 1,
    profile: Profile = False,
) -> None:
    """Learn from real flight records which flights will arrive 30 or more minutes late."""
    from oarlock.jobs.data.demo import prepare
    from oarlock.launch import Layout

    layout = Layout(workers, servers)
    _run(prepare(out, overrides or ()), out, layout, profile=profile)
    command = shlex.join(["oarlock", "predict", f"{out}/model", f"{out}/data/test.csv"])
    print(f"\nScore the held-out flights:\n  {command}")


def evaluate(
    model: Model,
    data: Files,
    by: Annotated[str | None, typer.Option(metavar="COLUMN", help="Add the metrics for each of its values.")] = None,
    importance: Annotated[
        bool, typer.Option("--importance", help="Add what the model loses when each feature is shuffled.")
    ] = False,
    module: Module = None,
    device: Device = "auto",
    format: Format = None,
    separator: Separator = None,
    quoting: Quoting = None,
    encoding: Encoding = None,
    pipe_command: PipeCommand = None,
    max_bad_rows: MaxBadRows = 0,
) -> None:
    """Print a model's metrics on some data, as one JSON object."""
    from oarlock.serving import scoring

    options: dict[str, Any] = {"format": format, "separator": separator, "quoting": quoting, "encoding": encoding}
    options |= {"pipe_command": pipe_command, "max_bad_rows": max_bad_rows}
    scores = scoring.evaluate(model, data, module=module, device=device, by=by, importance=importance, **options)
    print(json.dumps(scores))


def predict(
    model: Model,
    data: Files,
    keep: Annotated[list[str] | None, typer.Option(metavar="A,B", help="Columns to print after the score.")] = None,
    out: Annotated[Path | None, typer.Option(metavar="FILE", help="Write a .parquet or .csv file instead.")] = None,
    top: Annotated[int | None, typer.Option(min=1, metavar="K", help="Give a retrieval model's K best ids.")] = None,
    workers: Annotated[int, typer.Option(min=1, help="Batches to score at once, on threads.")] = 1,
    module: Module = None,
    device: Device = "auto",
    format: Format = None,
    separator: Separator = None,
    quoting: Quoting = None,
    encoding: Encoding = None,
    pipe_command: PipeCommand = None,
    max_bad_rows: MaxBadRows = 0,
) -> None:
    """Print one prediction a line, in input order. The data needs no label."""
    from oarlock.serving import scoring

    options: dict[str, Any] = {"format": format, "separator": separator, "quoting": quoting, "encoding": encoding}
    options |= {"pipe_command": pipe_command, "max_bad_rows": max_bad_rows}
    options |= {"keep": _split(keep), "module": module, "device": device, "workers": workers, "top": top}
    if workers > 1:
        import torch

        torch.set_num_threads(max(torch.get_num_threads() // workers, 1))
    if out is None:
        sys.stdout.writelines(scoring.predict(model, data, **options))
    else:
        print(f"{scoring.predict_to_file(model, data, out, **options):,} rows are in {out}")


def _split(options: list[str] | None) -> list[str]:
    return [name.strip() for option in options or () for name in option.split(",") if name.strip()]


def _default_folder(source: str) -> Path:
    """`runs/` and the source's name up to its first dot, or its folder's name if it is a glob."""
    parts = reversed(Path(os.path.abspath(source)).parts[1:])  # noqa: PTH100
    names = (part.partition(".")[0] for part in parts if not set(part) & set("*?["))
    return Path("runs", next(filter(None, names), "job"))


def _run(job: "Job", out: Path, layout: "Layout", *, profile: bool) -> None:
    from oarlock.jobs import start
    from oarlock.jobs.report import summary

    if profile:
        environment.ask_for_profile()
    if (metrics := start.start(job, out, layout)) is not None:
        names = {"Model": "model", "Job file": "job.toml", "Metrics": "metrics.json", "Report": "report.html"}
        names |= {"Trace": "trace.json"} if profile and (out / "trace.json").exists() else {}
        paths = [(heading, f"{out}/{name}") for heading, name in names.items()]
        for heading, text in [*summary.results(metrics), *paths]:
            print(f"{heading:<11} {text}")
