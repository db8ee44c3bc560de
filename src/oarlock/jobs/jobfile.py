"""Reads and writes job files, and explains what is wrong with one."""

import contextlib
import difflib
import json
import os
import re
import tomllib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import tomli_w
from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from oarlock.checkpoint import nesting
from oarlock.errors import ConfigError
from oarlock.jobs.config import Job
from oarlock.jobs.sections import FILE_KEYS, Feature, Task
from oarlock.transport import storage

HEADER = "# The job as Oarlock resolved it. To vary it: oarlock train job.toml --set KEY=VALUE --out NEW\n"
# As `section.key=VALUE`, or as dotted keys and their values.
Overrides = Sequence[str] | Mapping[str, Any]

# The sections that have a section for each column.
_NAMED: dict[str, type[BaseModel]] = {"tasks": Task, "features": Feature}
_DEPTH = 32
_TOO_DEEP = f"lists and tables are nested more than {_DEPTH} levels deep; flatten them"
# tomllib takes time and memory in the square of a dotted key's length.
_DEEP_KEY = re.compile(rf"^[\w\t \"'-]+(\.[\w\t \"'-]+){{{_DEPTH}}}", re.MULTILINE)
# tomli-w gives every item of a list a line of its own.
_LONG_LIST = re.compile(r"^(\w+ = )\[\n((?: {4}[^ \[].*,\n)+)\]", re.MULTILINE)


def read(path: Path, overrides: Overrides = ()) -> Job:
    """Read a job file and apply `section.key=VALUE` overrides. Paths in both are relative to the file."""
    try:
        text = storage.retrying(lambda: path.read_text(encoding="utf-8-sig"), path)
        values = _parse(text, str(path))
    except OSError as error:
        raise ConfigError(f"cannot read the job file {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"{path}, line {line}: this is not UTF-8 text; save the job file as UTF-8") from None
    except ConfigError:
        raise
    except ValueError as error:  # A number with thousands of digits is no TOMLDecodeError.
        hint = 'Write key = value, with text in straight quotes, / in paths and lists in brackets: sparse = ["a", "b"]'
        if "\xa0" in text:
            hint = "It has no-break spaces, as text from a web page does; retype them"
        raise ConfigError(f"{path} is not valid TOML: {error}. {hint}") from None
    return build(values, overrides, folder=path.parent, source=str(path))


def build(values: dict[str, Any], overrides: Overrides = (), *, folder: Path, source: str) -> Job:
    """Check a job's values after applying overrides, and make its paths absolute, starting from `folder`."""
    given = list(overrides.items() if isinstance(overrides, Mapping) else map(_parse_override, overrides))
    for key, value in given:
        _override(values, key, value)
    overridden = set() if isinstance(overrides, Mapping) else {key for key, _ in given}
    if overrides and nesting.too_deep(values, _DEPTH):
        raise ConfigError(f"--set: {_TOO_DEEP}")
    try:
        job = Job.model_validate({"data": {}} | values)
    except ValidationError as error:
        raise ConfigError(_explain(error, source, overridden)) from None
    data = job.data
    for key in FILE_KEYS:
        if isinstance(files := getattr(data, key), list):
            setattr(data, key, [_absolute(file, folder) for file in files])
    data.pipe_folder = _absolute(data.pipe_folder or ".", folder) if data.pipe_command else None
    if (file := job.model.file) is not None:
        job.model.name = _absolute(file, folder) + job.model.name.removeprefix(file)
    if job.train.init_from is not None:
        job.train.init_from = _absolute(job.train.init_from, folder)
    if job.table.folder is not None:
        job.table.folder = _absolute(job.table.folder, folder)
    return job


def dumps(job: Job) -> str:
    """The text of a job file that `read` turns back into `job`, from any folder."""
    values = job.to_dict()
    files = {key: values["data"][key] for key in FILE_KEYS if key in values["data"]}
    text = tomli_w.dumps(values | {"data": files | values["data"]})
    return f"{HEADER}\n{_LONG_LIST.sub(_on_one_line, text)}"


def _parse(text: str, source: str) -> dict[str, Any]:
    with contextlib.suppress(RecursionError):
        if not _DEEP_KEY.search(text) and not nesting.too_deep(values := tomllib.loads(text), _DEPTH):
            return values
    raise ConfigError(f"{source}: {_TOO_DEEP}")


def _on_one_line(match: re.Match[str]) -> str:
    items = match[2].strip().removesuffix(",").replace(",\n    ", ", ")
    line = f"{match[1]}[{items}]"
    return line if len(line) <= 120 else match[0]


def _absolute(file: str, folder: Path) -> str:
    # Not Path.resolve: a link such as `latest` keeps its name.
    return file if "://" in file else os.path.normpath(folder.resolve() / os.path.expanduser(file))  # noqa: PTH111


def _parse_override(text: str) -> tuple[str, Any]:
    """The key and the value of one `section.key=VALUE`."""
    key, equals, written = (part.strip() for part in text.partition("="))
    if not (key and equals and written):
        raise ConfigError(f"--set {text!r}: expected section.key=VALUE, such as --set train.epochs=3")
    try:
        value = _parse(f"value = {written}", f"--set {key}")["value"]
    except tomllib.TOMLDecodeError:
        if written[0] in "[{\"'":
            example = """--set 'data.sparse=["a", "b"]'"""
            raise ConfigError(f"--set {text!r}: the value is not valid TOML; quote it like {example}") from None
        value = written  # The shell has taken the quotes off a string.
    return key, value


def _override(values: dict[str, Any], key: str, value: Any) -> None:
    *sections, last = key.split(".")
    if len(sections) > 2 and sections[0] in _NAMED:  # A column's name may have dots.
        sections[1:] = [".".join(sections[1:])]
    for section in sections:
        values = values.setdefault(section, {})
        if not isinstance(values, dict):
            raise ConfigError(f"--set {key}: {section} is not a section")
    values[last] = value


def all_keys(model: type[BaseModel] = Job, prefix: str = "") -> list[str]:
    """The dotted name of every section and key."""
    names = []
    for name, field in model.model_fields.items():
        names.append(prefix + name)
        if isinstance(field.annotation, type) and issubclass(field.annotation, BaseModel):
            names += all_keys(field.annotation, f"{prefix}{name}.")
    return names


def _explain(error: ValidationError, source: str, overridden: set[str]) -> str:
    """One line for each wrong key. Pydantic reports a key once for each type that it might have had."""
    by_key: dict[str, list[ErrorDetails]] = {}
    for problem in error.errors():
        depth = 3 if problem["loc"] and problem["loc"][0] in _NAMED else 2
        place = problem["loc"] if problem["type"] == "extra_forbidden" else problem["loc"][:depth]
        by_key.setdefault(".".join(map(str, place)), []).append(problem)
    lines = []
    for key, problems in by_key.items():
        origin = "--set" if key in overridden else source
        lines.append(f"{origin}: {_describe(key, problems)}")
    return "\n".join(lines)


def _describe(key: str, problems: list[ErrorDetails]) -> str:
    kind = problems[0]["type"]
    if kind == "extra_forbidden":
        return _describe_unknown(key, problems[0]["input"])
    if kind == "missing":
        section, _, name = key.partition(".")
        return f'{key} is missing; add {name} = "..." under [{section}]'
    if kind == "model_type":
        return f"{key} must be a section; write [{key}] on a line of its own, with its keys below"
    if kind == "value_error":
        reason = problems[0]["msg"].removeprefix("Value error, ")
        return f"[{key}]: {reason}" if key else reason
    # A value of the right type but out of range is better explained by the range alone.
    specific = [problem for problem in problems if not problem["type"].endswith("_type")] or problems
    wishes = dict.fromkeys(problem["msg"].removeprefix("Input should ") for problem in specific)
    shown = json.dumps(specific[0]["input"], default=str, ensure_ascii=False)
    verb = "holds" if isinstance(specific[0]["loc"][-1], int) else "is"
    lead = "it should " if specific[0]["msg"].startswith("Input should ") else ""
    return f"{key} {verb} {shown}; {lead}{' or '.join(wishes)}"


def _describe_unknown(key: str, value: object) -> str:
    section, _, name = key.rpartition(".")
    named = _NAMED.get(section.partition(".")[0])
    known = all_keys() if named is None else all_keys(named, f"{section}.")
    siblings = [other.rpartition(".")[2] for other in known if other.rpartition(".")[0] == section]
    elsewhere = [] if isinstance(value, dict) else [other for other in known if other.endswith(f".{name}")]
    close = difflib.get_close_matches(name.lower(), siblings, n=1)
    if guesses := elsewhere or [f"{section}.{guess}".lstrip(".") for guess in close]:
        return f"unknown key {key}; did you mean {' or '.join(guesses)}?"
    return f"unknown key {key}; {f'the keys of [{section}]' if section else 'the sections'} are {', '.join(siblings)}"
