"""Options that several commands share."""

from typing import Annotated

import typer

_PANEL = "Processes"

Workers = Annotated[int, typer.Option(help="Workers on this host.", rich_help_panel=_PANEL)]
Servers = Annotated[
    int,
    typer.Option(help="Parameter servers on this host. With none, workers hold the tables.", rich_help_panel=_PANEL),
]
Replicas = Annotated[
    int,
    typer.Option(help="Servers that hold each shard. With 2, a lost process costs no step.", rich_help_panel=_PANEL),
]
Nnodes = Annotated[int, typer.Option(help="Hosts in the job. Run the command on each.", rich_help_panel=_PANEL)]
NodeRank = Annotated[int, typer.Option(help="This host's number, from 0.", rich_help_panel=_PANEL)]
Master = Annotated[
    str | None, typer.Option(help="Host 0 and a free port on it.", metavar="HOST:PORT", rich_help_panel=_PANEL)
]
Profile = Annotated[
    bool, typer.Option("--profile", help="Write trace.json, a trace of 20 steps on every worker and server.")
]
MaxRestarts = Annotated[
    int, typer.Option(help="Restarts allowed without a new checkpoint, on one host.", rich_help_panel=_PANEL)
]
