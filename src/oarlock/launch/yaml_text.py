"""Writes mappings, lists, text, whole numbers and booleans as YAML, so that manifests need no library."""

import re
from collections.abc import Iterable
from typing import Any

# Anything else is quoted, since Kubernetes reads many bare words as numbers or booleans, such as 1e3, y and off.
_BARE = re.compile(r"(?!(?:true|false|yes|no|on|off|null)$)[a-z][\w./-]+", re.ASCII | re.IGNORECASE)
_ESCAPES = {'"': r"\"", "\\": r"\\", "\n": r"\n"}


def dump(documents: Iterable[dict[str, Any]]) -> str:
    return "---\n".join("\n".join(_lines(document)) + "\n" for document in documents)


def _lines(value: object) -> list[str]:
    lines = []
    if isinstance(value, dict) and value:
        for key, item in value.items():
            if isinstance(item, dict) and item:
                lines += [f"{_scalar(key)}:", *(f"  {line}" for line in _lines(item))]
            elif isinstance(item, list) and item:
                lines += [f"{_scalar(key)}:", *_lines(item)]
            else:
                lines.append(f"{_scalar(key)}: {_scalar(item)}")
    elif isinstance(value, list) and value:
        for item in value:
            first, *rest = _lines(item)
            lines += [f"- {first}", *(f"  {line}" for line in rest)]
    else:
        lines.append(_scalar(value))
    return lines


def _scalar(value: object) -> str:
    if isinstance(value, str):
        return value if _BARE.fullmatch(value) else '"' + "".join(map(_escaped, value)) + '"'
    if isinstance(value, int) or value in ([], {}):
        return str(value).lower()
    raise TypeError(f"cannot write {value!r} as YAML")


def _escaped(character: str) -> str:
    return _ESCAPES.get(character, character if character.isprintable() else f"\\U{ord(character):08x}")
