"""A limit on nested values, since the code that checks, copies and prints them is recursive."""

import json
from collections.abc import Mapping
from typing import Any

LIMIT = 200


def too_deep(value: object, limit: int = LIMIT) -> bool:
    """Whether lists and dicts lie more than `limit` deep in `value`."""
    level = [value]
    for _ in range(limit + 1):
        containers = {id(item): item for item in level if isinstance(item, Mapping | list | tuple)}.values()
        if not containers:
            return False
        level = [child for item in containers for child in (item.values() if isinstance(item, Mapping) else item)]
    return True


def parse_json(text: str | bytes) -> Any:
    """Like `json.loads`, but text that is nested too deeply is a `ValueError`, as other bad text is."""
    try:
        value = json.loads(text)
        if not too_deep(value):
            return value
    except RecursionError:
        pass
    raise ValueError(f"it is nested more than {LIMIT} levels deep")
