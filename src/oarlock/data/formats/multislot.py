"""Paddle's MultiSlot text: `count value...` for each column in order."""

import collections

import numpy as np
from numpy.typing import NDArray

from oarlock.data.formats import lines
from oarlock.data.formats.guess import count_groups, token_rows
from oarlock.data.formats.roles import ONLY_ONE, ORIGIN, PLACE, SLOT, SPAN, WIDTH, Roles
from oarlock.data.io.streams import Stream
from oarlock.data.parsing import faults as fault
from oarlock.data.parsing.block import Block, gather, offsets_of
from oarlock.data.parsing.faults import Faults, report
from oarlock.data.parsing.letters import ONE, ZERO
from oarlock.data.parsing.plan import ParsePlan
from oarlock.data.parsing.scan import (
    MAX_ROW_IDS,
    POINT,
    Floats,
    Ints,
    Text,
    byte,
    is_missing,
    read_id,
    read_number,
    skip_spaces,
    token_end,
)
from oarlock.data.parsing.tokens import NUMBER_LETTERS, Ends, end_of, find_ends, read_list, read_singles, room_for_ends
from oarlock.data.schema import LABEL_WORDS, Schema, label_word
from oarlock.kernels.jit import jit
from oarlock.kernels.runs import borrowed


def prepare(stream: Stream, schema: Schema, scoring: bool) -> lines.Dialect:
    """How to read a multislot file."""
    order = _layout(stream.sample(), schema, scoring)
    plan = ParsePlan(schema, scoring, frozenset(schema.target_names) - set(order))
    roles = Roles(plan, order)
    # The kernel writes ids in the file's order of slots.
    in_file = roles.table[:, SLOT] >= 0
    shuffle = np.argsort(roles.table[in_file, SLOT])
    in_order = bool((np.diff(shuffle) > 0).all())
    roles.table[in_file, SLOT] = np.arange(len(shuffle))
    runs = _runs(roles.table)

    def parse(text: Text, starts: Ints, ends: Ints) -> tuple[Block, Faults]:
        faults = Faults(len(starts))
        sizes = ends - starts
        table = faults.table()
        numbers, counts, ids, spans = roles.outputs(sizes)
        edges = room_for_ends(int(sizes.max(initial=0)))
        total = _parse(text, starts, ends, roles.table, runs, edges, numbers, counts, ids, spans, table)
        ids = ids[:total]
        faults.add_table(table, text, order)
        if not in_order:
            first = offsets_of(counts)[:-1].reshape(counts.shape)[:, shuffle]
            counts = np.ascontiguousarray(counts[:, shuffle])
            ids = gather(ids, first, first + counts)
        return plan.block(numbers, ids, counts, roles.spans(text, spans), faults), faults

    return lines.Dialect(parse)


def _layout(sample: str, schema: Schema, scoring: bool) -> tuple[str, ...]:
    """The columns of this file, which may lead with an instance id and, for scoring, lack the targets."""
    order = schema.column_order(instance_id=True)
    rows = [groups for row in token_rows(sample, 20) if (groups := count_groups(row))]
    if not rows:
        return order
    [(width, _)] = collections.Counter(map(len, rows)).most_common(1)
    # A first column of labels means that the schema lacks a column, which must not pass for an instance id.
    leading = [row[0] for row in rows if len(row) == width]
    words = {values[0] for values in leading if len(values) == 1}
    labelled = all(label_word(word) in LABEL_WORDS for word in words)
    labelled |= any(schema.label_value(word) for word in words) and len(words) < len(leading)
    has_id = all(len(values) == 1 for values in leading) and not labelled
    layouts = []
    for dropped in ((), schema.target_names, schema.label_names) if scoring else ((),):
        layout = tuple(name for name in order if name not in dropped or name in schema.keep_names)
        layouts += [layout, ("instance id", *layout)] if has_id else [layout]
    return next((layout for layout in layouts if len(layout) == width), order)


def _runs(roles: Ints) -> Ints:
    """For each column, the length of the run that it starts, which `read_singles` can read in one call.

    A run is of slots, or of dense columns that are 1 wide and have neighbouring places.
    """
    runs = np.zeros(len(roles) + 1, np.int64)
    follows = None
    for column, (slot, place, width, span, _, origin) in reversed(list(enumerate(roles.tolist()))):
        if span < 0 and (slot >= 0 or (place >= 0 and width == 1 and not origin)):
            runs[column] = 1 + (runs[column + 1] if follows == (place + 1 if place >= 0 else -1) else 0)
        follows = place
    return runs


@jit
def _parse(
    text: Text,
    starts: Ints,
    ends: Ints,
    roles: Ints,
    runs: Ints,
    edges: Ends,
    numbers: Floats,
    counts: NDArray[np.int32],
    ids: Ints,
    spans: Ints,
    table: Ints,
) -> int:
    """Fill the outputs, and return how many ids there are. `token` counts the tokens of a line that are done.

    Vector code reads the plainly written values of each column, and the rest is read token by token.
    """
    text = borrowed(text)
    edges = borrowed(edges)
    numbers = borrowed(numbers)
    ids = borrowed(ids)
    total = 0
    for row in range(len(starts)):
        end = ends[row]
        before = total
        find_ends(text, starts[row], end, edges)
        code = 0
        column = 0
        start = 0
        count = 0
        token = 0
        while column < len(roles):
            slot = roles[column, SLOT]
            place = roles[column, PLACE]
            span = roles[column, SPAN]
            at = end_of(edges, token)
            stop = end_of(edges, token + 1)
            count = byte(text, stop - 1) - ZERO
            first_number = row * numbers.shape[1] + place
            # Whether this column and the next both have a count of 1. Two branches would be harder to predict.
            if runs[column] > 1 and (count ^ 1) | (byte(text, end_of(edges, token + 3) - 1) ^ ONE) == 0:
                done = 0
                if slot >= 0:
                    done = read_singles(text, edges, token, runs[column], ids, total)
                    for k in range(done):
                        counts[row, np.uint64(slot + k)] = 1
                    total += done
                elif end_of(edges, token + 2) - stop <= 2 + NUMBER_LETTERS:
                    done = read_singles(text, edges, token, runs[column], numbers, first_number)
                if done:
                    column += done
                    token += 2 * done
                    continue
            if not (stop == at + 2 and 0 <= count <= 9):
                start = skip_spaces(text, at + 1 if at < stop else end, end)
                count, at, valid = read_id(text, start)
                if not (valid and at == stop and 0 <= count <= MAX_ROW_IDS):
                    code = fault.COUNT
                    break
            if (place >= 0 or roles[column, ONLY_ONE]) and count != 0 and count != roles[column, WIDTH]:
                code = fault.WIDTH
                break
            token += 1
            done = 0
            if slot >= 0:
                counts[row, slot] = count
                done = read_list(text, edges, token, count, ids, total)
            elif place >= 0 and count > 2:
                done = read_list(text, edges, token, count, numbers, first_number)
            for k in range(done, count):
                start = skip_spaces(text, end_of(edges, token + k), end)
                stop = end_of(edges, token + k + 1)
                if start == end:
                    code = fault.ID if slot >= 0 else fault.NUMBER if place >= 0 else fault.CUT
                elif slot >= 0:
                    id_bits, at, valid = read_id(text, start)
                    ids[np.uint64(total + k)] = id_bits
                    code = 0 if valid and at == stop else fault.ID
                elif place >= 0:
                    number, at, valid = read_number(text, start, end, POINT)
                    if valid and at == stop:
                        numbers[row, place + k] = number - roles[column, ORIGIN]
                    elif not is_missing(text, start, stop):
                        code = fault.NUMBER
                if code:
                    break
            if code:
                break
            if span >= 0:
                stop = end_of(edges, token + count)
                spans[0, row, span] = skip_spaces(text, end_of(edges, token), stop)
                spans[1, row, span] = stop
            column += 1
            token += count
            total += count if slot >= 0 else 0
        if code == 0:
            column -= 1
            start = skip_spaces(text, end_of(edges, token), end)
            code = fault.LEFTOVER if start < end else fault.TOO_MANY if total - before > MAX_ROW_IDS else 0
        if code:
            wrong_width = code == fault.WIDTH
            first = roles[column, WIDTH] if wrong_width else start
            report(table, row, code, column, first, count if wrong_width else token_end(text, start))
            total = before
            for slot in range(counts.shape[1]):
                counts[row, slot] = 0
    return total
