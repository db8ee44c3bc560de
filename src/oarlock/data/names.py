"""Column names: ranges, widths, and finding them in a header."""

import difflib
import re
from collections.abc import Iterable, Mapping, Sequence

from oarlock.errors import ConfigError, DataError

MAX_COLUMNS = 100_000

_RANGE = re.compile(r"(.*?)([0-9]+)\.\.(.*?)([0-9]+)")
_WIDTH = re.compile(r"(.+)\[([0-9]+)\]")
_TYPED = re.compile(r"(.+):(token|float)([ _]seq)?", re.IGNORECASE)
_SPACING = re.compile(r"[\s_-]+")
_NUMBERED = re.compile(r"(.*?)(0|[1-9][0-9]*)")


def expand(key: str, entries: object) -> tuple[str, ...]:
    """Return the names in the setting `key`, with ranges such as `C1..C26` written out."""
    entries = [entries] if isinstance(entries, str) else entries
    if not isinstance(entries, Iterable):
        raise ConfigError(f"{key} must be a list of column names, not {entries!r}")
    names: list[str] = []
    for entry in entries:
        if not isinstance(entry, str) or not entry.strip():
            raise ConfigError(f"{key} holds {entry!r}; a column name is a string that is not empty")
        match = _RANGE.fullmatch(entry)
        if not match:
            names.append(entry)
            continue
        stem = match[1]
        first = int(match[2])
        last = int(match[4])
        if match[3] not in ("", stem) or not 0 <= last - first < MAX_COLUMNS:
            raise ConfigError(f"{key} holds {entry!r}; a range counts up, as C1..C26 does, to {MAX_COLUMNS:,} names")
        names += [f"{stem}{number:0{len(match[2])}}" for number in range(first, last + 1)]
    return tuple(names)


def contract(names: Iterable[str]) -> list[str]:
    """The reverse of `expand`: write each run of three or more numbered names as a range."""
    runs: list[list[str]] = []
    following = None
    for name in names:
        if name != following:
            runs.append([])
        runs[-1].append(name)
        match = _NUMBERED.fullmatch(name)
        following = f"{match[1]}{int(match[2]) + 1}" if match else None
    short: list[str] = []
    for run in runs:
        span = f"{run[0]}..{run[-1]}"
        short += [span] if len(run) > 2 and expand("columns", span) == tuple(run) else run
    return short


def split_width(entry: str) -> tuple[str, int]:
    """Split `name[13]` into its name and width. A plain name is 1 wide."""
    match = _WIDTH.fullmatch(entry)
    if match and not 0 < int(match[2]) <= MAX_COLUMNS:
        raise ConfigError(f"the width in {entry!r} must be from 1 to {MAX_COLUMNS:,}")
    return (match[1], int(match[2])) if match else (entry, 1)


def literal(name: str) -> str:
    """A file's column as a schema must name it. With a last `_`, which matching ignores, it is no range or width."""
    return f"{name}_" if _RANGE.fullmatch(name) or _WIDTH.fullmatch(name) else name


def split_type(name: str) -> tuple[str, str]:
    """Split RecBole's `user_id:token` into a name and a type. Any other name has the type ""."""
    match = _TYPED.fullmatch(name)
    return (match[1], match[2].lower() + ("_seq" if match[3] else "")) if match else (name, "")


def check_width(where: str, columns: int) -> None:
    """Refuse a table that is too wide."""
    if columns > MAX_COLUMNS:
        raise DataError(f"{where}: expected at most {MAX_COLUMNS:,} columns, found {columns:,}")


def fields_of(name: str, width: int) -> list[str]:
    """A name for each number of a dense column."""
    return [name] if width == 1 else [f"{name}[{k}]" for k in range(width)]


def listed(names: Iterable[str], most: int = 30) -> str:
    """Names for a message."""
    short = contract(names)
    return ", ".join(short[:most]) + (f" and {len(short) - most} more" if len(short) > most else "")


def fold(name: str) -> str:
    """What is left of a name when case, spaces, hyphens and underscores do not count."""
    return _SPACING.sub("", name.casefold()) or name


def spellings(name: str) -> set[str]:
    """The folded names that a column goes by: with its type, if it has one, and without."""
    return {fold(name), fold(split_type(name)[0])} if ":" in name else {fold(name)}


class Header:
    """The names that a file or a table gives its columns.

    Attributes:
        names: The file's own, and then those of the `constants`.
        constants: Columns that the file does not hold, each with the one text that all its rows have.
    """

    def __init__(self, names: Sequence[str], where: str, constants: Mapping[str, str] | None = None) -> None:
        check_width(where, len(names))
        self.constants = constants or {}
        self.names = [*names, *self.constants]
        self.where = where
        self._places: dict[str, int] = {}
        self._repeats: dict[str, list[int]] = {}
        for place, name in enumerate(self.names):
            for spelling in spellings(name):
                if (first := self._places.setdefault(spelling, place)) != place:
                    self._repeats.setdefault(spelling, [first]).append(place)

    def __contains__(self, name: object) -> bool:
        return fold(str(name)) in self._places

    def spread(self, name: str, width: int) -> list[str]:
        """The columns that hold a dense column: itself, or one for each of its numbers."""
        fields = fields_of(name, width)
        return fields if name not in self and fields[0] in self else [name]

    def holds(self, name: str) -> bool:
        """Whether a column is here, whole or spread."""
        return name in self or f"{name}[0]" in self

    def find(self, name: str) -> int:
        """The place of a column. The exact spelling wins over one that differs in case or spacing."""
        spelling = fold(name)
        if spelling not in self._places:
            near = difflib.get_close_matches(name, self.names, n=1)
            hint = f" Did you mean {near[0]!r}?" if near else ""
            raise DataError(f"{self.where}: there is no column {name!r}; the columns are {listed(self.names)}.{hint}")
        places = self._repeats.get(spelling, [self._places[spelling]])
        if len(places) > 1:
            places = [k for k in places if name in (self.names[k], split_type(self.names[k])[0])] or places
        if len(places) > 1:
            raise DataError(f"{self.where}: {len(places)} columns are called {name!r}; rename all but one")
        return places[0]
