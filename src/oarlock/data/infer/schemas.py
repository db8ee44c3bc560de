"""A schema for files that nobody has described."""

import collections
import dataclasses
from collections.abc import Sequence

import numpy as np

from oarlock.data import names
from oarlock.data.formats.guess import guess_format
from oarlock.data.infer import kinds, samples
from oarlock.data.infer.kinds import Kind
from oarlock.data.infer.samples import Sample
from oarlock.data.io.files import File, Paths, find_files
from oarlock.data.io.streams import open_stream
from oarlock.data.names import Header, listed
from oarlock.data.parsing.scan import MISSING
from oarlock.data.schema import HASHED, WEIGHTED, Schema, check_format, label_word
from oarlock.errors import ConfigError, DataError

_SAMPLE_BYTES = 3 << 20


@dataclasses.dataclass(frozen=True)
class Inferred:
    """A schema, the files' format, and lines that say what was chosen and why."""

    schema: Schema
    format: str
    notes: list[str]


def infer_schema(
    files: Paths,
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
) -> Inferred:
    """Choose a schema from the start of the first file. `sparse`, `dense` and `ignore` overrule the choice.

    The columns of a file without a header are called `column1`, `column2`..., unless `columns` names them.
    """
    order = [names.split_width(name)[0] for name in names.expand("columns", columns or ())]
    given = Schema(positive=positive, negative=negative, separator=separator, quoting=quoting, encoding=encoding)
    file, format, sample = _sample(files, label, check_format(format), order, given)
    header = Header(list(sample.cells), file.name)
    notes = [f"The format is {format}.", *sample.notes]
    if sample.unnamed and not order:
        generated = f"{file.name} has no header, so its columns are called {listed(header.names)}"
        label = f"column{label}" if label.isdigit() else label
        if label not in header:
            first = ", ".join(f"{name}={cells[0][:20]}" for name, cells in list(sample.cells.items())[:20])
            raise ConfigError(
                f"there is no column {label!r}: {generated}. The first row is {first}. "
                "Give one of those as the label, or name them all with `columns` (--columns)"
            )
        notes.append(f"{generated}; `columns` (--columns) names them.")
    label = header.names[header.find(label)]
    labels = _label_keys(file.name, label, sample.cells[label], given, notes)
    value_of = {text: labels.label_value(text) for text in set(sample.cells[label])}
    clicks = np.array([value_of[text] == 1 for text in sample.cells[label]])

    chosen = _overruled(sample, header, format, {"sparse": sparse, "dense": dense, "ignore": ignore})
    if label in chosen:
        raise ConfigError(f"{label!r} is the label, so it cannot be in {chosen[label][0]} too")
    divider = "|" if format in HASHED and _has_lists(sample, label) else None
    roles: dict[Kind, list[str]] = {"dense": [], "sparse": [], "ignore": []}
    reasons: dict[tuple[Kind, str], list[str]] = collections.defaultdict(list)
    for name, cells in sample.cells.items():
        if name != label:
            if divider and name not in sample.kinds and _is_list(cells):
                sample.kinds[name] = "sparse", f"lists separated by {divider}"
            kind, reason = chosen.get(name) or sample.kinds.get(name) or kinds.judge(name, cells, clicks)
            width = sample.widths.get(name, 1)
            roles[kind].append(f"{name}[{width}]" if kind == "dense" and width > 1 else name)
            reasons[kind, reason].append(roles[kind][-1])
    if not roles["dense"] and not roles["sparse"]:
        raise DataError(
            f"{file.name}: expected features beside the label, found none; name some with --sparse or --dense"
        )
    titles = {"dense": "Dense", "sparse": "Sparse", "ignore": "Ignored"}
    notes += [f"{titles[kind]} ({reason}): {listed(members)}" for (kind, reason), members in sorted(reasons.items())]
    schema = labels.replace(
        **{kind: names.contract(members) for kind, members in roles.items()},
        columns=names.contract(header.names) if sample.unnamed else None,
        list_separator=divider,
    )
    return Inferred(schema, format, notes)


def _sample(
    files: Paths, label: str, format: str | None, columns: list[str], given: Schema
) -> tuple[File, str, Sample]:
    found = find_files(files)
    for file in found:
        with open_stream(file, given.encoding) as stream:
            is_parquet = format == "parquet" or (format is None and stream.is_parquet)
            text = "" if is_parquet else stream.sample(_SAMPLE_BYTES)
        if not (file.size if is_parquet else text.strip()):
            continue
        format = (
            "parquet" if is_parquet else format or (given.separator and "csv") or guess_format(file.name, text, {label})
        )
        if format == "parquet":
            sample = samples.from_parquet(file)
        elif format == "csv":
            sample = samples.from_csv(file.name, text, label, columns, given)
        elif format == "multislot":
            sample = samples.from_multislot(file.name, text, label, columns)
        elif format in WEIGHTED:
            sample = samples.from_numbered(text, label, format)
        else:
            sample = samples.from_slots(text, format == "slot_reversed")
        if any(sample.cells.values()):
            return file, format, sample
    raise DataError(f"{listed((file.name for file in found), 3)}: expected rows, found none")


def _label_keys(file: str, label: str, cells: Sequence[str], given: Schema, notes: list[str]) -> Schema:
    """`given`, with the label and what its values mean."""
    schema = given.replace(label=label, sparse=[f"not {label}"])
    counts = collections.Counter[str]()
    spellings: dict[str, str] = {}
    for text, count in collections.Counter(cells).most_common():
        if text.casefold() not in MISSING:
            counts[spellings.setdefault(label_word(text), text)] += count
    seen = listed(map(repr, counts), 8) or "nothing"
    meanings = [schema.label_value(text) for text in counts]
    # A stray value beside two common ones is a bad row, which the reader will place.
    common = [text for text, count in counts.most_common() if count > len(cells) / 100 or len(counts) <= 2]
    if len(counts) == 1 and meanings[0] is not None:
        notes.append(f"Warning: the first {len(cells):,} rows have only one class, {seen}.")
    if schema.positive:
        others = [text for text in common if schema.label_value(text) != 1]
        if 1 not in meanings:
            notes.append(f"None of the first {len(cells):,} labels is {' or '.join(schema.positive)}: they are {seen}.")
        elif len(others) == 1 and len(counts) - meanings.count(1) <= 4 and not schema.negative:
            notes.append(f"The label {others[0]!r} means 0, and a third value is a bad row; `negative` can list more.")
            return schema.replace(negative=others)
        return schema
    if meanings[: len(common)] in ([0], [1], [0, 1], [1, 0]):
        return schema
    if len(common) != 2 or len(counts) > 5:
        raise DataError(
            f"{file}, column {label!r}: expected a label with two values, found {seen}; "
            "list those that mean 1 with `positive` (--positive)"
        )
    one = common[1]
    zero = common[0]
    why = "being rarer than"
    if meanings[0] != 0 and label_word(one) in ("0", "false", "no"):
        one, zero = common
        why = "being the value other than"
    notes.append(f"The label {one!r} means 1, {why} {zero!r}; `positive` (--positive) changes that.")
    return schema.replace(positive=[one], negative=[zero])


def _overruled(
    sample: Sample, header: Header, format: str, asked: dict[Kind, Sequence[str]]
) -> dict[str, tuple[Kind, str]]:
    """The kinds that the user chose. In libsvm they name the slots, and in slot files columns yet to come."""
    chosen: dict[str, tuple[Kind, str]] = {}
    if format == "libsvm" and asked["sparse"]:
        sample.cells = {name: cells for name, cells in sample.cells.items() if name not in sample.kinds}
    for kind, entries in asked.items():
        for name, width in map(names.split_width, names.expand(kind, entries)):
            if format in (*HASHED, "multislot"):
                name = header.names[header.find(name)]
            if name in chosen and chosen[name][0] != kind:
                raise ConfigError(f"the column {name!r} is in both {chosen[name][0]} and {kind}; give it one place")
            chosen[name] = kind, "as asked"
            cells = sample.cells.setdefault(name, ())
            if kind == "dense":
                spaced = 1 if format in HASHED else max((len(cell.split()) for cell in cells), default=1)
                sample.widths[name] = max(width, spaced, sample.widths.get(name, 1))
    return chosen


def _has_lists(sample: Sample, label: str) -> bool:
    return any(_is_list(cells) for name, cells in sample.cells.items() if name != label)


def _is_list(cells: Sequence[str]) -> bool:
    start = cells[:2000]
    return sum("|" in cell for cell in start) > len(start) / 10
