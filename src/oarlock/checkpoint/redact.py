"""Keeps passwords out of what is handed on: models, checkpoints and reports."""

import hashlib
import re
from typing import Any

_DIGEST = re.compile(r"sha256:[0-9a-f]{64}")
_URL_USER = re.compile(r"(?<=://)[^/]*@")
_URL_QUERY = re.compile(r"\?[^/]*=.*")


def digest(command: str) -> str:
    """What stands for a shell command. A digest stands for itself."""
    if _DIGEST.fullmatch(command):
        return command
    return "sha256:" + hashlib.sha256(command.encode(errors="surrogateescape")).hexdigest()


def commands(value: Any, key: str = "") -> Any:
    """A copy of JSON values with a digest in place of every `pipe_command`."""
    if isinstance(value, dict):
        return {name: commands(item, name) for name, item in value.items()}
    if isinstance(value, str) and key.rpartition(".")[2] == "pipe_command":
        return digest(value)
    return value


def url(path: str) -> str:
    """A URL without its user, password and signature. Any other path is left as it is."""
    return _URL_QUERY.sub("", _URL_USER.sub("", path)) if "://" in path else path
