"""Commands on stored models and checkpoints."""

import json
from pathlib import Path
from typing import Annotated

import typer


def inspect(path: Annotated[Path, typer.Argument(help="The folder of a model, delta or checkpoint.")]) -> None:
    """Verify every file of a model, a checkpoint or a delta's whole chain, and describe it as JSON."""
    from oarlock.checkpoint.chain import Chain

    chain = Chain(path)
    chain.verify()
    links = {"chain": [str(link.path) for link in chain.links]} if len(chain.links) > 1 else {}
    print(json.dumps(chain.head.describe() | links, indent=2))


def import_paddle(
    sources: Annotated[
        list[str], typer.Argument(metavar="SAVE...", help="A folder that Paddle saved, then any deltas, oldest first.")
    ],
    out: Annotated[Path, typer.Option(metavar="DIR", help="Where to store the table.")],
    dim: Annotated[int, typer.Option(help="The width of a row: Paddle's embedx_dim, plus 1.")],
    optimizer: Annotated[
        str, typer.Option(metavar="RULE", help="Paddle's rule: naive, adagrad, std_adagrad, adam or shared_adam.")
    ] = "adagrad",
    vector_optimizer: Annotated[
        str | None, typer.Option(metavar="RULE", help="The rule for embedx, if it is another.")
    ] = None,
    accessor: Annotated[str, typer.Option(metavar="NAME", help="common, or double for CtrDoubleAccessor.")] = "common",
    name: Annotated[str, typer.Option(help="The table's name, for a model that has several.")] = "embed",
) -> None:
    """Convert a sparse table that Paddle saved as text, keeping its ids, weights, shows and clicks."""
    from oarlock.paddle import importer, lines

    layout = lines.Layout(dim, optimizer, vector_optimizer or optimizer, accessor)
    print(f"{importer.convert(sources, out, layout, name):,} rows of width {dim} are in {out}")
