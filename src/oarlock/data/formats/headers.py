"""Finding a CSV file's header, or the order of its fields if it has none."""

import collections
import contextlib
import dataclasses
import itertools
import math
import re
from collections.abc import Callable, Sequence

from oarlock.data.formats.dialect import Preview
from oarlock.data.names import Header, fields_of, fold, listed, spellings
from oarlock.data.parsing.faults import quoted
from oarlock.data.parsing.scan import MISSING
from oarlock.data.schema import LABEL_WORDS, Schema, label_word
from oarlock.errors import ConfigError, DataError

_MOST_STEMS = 200  # Each is looked for in every cell.
SEPARATOR_HINT = "If the fields are divided by something unusual, give it as `separator` (--separator)."


@dataclasses.dataclass(frozen=True)
class Layout:
    """The names of a file's fields, and the first row of data."""

    header: Header
    body: int


def unnamed_layouts(schema: Schema, scoring: bool, partition: Header) -> list[list[str]]:
    """The fields that a file without a header may have. `name[n]` takes n fields, or one that holds a list."""
    try:
        order = schema.column_order(without=partition)
    except ConfigError:
        return []
    omissions: list[set[str]] = [set()]
    if scoring:  # Such a file may leave out what only training needs, or all but the features.
        targets = set(schema.target_names)
        omissions += [set(schema.label_names), targets, targets | set(schema.ignore_names)]
        omissions.append(set(order) - set(schema.feature_names))
    kept = set(schema.keep_names)
    orders = [[name for name in order if name not in omitted or name in kept] for omitted in omissions]
    spread = [
        [field for name in order for field in fields_of(name, schema.dense_widths.get(name, 1))] for order in orders
    ]
    return spread + (orders if schema.list_separator else [])


def as_columns(header: Header, schema: Schema) -> list[str]:
    """A header as the schema's `columns`: in its spelling, with one entry for `name[0]`, `name[1]`..."""
    spelled: dict[int, str | None] = {}
    for name in (*schema.ignore_names, *schema.read_names):
        fields = header.spread(name, schema.dense_widths.get(name, 1))
        places = []
        with contextlib.suppress(DataError):  # Whether a column may be absent or there twice is for the reader to say.
            places = [header.find(field) for field in fields]
        # Numbers that are scattered have no place in `columns`, so files without a header are then refused.
        if places and places == list(range(places[0], places[0] + len(fields))):
            spelled |= dict.fromkeys(places) | {places[0]: name}
    columns = []
    taken = set(spelled.values()) | set(schema.read_names)
    for place, name in enumerate(header.names):
        if place not in spelled:
            spare = (f"column{place + 1}{'_' * k}" for k in itertools.count())
            usable = [name] if name.strip() and not re.search(r"\.\.|\]$", name) else []
            spelled[place] = next(each for each in itertools.chain(usable, spare) if each not in taken)
            taken.add(spelled[place])
        if (entry := spelled[place]) is not None:
            columns.append(entry)
    return columns


def find_named(file: str, table: Preview, schema: Schema) -> Layout | None:
    """The header, if the file has one with the schema's names."""
    wanted = schema.read_names
    top, hits = table.header_row(wanted)
    # A row of data may hold some columns' names by chance, above all if they are numbers.
    words = {fold(name) for name in wanted if not name.isdigit()}
    named = [k for k, field in enumerate(table.rows[top]) if spellings(field) & words]
    recurs = any(row[k : k + 1] == [table.rows[top][k]] for row in table.rows[top + 1 : top + 100] for k in named)
    likely = named and not recurs and (top == table.first_row() or 2 * hits > len(schema.feature_names))
    if hits != len(set(wanted)) and not likely:
        return None
    names = table.names_at(top)
    return Layout(Header(names, f"{file}, line {table.lines[top]}"), top + 1)


def find_unnamed(
    file: str, table: Preview, schema: Schema, scoring: bool, possible: list[list[str]], first_header: Header | None
) -> Layout:
    """Which of the `possible` fields a file without a header has, or those of the dataset's `first_header`."""
    first = table.first_row()
    where = f"{file}, line {table.lines[first]}"
    rows = table.rows[first:]
    found = f"found {quoted(table.separator.join(rows[0]))}"
    hint = f". {SEPARATOR_HINT}" if table.width == 1 and not schema.separator else ""
    # A row with a label in it is data, however odd it looks. One letter, such as `y`, may be a name.
    labelled = any(len(word) > 1 for word in _known_labels(schema).intersection(map(label_word, rows[0])))
    if not labelled and _is_renamed_header(rows, (*schema.read_names, *schema.column_names)):
        raise DataError(
            f"{where}: this looks like a header, but it has none of the columns {listed(schema.feature_names)}; "
            f"{found}. Rename the columns, or if it is a row of data, put a header above it{hint}"
        )
    inherited = [first_header.names] if first_header else []
    layouts = possible if schema.columns or not inherited else inherited
    if not layouts:
        names = listed(schema.read_names)
        raise DataError(f"{where}: expected a header with {names}, {found}; if there is none, set `columns`{hint}")
    widths = (table.width, max(map(len, rows)), table.used)
    fitting = [layout for width in widths for layout in (*layouts, *inherited) if len(layout) == width]
    if not fitting and not (schema.pad_short_rows and table.width < len(layouts[0])):
        raise DataError(
            f"{where}: expected a header, or {len(layouts[0])} fields ({listed(layouts[0])}), {found} with "
            f"{len(rows[0])} field(s); `columns` names the fields of a file that has no header{hint}"
        )
    header = Header((fitting or layouts)[0], where)
    if first_header:
        check_same_order(header, first_header, schema)
    # A row that is taken for a title is lost, and shifts every score after it.
    starts = (k for k, row in enumerate(table.rows[:first]) if _may_start_row(row[0], header, schema, scoring))
    return Layout(header, next(starts, first))


def _may_start_row(text: str, header: Header, schema: Schema, scoring: bool) -> bool:
    """Whether the first column may hold this text, in a row whose other fields are empty."""
    column = fold(header.names[0])
    if column in map(fold, schema.label_names):
        is_continuous = column in map(fold, schema.continuous_names)
        return _is_number(text) if is_continuous else label_word(text) in _known_labels(schema)
    if not scoring and schema.label_names:
        return False  # It would have no label.
    if column in map(fold, (*schema.dense_names, schema.weight or "")):
        return _is_number(text) or text.casefold() in MISSING
    return not text.startswith(("# ", "sep="))


def check_same_order(assumed: Header, given: Header, schema: Schema) -> None:
    """Refuse a file without a header if it may as well have the fields of a sibling that has one."""
    fields = [field for name in schema.feature_names for field in given.spread(name, schema.dense_widths.get(name, 1))]
    both = [name for name in (*fields, *schema.target_names) if name in assumed and name in given]
    if len(assumed.names) == len(given.names) and any(assumed.find(name) != given.find(name) for name in both):
        raise DataError(
            f"{assumed.where}: there is no header, and the fields may be {listed(assumed.names)}, or as in "
            f"{given.where}, {listed(given.names)}; give each file a header"
        )


def _known_labels(schema: Schema) -> set[str]:
    return set(map(label_word, [*schema.positive, *(schema.negative or ())] if schema.positive else LABEL_WORDS))


def _is_renamed_header(rows: list[list[str]], names: Sequence[str]) -> bool:
    """Whether the first row is distinct words that no later row repeats, and is unlike those rows."""
    # pandas gives its index no name, and some programs end each line with a separator.
    places = [k for k, word in enumerate(rows[0]) if word or 0 < k < len(rows[0]) - 1]
    top = [rows[0][k] for k in places]
    if len(set(top)) < len(top) or any(not re.search(r"[^\W\d]", word) or _is_number(word) for word in top):
        return False
    columns = [[row[k] for row in rows[1:] if row[k:] and row[k].casefold() not in MISSING] for k in places]
    if any(word.casefold() in MISSING or word in cells for word, cells in zip(top, columns, strict=True)):
        return False
    stems = [stem for name in names[:_MOST_STEMS] if len(stem := fold(name)) > 2]

    def is_like_a_name(word: str) -> bool:
        return any(stem in fold(word) for stem in stems) and not re.search(r"\d", word)

    def has_digit(word: str) -> bool:
        return bool(re.search(r"\d", word))

    def without_digits(word: str) -> str:
        return re.sub(r"[\d.,+-]", "", word)

    chance = 1.0
    like_names = 0
    for word, cells in zip(top, columns, strict=True):
        if _stands_out(word, cells, _is_number, 1) or _stands_out(word, cells, without_digits, 3):
            return True
        like_names += is_like_a_name(word) and not any(map(is_like_a_name, cells))
        like_names += not has_digit(word) and _stands_out(word, cells, has_digit, 1)
        # The Good-Turing estimate of the chance that a row of data has a value which no other row has.
        chance *= (list(collections.Counter(cells).values()).count(1) + 1) / (len(cells) + 1)
    return chance < 0.02 or like_names >= math.ceil(len(top) / 2)


def _stands_out(word: str, cells: list[str], trait: Callable[[str], object], least: int) -> bool:
    """Whether the cells, of which there must be `least` or more, all agree in a trait, and the word differs."""
    return len(cells) >= least and len(shared := set(map(trait, cells))) == 1 and trait(word) not in shared


def _is_number(word: str) -> bool:
    return bool(re.fullmatch(r"[+-]?[\d.,]+([eE][+-]?\d+)?", word))
