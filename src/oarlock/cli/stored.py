"""Commands on stored models and checkpoints."""

import json
from pathlib import Path
from typing import Annotated

import typer


def inspect(path: Annotated[Path, typer.Argument(help="The folder of a model, delta or checkpoint.")]) -> None:
    """Verify every file of a model, a checkpoint or a delta's whole chain, and describe it as JSON."""
    from oarlock.store.chain import Chain

    chain = Chain(path)
    chain.verify()
    links = {"chain": [str(link.path) for link in chain.links]} if len(chain.links) > 1 else {}
    print(json.dumps(chain.head.describe() | links, indent=2))
