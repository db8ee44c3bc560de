"""Telling the formats apart from the start of a file."""

import collections
import itertools
import re
from collections.abc import Collection
from pathlib import PurePath

from oarlock.data.names import split_type

_LIBSVM = re.compile(r"[+-]?[\d.]+(:[\d.eE+-]+)?( (qid|-?\d+):[\d.eE+-]+)*")


def token_rows(sample: str, most: int) -> list[list[str]]:
    """The first rows of a text format, split at white space."""
    rows = (match[0].split() for match in re.finditer(r"[^\n]+", sample))
    return list(itertools.islice((row for row in rows if row and row[0] != "#"), most))


def without_comments(sample: str) -> str:
    """In libsvm and libffm, `#` starts a comment anywhere."""
    return re.sub(r"#.*", "", sample)


def count_groups(tokens: list[str]) -> list[list[str]] | None:
    """The values of each column of a multislot row, or None if it is not one."""
    groups = []
    at = 0
    while at < len(tokens):
        if not (tokens[at].isdecimal() and len(tokens[at]) < 8):
            return None
        end = at + 1 + int(tokens[at])
        groups.append(tokens[at + 1 : end])
        at = end
    return groups if at == len(tokens) else None


def guess_format(name: str, sample: str, known: Collection[str], separator: str | None) -> str:
    """The text format that most of the first rows have. `known` holds the column names that we expect."""
    suffixes = {suffix.lower() for suffix in PurePath(name).suffixes}
    if {".csv", ".tsv"} & suffixes:
        return "csv"
    if re.match(r'\s*(\[\s*)?\{\s*("|\})', sample) or {".jsonl", ".ndjson"} & suffixes:
        return "jsonl"
    if separator:
        return "csv"
    # A row of zeros is only its label, and sorted data may begin with many.
    numbered = token_rows(re.sub(r"\A(\s*[+-]?[\d.]+[ \r]*\n)+", "", without_comments(sample)), 50)
    if {".svm", ".libsvm"} & suffixes or _is_libsvm(numbered, known):
        return "libsvm"
    rows = token_rows(sample, 50)
    votes = collections.Counter(_shape(row) for row in rows)
    # A row of only a label fits libsvm and libffm alike, and a bad row fits nothing.
    shape, count = max(votes.items(), key=lambda vote: (vote[0] not in ("", "csv"), vote[1]), default=("csv", 0))
    if shape in ("", "csv") or 2 * count < len(rows) - votes[""]:
        return "csv"
    if shape != "slot":
        return shape.rstrip("0123456789")

    def likeness(names: list[list[str]]) -> tuple[int, int, int]:
        """How much one side of the colons looks like names: they are expected, are no numbers, and are few."""
        every = [name for row in names for name in row]
        rows_named = sum(any(name in known for name in row) for row in names)
        return rows_named, sum(not name.lstrip("+-").replace(".", "").isdigit() for name in every), -len(set(every))

    left = [[token.partition(":")[0] for token in row] for row in rows]
    right = [[token.rpartition(":")[2] for token in row] for row in rows]
    return "slot" if likeness(left) >= likeness(right) else "slot_reversed"


def _is_libsvm(rows: list[list[str]], known: Collection[str]) -> bool:
    """Whether the rows are `label id:value...`. With `label:weight` they look like slots named by numbers."""
    fitting = [row for row in rows if _LIBSVM.fullmatch(" ".join(row))]
    if 2 * len(fitting) <= len(rows) or all(len(row) == 1 for row in fitting):
        return False
    is_plain = any(":" not in row[0] or "qid:" in "".join(row[:2]) for row in fitting)
    return is_plain or not any(name.isdigit() for name in known)


def _shape(tokens: list[str]) -> str:
    """The format that one row looks like, or "" for a label alone.

    Multislot comes with its number of columns, so that only rows which agree on that count together.
    """
    tokens = list(itertools.takewhile(lambda token: token[0] != "#", tokens)) or tokens
    if (groups := count_groups(tokens)) and len(groups) > 1:
        return f"multislot{len(groups)}"
    plain = sum(1 for _ in itertools.takewhile(lambda token: ":" not in token, tokens))
    if plain == len(tokens):
        return "" if re.fullmatch(r"[+-]?[01]", "".join(tokens)) else "csv"
    pairs = [token for token in tokens[plain:] if not token.startswith("qid:")]
    if any(":" not in token for token in pairs) or re.search(r"[,;|]|::", tokens[0]) or split_type(tokens[0])[1]:
        return "csv"
    if pairs and all(re.fullmatch(r"[0-9]+:-?[0-9]+:[^:]+", token) for token in pairs):
        return "libffm"
    if plain == 0:
        return "slot"
    return "libsvm" if all(re.fullmatch(r"-?[0-9]+:[^:]+", token) for token in pairs) else "csv"
