"""Samples of the formats whose ids are used as they are written."""

import collections
import itertools
import re
from collections.abc import Sequence
from typing import Any

from oarlock.data.formats.guess import count_groups, token_rows, without_comments
from oarlock.data.infer.samples import Sample, default_names
from oarlock.data.io.excerpts import spread
from oarlock.data.names import fold
from oarlock.data.parsing.scan import MISSING
from oarlock.data.schema import WEIGHTED
from oarlock.errors import DataError

_ROWS = 2000
_MOST_DENSE_FEATURES = 5000


def from_tokens(file: str, text: str, format: str, label: str, columns: Sequence[str]) -> Sample:
    """Sample some lines of multislot, slot, slot_reversed, libsvm or libffm."""
    lines = (without_comments(text) if format in WEIGHTED else text).split("\n")
    most = 10 * _ROWS if format in WEIGHTED else _ROWS
    rows = token_rows("\n".join(lines[k] for k in spread(len(lines), most)), most)
    if format == "multislot":
        return _from_multislot(file, rows, label, columns)
    if format in WEIGHTED:
        return _from_numbered(rows, label, format)
    return _from_slots(rows, format == "slot_reversed")


def _from_multislot(file: str, lines: list[list[str]], label: str, columns: Sequence[str]) -> Sample:
    """The file has no names, so a label of any name is looked for by its values."""
    rows = list(filter(None, map(count_groups, lines)))
    if not rows:
        raise DataError(f"{file}, line 1: expected multislot rows of `count value...`, found none")
    [(width, _)] = collections.Counter(map(len, rows)).most_common(1)
    groups: list[Any] = list(zip(*(row for row in rows if len(row) == width), strict=True))
    names = default_names(file, width, columns)
    notes = []
    if not columns and fold(label) not in names and not label.isdigit():
        for k, cells in enumerate(groups):
            if {" ".join(cell) for cell in cells} in ({"0", "1"}, {"-1", "1"}):
                names[k] = label
                notes.append(f"The label is taken to be column {k + 1}, the first that has only 0s and 1s.")
                break
    return _from_lists(dict(zip(names, groups, strict=True)), Sample({}, unnamed=names, notes=notes))


def _from_slots(rows: list[list[str]], reverse: bool) -> Sample:
    lists: dict[str, list[list[str]]] = collections.defaultdict(lambda: [[] for _ in rows])
    for number, row in enumerate(rows):
        for token in row:
            name, colon, value = token.rpartition(":")[::-1] if reverse else token.partition(":")
            if name and colon:
                lists[name][number] += [value] if value else []
    numbered = all(re.fullmatch(r"0|[1-9][0-9]*", name) for name in lists)
    order = _numbered(set(map(int, lists))) if numbered else list(lists)
    return _from_lists({name: lists[name] for name in order}, Sample({}))


def _from_lists(lists: dict[str, Sequence[list[str]]], sample: Sample) -> Sample:
    """In these formats a whole number is an id, unless some value in its column has a fraction."""
    for name, cells in lists.items():
        texts = [" ".join(cell) for cell in cells]
        sample.cells[name] = texts
        every = {value for cell in cells for value in cell}
        sizes = set(map(len, cells))
        others = {value for value in every if not re.fullmatch(r"[+-]?\d+", value)}
        if not others:
            # Real ids may all differ within the few rows of a sample, so only a row counter is dropped.
            steps = [int(b) - int(a) for a, b in itertools.pairwise(texts)] if sizes == {1} else []
            is_counter = len(steps) >= 19 and steps.count(1) > 0.9 * len(steps) and len(every) == len(cells)
            sample.kinds[name] = ("ignore", "unique to each row") if is_counter else ("sparse", "whole numbers")
        elif not all(
            value.casefold() in MISSING or re.fullmatch(r"[+-]?\d*\.?\d*([eE][+-]?\d+)?", value) for value in others
        ):
            sample.kinds[name] = "ignore", "text, which this format cannot take as ids"
        elif len(sizes - {0}) == 1:
            sample.kinds[name] = ("dense", "numbers")
            sample.widths[name] = max(sizes)
        else:
            sample.kinds[name] = "ignore", "lists of numbers that differ in length"
    return sample


def _from_numbered(rows: list[list[str]], label: str, format: str) -> Sample:
    sample = Sample({label: [row[0].partition(":")[0] for row in rows]})
    tokens = ([token.partition(":") for token in row[1:]] for row in rows)
    pairs = [[(int(key), value) for key, colon, value in row if colon and key.isdecimal()] for row in tokens]
    keys = [[key for key, _ in row] for row in pairs]
    if format == "libffm":
        sample.kinds = dict.fromkeys(_numbered({key for row in keys for key in row}), ("sparse", "fields"))
    elif quantities := _quantities(pairs):
        sample.cells |= quantities
        sample.kinds = dict.fromkeys(quantities, ("dense", "features whose values vary; 0 where left out"))
        sample.kinds["ids"] = "sparse", "any other features"
        sample.optional.add("ids")
    elif _has_fields(keys):
        reason = "one id each, in a range of its own"
        sample.kinds = {f"field{k}": ("sparse", reason) for k in range(1, len(keys[0]) + 1)}
    else:
        sample.kinds = {"ids": ("sparse", "all of a row's ids")}
    sample.cells |= {name: [] for name in sample.kinds if name not in sample.cells}
    if format == "libsvm" and any(":" in row[0] for row in rows):
        sample.weight = "weight"
        sample.notes.append("The number after a label's colon is the row's weight.")
    return sample


def _quantities(rows: list[list[tuple[int, str]]]) -> dict[str, list[str]]:
    """The values of each libsvm feature that is a column of numbers, rather than an id with a weight."""
    found = collections.defaultdict(list)
    for row in rows:
        if len(dict(row)) < len(row):
            return {}
        for key, value in row:
            found[key].append(value)
    if len(found) > _MOST_DENSE_FEATURES:
        return {}
    return {
        str(key): cells for key, cells in sorted(found.items()) if 20 * len(cells) > len(rows) and len({*cells}) > 2
    }


def _numbered(seen: set[int]) -> list[str]:
    """Names for numbered slots. Small gaps are filled, since a rare slot may miss the sample."""
    close = seen and max(seen) - min(seen) < 2 * len(seen)
    return list(map(str, range(min(seen), max(seen) + 1) if close else sorted(seen)))


def _has_fields(rows: list[list[int]]) -> bool:
    if len(rows) < 20 or len(set(map(len, rows))) != 1 or len(rows[0]) < 2:
        return False
    ranges = sorted((min(column), max(column)) for column in zip(*rows, strict=True))
    return all(high < low for (_, high), (low, _) in itertools.pairwise(ranges))
