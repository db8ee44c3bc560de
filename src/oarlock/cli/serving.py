"""The commands that take a model to production."""

import contextlib
import importlib
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from oarlock.cli.jobs import Device, Model, Module
from oarlock.errors import ConfigError
from oarlock.runtime import tuning


def serve(
    model: Annotated[
        Path, typer.Argument(metavar="MODEL_OR_FOLDER", help="A model or a run, or a folder of them to follow.")
    ],
    listen: Annotated[
        str, typer.Option(metavar="HOST:PORT", help="Beyond loopback, OARLOCK_TOKEN must be set.")
    ] = "127.0.0.1:8000",
    name: Annotated[str, typer.Option(help="The model's name in /v2/models/NAME.")] = "model",
    module: Module = None,
    device: Device = "auto",
    workers: Annotated[int, typer.Option(min=1, help="Processes, of about a core each. They share the table.")] = 1,
    max_rows: Annotated[int, typer.Option(min=1, help="A request with more rows gets 413.")] = 10_000,
    max_queue: Annotated[int, typer.Option(min=1, help="With this many requests in a process, more get 429.")] = 1000,
    every: Annotated[float, typer.Option(min=0.01, help="Seconds between looks for a newer model.")] = 1,
) -> None:
    """Score over HTTP, by POST /predict and the Open Inference Protocol, and take each newer model without a pause."""
    with _needing("serve"), tuning.importing():
        from oarlock.serving.http import app, server

    server.serve(app.Settings(model, name, module, max_rows, max_queue, every, device), listen, workers)


def export(
    model: Model,
    out: Annotated[Path, typer.Option(metavar="DIR", help="Where to write model.onnx and inputs.json.")],
    table: Annotated[bool, typer.Option(help="Put the table in the graph, or else in table.parquet.")] = True,
) -> None:
    """Write a built-in model as ONNX, which onnxruntime runs with no Oarlock."""
    with _needing("export"):
        importlib.import_module("onnxscript")
    from oarlock.serving.export import files

    files.export(model, out, table=table)
    print(f"{out / 'model.onnx'} is written, and {out / 'inputs.json'} says how to feed it")


@contextlib.contextmanager
def _needing(extra: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise ConfigError(f"this command needs {error.name}: pip install 'oarlock[{extra}]'") from None
