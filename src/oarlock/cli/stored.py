"""Commands on stored models and checkpoints."""

import json
from pathlib import Path
from typing import Annotated

import typer


def inspect(path: Annotated[Path, typer.Argument(help="The folder of a model or a checkpoint.")]) -> None:
    """Verify every file of a model or checkpoint, and describe it as JSON."""
    from oarlock.store import Reader

    reader = Reader(path)
    reader.verify()
    print(json.dumps(reader.describe(), indent=2))
