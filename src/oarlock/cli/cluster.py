"""Commands that start processes."""

from typing import Annotated

import typer

from oarlock.cli.options import Master, MaxRestarts, Nnodes, NodeRank, Servers, Workers


def launch(
    script: Annotated[str, typer.Argument(help="The Python script. Oarlock's options come before it.")],
    args: Annotated[list[str] | None, typer.Argument(help="Its arguments.")] = None,
    workers: Workers = 1,
    servers: Servers = 0,
    nnodes: Nnodes = 1,
    node_rank: NodeRank = 0,
    master: Master = None,
    max_restarts: MaxRestarts = 3,
) -> None:
    """Run a script as this host's workers, beside its servers."""
    from oarlock.launch import Layout, supervise

    layout = Layout(workers, servers, nnodes, node_rank, master, max_restarts)
    raise typer.Exit(supervise([script, *(args or [])], layout))


def server(
    listen: Annotated[str, typer.Option(metavar="HOST:PORT", help="Beyond loopback, OARLOCK_TOKEN must be set.")],
) -> None:
    """Run one parameter server. Workers find it through OARLOCK_SERVERS=host:port,..."""
    from oarlock.ps.server import serve

    serve(listen)
