"""The `oarlock` command. Commands import what they need when they run, so that `--help` is quick."""

import sys
from typing import Annotated

import typer

from oarlock import __version__, log
from oarlock.cli import cluster, jobs, serving, stored
from oarlock.errors import OarlockError, exit_code
from oarlock.runtime import tuning

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)

for _command in (jobs.demo, jobs.train, jobs.evaluate, jobs.predict, serving.serve, serving.export):
    app.command()(_command)
for _tool in (stored.inspect, stored.import_paddle, cluster.server, cluster.doctor):
    app.command()(_tool)
for _runner in (cluster.launch, cluster.k8s):  # All that follows their first argument is the user's command.
    app.command(context_settings={"allow_interspersed_args": False})(_runner)
app.command(hidden=True)(cluster.k8s_keeper)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(__version__)
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Print the version.")] = False,
) -> None:
    """Distributed training for PyTorch, with embedding tables that grow without bound."""


def main() -> None:
    log.to_stderr()
    tuning.keep_freed_memory()
    try:
        app(prog_name="oarlock")
    except OarlockError as error:
        if (roles := sys.modules.get("oarlock.parallel.job.roles")) is not None:  # It may have joined a job.
            roles.fail(error)
        print(f"error: {error}", file=sys.stderr)
        sys.exit(exit_code(error))
