"""The formats whose tokens name their own column: slot, slot_reversed, libsvm and libffm."""

import numpy as np
from numpy.typing import NDArray

from oarlock.data.formats import lines
from oarlock.data.formats.guess import token_rows, without_comments
from oarlock.data.formats.keys import index_of, lookup
from oarlock.data.formats.roles import ORIGIN, PLACE, SLOT, SPAN, WIDTH, Roles
from oarlock.data.io.streams import Stream
from oarlock.data.names import fold, listed
from oarlock.data.parsing import faults as fault
from oarlock.data.parsing.block import Block
from oarlock.data.parsing.faults import Faults, report
from oarlock.data.parsing.letters import COLON, HASH, LOWER_Q
from oarlock.data.parsing.plan import ParsePlan
from oarlock.data.parsing.scan import (
    MAX_ROW_IDS,
    POINT,
    Floats,
    Ints,
    Text,
    byte,
    digest,
    find,
    is_missing,
    read_id,
    read_number,
    skip_spaces,
    token_end,
)
from oarlock.data.schema import WEIGHTED, Schema
from oarlock.errors import ConfigError, DataError
from oarlock.kernels.jit import helper, jit
from oarlock.kernels.runs import borrowed

_NAMED, _REVERSED, _SVM, _FFM = range(4)
# `weight` is the column that takes the weight in libsvm's `label:weight`, or else one of these.
_NO_LABEL = -1  # Lines cannot start so.
_UNUSED = -2  # They can, and the schema has no weight.
_SHAPES = {"slot": "name:value", "slot_reversed": "value:name", "libsvm": "id:value", "libffm": "field:id:value"}


def prepare(stream: Stream, schema: Schema, scoring: bool, format: str) -> lines.Dialect:
    """How to read a file in one of the four formats."""
    kind = list(_SHAPES).index(format)
    sample = token_rows(without_comments(stream.sample()) if format in WEIGHTED else stream.sample(), 500)
    wanted = list(dict.fromkeys((*schema.feature_names, *schema.target_names, *schema.keep_names)))
    weight = _NO_LABEL
    if format in WEIGHTED:
        leading, keys, strict = _numbered_columns(schema, wanted, format)
        present = {*keys.values()} - {"qid"} | {*leading[: max(map(_plain_tokens, sample), default=0)]}
        if kind == _SVM and schema.label_names and (not scoring or _starts_with_labels(stream.name, sample, schema)):
            present.add(leading[0])
            weight = leading.index(schema.weight) if schema.weight in leading else _UNUSED
            if schema.weight and any(":" in row[0] for row in sample):
                present.add(schema.weight)
        if any(token.startswith("qid:") for row in sample for token in row[:4]):
            present.add("qid")
    else:
        leading = []
        keys = {name: name for name in wanted}
        strict = False
        tokens = (token for row in sample for token in row)
        present = {token.partition(":")[0] if kind == _NAMED else token.rpartition(":")[2] for token in tokens}
        _check_names(stream.name, schema, present, _SHAPES[format])
    plan = ParsePlan(schema, scoring, frozenset(schema.target_names) - present if scoring else frozenset())
    columns = [*leading, *keys.values()]
    roles = Roles(plan, columns)
    index = index_of(list(keys), len(leading))
    defaults = np.full(plan.width, np.nan, np.float32)
    if format in WEIGHTED:  # These formats leave zeros out.
        defaults[: schema.dense_width] = [-schema.origin_of(name) for name in schema.dense_names]
    if weight >= 0 and max(map(_plain_tokens, sample), default=0) <= weight:
        defaults[schema.dense_width] = 1

    def parse(text: Text, starts: Ints, ends: Ints) -> tuple[Block, Faults]:
        faults = Faults(len(starts))
        sizes = ends - starts
        numbers, counts, ids, spans = roles.outputs(sizes)
        numbers[:] = defaults
        table = faults.table()
        longest = int(sizes.max(initial=0)) // 2 + 1
        weights = np.empty(len(ids) if format in WEIGHTED else 0, np.float32)
        scratch = np.empty((2, longest), np.int64), np.empty(longest, np.float32), np.empty(len(columns), np.int64)
        outputs = numbers, counts, ids, weights, spans, table
        total = _parse(text, starts, ends, kind, len(leading), weight, strict, index, roles.table, scratch, outputs)
        faults.add_table(table, text, columns, _SHAPES[format])
        return plan.block(numbers, ids[:total], counts, roles.spans(text, spans), faults, weights[:total]), faults

    return lines.Dialect(parse, lines.Rules(any_hash=kind == _SVM))


def _starts_with_labels(file: str, rows: list[list[str]], schema: Schema) -> bool:
    """Whether a libsvm file that is being scored has labels. XGBoost's `label:weight` looks like a feature."""
    if any(":" not in row[0] or "qid:" in "".join(row[1:2]) for row in rows):
        return True
    keys = [[token.partition(":")[0] for token in row[:2]] for row in rows]
    firsts = {row[0] for row in keys}
    # With `positive` alone any number could be a label, but labels are small.
    if not rows or any(schema.label_value(key) is None or len(key.lstrip("+-")) > 3 for key in firsts):
        return False
    if any(not key.isdecimal() for key in firsts):
        return True
    pairs = [row for row in keys if len(row) == 2 and row[1].isdecimal()]
    if any(int(first) == int(second) for first, second in pairs):
        return True  # No feature comes twice.
    ascending = all(int(first) < int(second) for first, second in pairs)  # As features are written.
    if ascending and len(firsts) > 2 and schema.positive:
        return False
    if ascending and len(firsts) == 1 and not schema.weight:
        return False
    raise DataError(
        f"{file}, line 1: {rows[0][0]!r} may be a label with its weight, or a feature; "
        "start each line with a label alone, such as 0"
    )


def _plain_tokens(row: list[str]) -> int:
    """How many tokens lead a row without a colon."""
    return next((k for k, token in enumerate(row) if ":" in token), len(row))


def _numbered_columns(schema: Schema, wanted: list[str], format: str) -> tuple[list[str], dict[str, str], bool]:
    """The columns that lead a line without a colon, the column for each key, and whether another key is an error."""
    slots = set(schema.slot_names if format == "libsvm" else ())
    every = [name for name in dict.fromkeys((*schema.column_names, *wanted, *schema.ignore_names)) if name not in slots]
    leading = [name for name in every if name in (*schema.label_names, schema.weight) and not name.isdigit()]
    leading = leading or list(schema.label_names)
    rest = [name for name in every if name not in leading and name != "qid"]
    keys = {"qid": "qid"}
    if all(name.isdigit() for name in rest):
        return leading, keys | {name: name for name in rest}, False
    if format == "libsvm":
        odd = listed(name for name in rest if not name.isdigit())
        raise ConfigError(f"libsvm has no column {odd}; apart from the slots, a column is `qid` or a feature's number")
    return leading, keys | {str(field): name for field, name in enumerate(rest)}, True


def _check_names(file: str, schema: Schema, present: set[str], shape: str) -> None:
    """An unlisted name is ignored and an absent one is empty, so a misspelling would be silent."""
    if present and present.isdisjoint(schema.feature_names) and not present <= set(schema.target_names):
        raise DataError(
            f"{file}, line 1: expected {shape} with names such as {listed(schema.feature_names, 5)}, "
            f"found only the names {listed(sorted(present), 5)}"
        )
    spellings = {fold(name): name for name in present - set(schema.feature_names)}
    for name in schema.feature_names:
        if name not in present and fold(name) in spellings:
            raise DataError(f"{file}: expected the name {name!r}, found {spellings[fold(name)]!r}; spell them alike")


@helper
def _colon(text: Text, at: int, end: int) -> int:
    while at < end and byte(text, at) != COLON:
        at += 1
    return at


@helper
def _parts(text: Text, start: int, stop: int, colon: int, kind: int) -> tuple[int, int, int, int, int, int]:
    """The spans of a token's key, id and value."""
    if kind == _NAMED:
        return start, colon, colon + 1, stop, colon + 1, stop
    if kind == _REVERSED:
        colon = stop - 1
        while byte(text, colon) != COLON:
            colon -= 1
        return colon + 1, stop, start, colon, start, colon
    if kind == _SVM:
        return start, colon, start, colon, colon + 1, stop
    second = _colon(text, colon + 1, stop)
    return start, colon, colon + 1, second, min(second + 1, stop), stop


@jit
def _parse(
    text: Text,
    starts: Ints,
    ends: Ints,
    kind: int,
    leading: int,
    weight: int,
    strict: bool,
    index: Ints,
    roles: Ints,
    scratch: tuple[Ints, Floats, Ints],
    outputs: tuple[Floats, NDArray[np.int32], Ints, Floats, Ints, Ints],
) -> int:
    """Fill the outputs, and return how many ids there are.

    The first `leading` columns are written without a key, and `plain` counts those read. A row's ids and their slots
    wait in `found` until it ends. `first` and `second` are the span of a token's value, or what `report` needs.
    """
    found, found_weights, seen = scratch
    numbers, counts, ids, weights, spans, table = outputs
    text = borrowed(text)
    index = borrowed(index)
    total = 0
    slots = counts.shape[1]
    for row in range(len(starts)):
        end = ends[row]
        size = 0
        plain = 0
        code = 0
        column = -1
        first = 0
        second = 0
        for k in range(len(seen)):
            seen[k] = 0
        start = skip_spaces(text, starts[row], end)
        while start < end and not (kind >= _SVM and byte(text, start) == HASH):
            stop = token_end(text, start)
            if kind >= _SVM:
                stop = find(text, start, stop, HASH)  # A comment needs no space before it.
            colon = _colon(text, start, stop)
            if colon < stop and plain == 0 and weight != _NO_LABEL and byte(text, start) != LOWER_Q:
                stop = colon  # `label:weight` is read as two tokens, but `qid:` is not.
            id_start = start
            id_end = stop
            first = start
            second = stop
            if colon == start and plain == 1 and weight != _NO_LABEL:
                if weight == _UNUSED:
                    start = skip_spaces(text, stop, end)
                    continue
                column = weight
                first += 1
                plain += weight == 1
            elif colon < stop:
                key, key_end, id_start, id_end, first, second = _parts(text, start, stop, colon, kind)
                column = lookup(index, digest(text, key, key_end))
                plain = leading
            elif plain < leading:
                column = plain
                plain += 1
            else:
                code = fault.PAIR
                column = -1
                break
            slot = -1
            place = -1
            span = -1
            if column >= 0:
                slot = roles[column, SLOT]
                place = roles[column, PLACE]
                span = roles[column, SPAN]
                seen[column] += 1
            elif kind == _SVM and slots:
                slot = min(size, slots - 1)
            elif kind == _FFM and (strict or first == second):
                code = fault.FIELD if strict else fault.PAIR
                first = start
                second = stop
                break
            if span >= 0:
                spans[0, row, span] = id_start if kind == _FFM else first
                spans[1, row, span] = id_end if kind == _FFM else second
            number = 1.0
            if place >= 0 or (slot >= 0 and kind >= _SVM):
                number, after, valid = read_number(text, first, second, POINT)
                if not valid or after != second:
                    if place < 0 or not is_missing(text, first, second):
                        if first < second:
                            code = fault.NUMBER
                        else:
                            code = fault.PAIR
                            first = start
                        break
                    number = np.nan
                if place >= 0 and seen[column] <= roles[column, WIDTH]:
                    numbers[row, place + seen[column] - 1] = number - roles[column, ORIGIN]
            if slot >= 0 and (id_start < id_end or kind >= _SVM):
                value, after, valid = read_id(text, id_start)
                if not valid or after != id_end:
                    code = fault.ID
                    first = id_start
                    second = id_end
                    break
                found[0, size] = value
                found[1, size] = slot
                found_weights[size] = number
                size += 1
            start = skip_spaces(text, stop, end)
        for k in range(len(seen)):
            fixed = roles[k, PLACE] >= 0 or roles[k, SPAN] >= 0
            if code == 0 and fixed and seen[k] != 0 and seen[k] != roles[k, WIDTH]:
                code = fault.WIDTH
                column = k
                first = roles[k, WIDTH]
                second = seen[k]
        if code == 0 and kind == _SVM and slots > 1 and size != slots:
            code = fault.ID_COUNT
            column = -1
            first = slots
            second = size
        if code == 0 and size > MAX_ROW_IDS:
            code = fault.TOO_MANY
            column = -1
        if code:
            report(table, row, code, column, first, second)
        else:
            _sort_by_slot(found, found_weights, size, counts, row, ids, weights, total)
            total += size
    return total


@helper
def _sort_by_slot(
    found: Ints,
    found_weights: Floats,
    size: int,
    counts: NDArray[np.int32],
    row: int,
    ids: Ints,
    weights: Floats,
    at: int,
) -> None:
    """A stable counting sort. The row's counts serve as the cursors, and are counts again at the end."""
    for k in range(size):
        counts[row, found[1, k]] += 1
    before = 0
    for slot in range(counts.shape[1]):
        count = counts[row, slot]
        counts[row, slot] = before
        before += count
    for k in range(size):
        place = at + counts[row, found[1, k]]
        counts[row, found[1, k]] += 1
        ids[place] = found[0, k]
        if len(weights):
            weights[place] = found_weights[k]
    for slot in range(counts.shape[1] - 1, 0, -1):
        counts[row, slot] -= counts[row, slot - 1]
