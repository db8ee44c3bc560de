"""`logs/failovers.jsonl`: a line for each process that a run has lost, and what that cost. Used on worker 0 alone."""

import contextlib
import json
from pathlib import Path
from typing import Any


def record(folder: Path, lost: str, step: int, *, seconds: float | None = None, steps_redone: int = 0) -> None:
    """`seconds` is left out for a restart from a checkpoint, which is no failover."""
    line = {"lost": lost, "step": step, "seconds": seconds, "steps_redone": steps_redone}
    # A line begins with its break, so that one that a kill has cut short spoils no other.
    with contextlib.suppress(OSError), _path(folder).open("a") as file:
        file.write("\n" + json.dumps(line))


def read(folder: Path) -> list[dict[str, Any]]:
    found = []
    for line in _path(folder).read_text().splitlines() if _path(folder).exists() else []:
        with contextlib.suppress(ValueError):
            found.append(json.loads(line))
    return found


def totals(folder: Path) -> dict[str, int]:
    lines = read(folder)
    return {
        "failovers": sum(line["seconds"] is not None for line in lines),
        "steps_redone": sum(line["steps_redone"] for line in lines),
    }


def _path(folder: Path) -> Path:
    return folder / "logs" / "failovers.jsonl"
