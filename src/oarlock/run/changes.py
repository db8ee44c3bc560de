"""How a job differs from the one that a folder holds, and whether it may resume all the same."""

import collections
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from oarlock.checkpoint import redact
from oarlock.data.io.fingerprint import CHECKS, changed_checks
from oarlock.data.names import listed
from oarlock.errors import ConfigError
from oarlock.runtime import environment

UNFINISHED_PASS = "the unfinished pass"
# Besides files' fingerprints, what mending data can change: a loader's length, and a pass that has been deleted.
_MENDABLE = {("data", "rows"), (UNFINISHED_PASS,)}
_FINGERPRINT = {"files", "sizes", "content"}


def refuse_changes(where: object, before: Mapping[str, Any], now: Mapping[str, Any]) -> str | None:
    """Compare JSON values. If only the data differs and the user has accepted that, return a warning to show."""
    if not (found := list(_differences((), redact.commands(before), redact.commands(now)))):
        return None
    lines = indented([line for line, _ in found])
    only_data = all(is_data for _, is_data in found)
    if only_data and environment.accepts_changed_data():
        return f"resuming from {where}, although this has changed:\n{lines}"
    advice = "Undo that, or train in another folder."
    if any(is_data for _, is_data in found):
        first = "" if only_data else "set the other keys to what they were, and "
        advice += (
            f" If you have mended the data, {first}run with OARLOCK_ACCEPT_CHANGED_DATA=1: "
            "training then goes on from the checkpoint, in the data as it is now."
        )
    raise ConfigError(f"cannot resume from {where}, because of what has changed:\n{lines}\n{advice}")


def file_changes(key: str, before: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    """A line for each file by which two fingerprints differ."""
    before = _without_queries(before)
    now = _without_queries(now)
    old = collections.Counter(zip(before["files"], before["sizes"], strict=True))
    new = collections.Counter(zip(now["files"], now["sizes"], strict=True))
    gone = dict(list(old - new))
    added = dict(list(new - old))
    lines = [f"{name} had {gone[name]:,} bytes and has {added[name]:,}" for name in gone if name in added]
    lines += [f"{name} is gone" for name in gone if name not in added]
    lines += [f"{name} is new" for name in added if name not in gone]
    lines += changed_checks(before, now)
    if not lines and any(before[part] != now[part] for part in _FINGERPRINT):
        lines = [f"the content of {listed(now['files'], 3)} has changed"]
    return [f"{key}: {line}" for line in lines]


def _without_queries(fingerprint: Mapping[str, Any]) -> dict[str, Any]:
    """In checkpoints of format version 1, the name of a file on the web ends in its URL's query."""
    return {**fingerprint, "files": [name.partition("?")[0] for name in fingerprint["files"]]}


def indented(lines: Sequence[str]) -> str:
    """The first ten lines, indented."""
    kept = [*lines[:10], "..."] if len(lines) > 10 else lines
    return "\n".join(f"  {line}" for line in kept)


def shown(value: object) -> str:
    return "left out" if value is None else json.dumps(value, ensure_ascii=False)[:300]


def _differences(path: tuple[str, ...], before: Any, now: Any) -> Iterator[tuple[str, bool]]:
    """Each difference in words, and whether mending the data could have made it."""
    name = ".".join(path).removeprefix("job.")
    if isinstance(before, dict) and isinstance(now, dict):
        files = {*_FINGERPRINT, CHECKS} if before.keys() & now.keys() >= _FINGERPRINT else set()
        if files:
            yield from ((line, True) for line in file_changes(name.removeprefix("files."), before, now))
        for key in before | now:
            if key not in files:
                yield from _differences((*path, key), before.get(key), now.get(key))
    elif before != now:
        yield f"{name} was {shown(before)} and is now {shown(now)}", path in _MENDABLE
