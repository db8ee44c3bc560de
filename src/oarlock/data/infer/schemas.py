"""A schema for files that nobody has described."""

import collections
import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from oarlock.data import names
from oarlock.data.formats.guess import guess_format
from oarlock.data.infer import kinds, lists, samples
from oarlock.data.infer.kinds import Kind
from oarlock.data.infer.labels import with_label
from oarlock.data.infer.samples import JOINER, Sample
from oarlock.data.infer.tokens import from_tokens
from oarlock.data.io.excerpts import excerpt, shares
from oarlock.data.io.files import File, FilesOrTable, find_files
from oarlock.data.io.streams import open_stream
from oarlock.data.names import Header, listed, split_type
from oarlock.data.schema import HASHED, WEIGHTED, Schema, check_format
from oarlock.errors import ConfigError, DataError

_SAMPLE_BYTES = 3 << 20
_SAMPLE_ROWS = 20_000
_TITLES: dict[Kind, str] = {"dense": "Dense", "sparse": "Sparse", "ignore": "Ignored"}


@dataclasses.dataclass(frozen=True)
class Inferred:
    """A schema, the files' format, and lines that say what was chosen and why."""

    schema: Schema
    format: str
    notes: list[str]


@dataclasses.dataclass
class _Column:
    """What has been made of one column."""

    kind: Kind
    reason: str
    width: int = 1
    separator: str = ""


def infer_schema(
    files: FilesOrTable,
    label: str,
    *,
    format: str | None = None,
    sparse: Sequence[str] = (),
    dense: Sequence[str] = (),
    ignore: Sequence[str] = (),
    columns: Sequence[str] | None = None,
    positive: Sequence[str | float] | None = None,
    negative: Sequence[str | float] | None = None,
    separator: str | None = None,
    quoting: bool | None = None,
    encoding: str | None = None,
    binary: bool = True,
) -> Inferred:
    """Choose a schema from rows all through the files. `sparse`, `dense` and `ignore` overrule the choice.

    The columns of a file without a header are called `column1`, `column2`..., unless `columns` names them.
    A label that is not `binary` is taken to be `continuous`, and its values are not looked at.
    """
    order = [names.split_width(name)[0] for name in names.expand("columns", columns or ())]
    given = Schema(positive=positive, negative=negative, separator=separator, quoting=quoting, encoding=encoding)
    found = find_files(files)
    file, format = _first_with_rows(found, label, check_format(format), given)
    label = "label" if format in WEIGHTED and label.isdigit() else label  # There a number is a feature's name.
    sample = _sample(found, file, format, label, order, given)
    header = Header(list(sample.cells), file.name)
    notes = [f"The format is {format}.", *sample.notes]
    if sample.unnamed and not order:
        label = _unnamed_label(file, label, sample, notes)
    label = header.names[header.find(label)]
    asked = _overruled(sample, header, format, {"sparse": sparse, "dense": dense, "ignore": ignore})
    if label in asked:
        raise ConfigError(f"{label!r} is the label, so it cannot be in {asked[label]} too")
    short = _short_names(list(sample.cells))
    if binary:
        schema = with_label(file.name, short[label], sample.cells[label], given, notes)
    else:
        schema = given.replace(label=short[label], continuous=[short[label]], sparse=[f"not {label}"])
    value_of = {text: schema.label_value(text) for text in set(sample.cells[label])}
    clicks = np.array([value_of[text] == 1 for text in sample.cells[label]])
    judged = {name: _judge(name, sample, asked.get(name), format, clicks) for name in sample.cells if name != label}
    if all(column.kind == "ignore" for column in judged.values()):
        advice = "name some with --sparse or --dense"
        raise DataError(f"{file.name}: expected features beside the label, found none; {advice}")
    return Inferred(schema.replace(**_schema_arguments(judged, sample, short, notes)), format, notes)


def _first_with_rows(files: list[File], label: str, format: str | None, given: Schema) -> tuple[File, str]:
    """The first file that is not blank, and the format of them all."""
    for file in files:
        with open_stream(file, given.encoding) as stream:
            if file.size and (format == "parquet" or (format is None and stream.is_parquet)):
                return file, "parquet"
            if (text := stream.sample()).strip():
                return file, format or guess_format(file.name, text, {label}, given.separator)
    raise _no_rows(files)


def _sample(files: list[File], first: File, format: str, label: str, columns: list[str], given: Schema) -> Sample:
    keys = _partition_keys(files)
    files = [file for file in files[files.index(first) :] if file.size]
    parts: list[Sample] = []
    texts = []
    inherited: list[str] = []
    for share in shares(files, _SAMPLE_BYTES):
        file = files[share.file]
        rows = _SAMPLE_ROWS * share.size // _SAMPLE_BYTES  # Of the rows in the text, evenly spaced runs are judged.
        if format == "parquet":
            part = samples.from_parquet(file, share, rows)
        else:
            with open_stream(file, given.encoding) as stream:
                stream.expect_text(format)
                text = excerpt(stream, file.size, share).decode(errors="replace")
            if format not in HASHED or not text.strip():
                texts.append(text)
                continue
            if format == "jsonl":
                part = samples.from_jsonl(file.name, text, rows)
            else:
                part = samples.from_csv(file.name, text, rows, label, columns, given, inherited)
                inherited = inherited or list(part.cells)
        if part.rows:
            own = Header(list(part.cells), file.name)
            part.cells |= {key: [file.partition.get(key, "")] * part.rows for key in keys if key not in own}
            parts.append(part)
    if format not in HASHED:
        parts = [from_tokens(first.name, "\n".join(texts), format, label, columns)]
    if not parts or not parts[0].rows:
        raise _no_rows(files)
    for part in parts[1:]:
        parts[0].extend(part)
    if format == "jsonl":
        samples.ignore_objects(parts[0])
    for key, varies in keys.items():
        if not varies and key in parts[0].cells and len(set(parts[0].cells[key])) == 1:
            parts[0].kinds[key] = "ignore", "a folder's name, the same for every file"
    return parts[0]


def _partition_keys(files: list[File]) -> dict[str, bool]:
    """The columns that folders give, and whether each has several values."""
    keys = dict.fromkeys(key for file in files for key in file.partition)
    return {key: len({file.partition.get(key) for file in files}) > 1 for key in keys}


def _short_names(columns: list[str]) -> dict[str, str]:
    """What the schema calls each column: `user` for `user:token`, unless two columns would then have one name."""
    untyped = {name: split_type(name)[0] for name in columns}
    counts = collections.Counter(untyped.values())
    return {name: names.literal(own if counts[own] == 1 else name) for name, own in untyped.items()}


def _no_rows(files: list[File]) -> DataError:
    return DataError(f"{listed((file.name for file in files), 3)}: expected rows, found none")


def _unnamed_label(file: File, label: str, sample: Sample, notes: list[str]) -> str:
    generated = f"{file.name} has no header, so its columns are called {listed(sample.unnamed)}"
    label = f"column{label}" if label.isdigit() else label
    if label not in Header(list(sample.cells), file.name):
        first = ", ".join(f"{name}={cells[0][:20]}" for name, cells in list(sample.cells.items())[:20])
        raise ConfigError(
            f"there is no column {label!r}: {generated}. The first row is {first}. "
            "Give one of those as the label, or name them all with `columns` (--columns)"
        )
    notes.append(f"{generated}; `columns` (--columns) names them.")
    return label


def _overruled(sample: Sample, header: Header, format: str, asked: dict[Kind, Sequence[str]]) -> dict[str, Kind]:
    """The kinds that the user chose. In libsvm they name the slots, and in slot files columns yet to come."""
    chosen: dict[str, Kind] = {}
    if format == "libsvm" and asked["sparse"]:
        sample.cells = {name: cells for name, cells in sample.cells.items() if name not in sample.kinds}
    for kind, entries in asked.items():
        for name, width in map(names.split_width, names.expand(kind, entries)):
            if format in (*HASHED, "multislot"):
                name = header.names[header.find(name)]
            if chosen.setdefault(name, kind) != kind:
                raise ConfigError(f"the column {name!r} is in both {chosen[name]} and {kind}; give it one place")
            cells = sample.cells.setdefault(name, [])
            if kind == "dense":
                spaced = 1 if format in HASHED else max((len(cell.split()) for cell in cells), default=1)
                sample.widths[name] = max(width, spaced, sample.widths.get(name, 1))
    return chosen


def _judge(name: str, sample: Sample, asked: Kind | None, format: str, clicks: NDArray[np.bool_]) -> _Column:
    cells = sample.cells[name]
    declared = split_type(name)[1] if format in HASHED else ""
    separator = ""
    if name in sample.lists:
        separator = JOINER
    elif declared.endswith("_seq"):
        separator = " "
    elif format in HASHED and not declared and asked != "ignore":
        separator = lists.separator_of(cells)
    width = sample.widths.get(name, 1)
    kind: Kind
    if name in sample.kinds:
        kind, reason = sample.kinds[name]
    elif declared and declared != "float_seq":
        kind = "dense" if declared == "float" else "sparse"
        reason = "as the header says"
    elif separator:
        kind, reason, found = lists.judge(cells, separator, numbers=bool(declared) or asked == "dense")
        width = max(width, found)
    elif asked:
        kind = asked
    else:
        kind, reason = kinds.judge(name, cells, clicks)
        if kind == "dense" and name in sample.categories:
            kind = "sparse"
            reason = "categories"
    if asked:
        kind = asked
        reason = "as asked"
    return _Column(kind, reason, width if kind == "dense" else 1, "" if separator == JOINER else separator)


def _schema_arguments(
    judged: dict[str, _Column], sample: Sample, short: dict[str, str], notes: list[str]
) -> dict[str, Any]:
    """The arguments of the schema, in which the columns have their `short` names. The reasons go to `notes`."""
    roles: dict[str, list[str]] = {kind: [] for kind in _TITLES}
    reasons = collections.defaultdict(list)
    origins = {}
    for name, column in judged.items():
        roles[column.kind].append(f"{short[name]}[{column.width}]" if column.width > 1 else short[name])
        reason = f"{column.reason}; divided by {column.separator!r}" if column.separator else column.reason
        reasons[column.kind, reason].append(roles[column.kind][-1])
        cells = sample.cells[name]
        if column.kind == "dense" and column.width == 1:
            origins[short[name]] = kinds.origin(kinds.to_numbers(cells[:: len(cells) // 1000 + 1]))
    notes += [f"{_TITLES[kind]} ({reason}): {listed(members)}" for (kind, reason), members in sorted(reasons.items())]
    used = {name: column for name, column in judged.items() if column.kind != "ignore"}
    separators = {short[name]: column.separator for name, column in used.items() if column.separator}
    return {kind: names.contract(members) for kind, members in roles.items()} | {
        "columns": names.contract(sample.unnamed),
        "weight": sample.weight,
        "list_separator": "|" if set(separators.values()) == {"|"} else separators,
        "optional": names.contract(short[name] for name in used if name in sample.optional),
        "origins": {name: origin for name, origin in origins.items() if origin},
    }
