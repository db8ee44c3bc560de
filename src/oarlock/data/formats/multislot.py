"""Paddle's MultiSlot text: `count value...` for each column in order."""

import collections
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from oarlock.data import faults as fault
from oarlock.data.assemble import Plan
from oarlock.data.block import Block, gather, offsets_of
from oarlock.data.faults import Faults, report
from oarlock.data.formats import Chunk, lines
from oarlock.data.formats.guess import count_groups, token_rows
from oarlock.data.formats.roles import ONLY_ONE, PLACE, SLOT, SPAN, WIDTH, Roles
from oarlock.data.scan import (
    MAX_ROW_IDS,
    POINT,
    Floats,
    Ints,
    Text,
    byte,
    digit_run,
    digits_value,
    is_missing,
    is_space,
    read_id,
    read_number,
    read_short_number,
    skip_spaces,
    token_end,
    word,
)
from oarlock.data.schema import Schema
from oarlock.data.streams import Stream
from oarlock.kernels.jit import jit
from oarlock.kernels.runs import borrowed

_ONE_VALUE = np.uint64(int.from_bytes(b" 1 ", "little"))


def chunks(stream: Stream, schema: Schema, scoring: bool) -> Iterator[Chunk]:
    """Read a multislot file."""
    order = _layout(stream.sample(), schema, scoring)
    plan = Plan(schema, scoring, frozenset(schema._target_names) - set(order))
    roles = Roles(plan, order)
    # The kernel writes ids in the file's order of slots.
    in_file = roles.table[:, SLOT] >= 0
    shuffle = np.argsort(roles.table[in_file, SLOT])
    in_order = bool((np.diff(shuffle) > 0).all())
    roles.table[in_file, SLOT] = np.arange(len(shuffle))

    def parse(text: Text, starts: Ints, ends: Ints) -> tuple[Block, Faults]:
        faults = Faults(len(starts))
        numbers, counts, ids, spans = roles.outputs(starts, ends)
        table = faults.table()
        ids = ids[: _parse(text, starts, ends, roles.table, numbers, counts, ids, spans, table)]
        faults.add_table(table, text, order)
        if not in_order:
            first = offsets_of(counts)[:-1].reshape(counts.shape)[:, shuffle]
            counts = np.ascontiguousarray(counts[:, shuffle])
            ids = gather(ids, first, first + counts)
        return plan.block(numbers, ids, counts, roles.spans(text, spans), faults), faults

    return lines.chunks(stream, parse, lines.Rules())


def _layout(sample: str, schema: Schema, scoring: bool) -> tuple[str, ...]:
    """The columns of this file, which may lead with an instance id and, for scoring, lack the targets."""
    order = schema._order(instance_id=True)
    rows = [groups for row in token_rows(sample, 20) if (groups := count_groups(row))]
    if not rows:
        return order
    [(width, _)] = collections.Counter(map(len, rows)).most_common(1)
    # A first column of labels means that the schema lacks a column, which must not pass for an instance id.
    leading = [row[0] for row in rows if len(row) == width]
    words = {values[0] for values in leading if len(values) == 1}
    labelled = all(Schema("label")._label_value(word) is not None for word in words)
    labelled |= any(schema._label_value(word) for word in words) and len(words) < len(leading)
    has_id = all(len(values) == 1 for values in leading) and not labelled
    layouts = []
    for dropped in ((), schema._target_names, schema.label_names) if scoring else ((),):
        layout = tuple(name for name in order if name not in dropped or name in schema._keep_names)
        layouts += [layout, ("instance id", *layout)] if has_id else [layout]
    return next((layout for layout in layouts if len(layout) == width), order)


@jit
def _parse(
    text: Text,
    starts: Ints,
    ends: Ints,
    roles: Ints,
    numbers: Floats,
    counts: NDArray[np.int32],
    ids: Ints,
    spans: Ints,
    table: Ints,
) -> int:
    text, total = borrowed(text), 0
    for row in range(len(starts)):
        at, end, before = starts[row], ends[row], total
        code, column, start, count = 0, 0, 0, 0
        for column in range(len(roles)):
            slot = roles[column, SLOT]
            # Most columns are a plain slot with one id, written in the plainest way.
            if slot >= 0 and roles[column, SPAN] < 0 and word(text, at) & np.uint64(0xFFFFFF) == _ONE_VALUE:
                run = digit_run(text, at + 3)
                value, valid = digits_value(text, at + 3, run)
                if valid and run <= 20 and is_space(byte(text, at + 3 + run)):
                    ids[np.uint64(total)], counts[row, slot] = value, 1
                    at, total = at + 3 + run, total + 1
                    continue
            start = at = skip_spaces(text, at, end)
            count = byte(text, at) - 48
            if 0 <= count <= 9 and byte(text, at + 1) == 32:
                at += 1
            else:
                count, at, valid = read_id(text, at)
                if not (valid and is_space(byte(text, at)) and 0 <= count <= MAX_ROW_IDS):
                    code = fault.COUNT
                    break
            place, opening = roles[column, PLACE], at
            if (place >= 0 or roles[column, ONLY_ONE]) and count != 0 and count != roles[column, WIDTH]:
                code = fault.WIDTH
                break
            if slot >= 0:
                counts[row, slot] = count
                for _ in range(count):
                    start = skip_spaces(text, at, end)
                    id_bits, at, valid = read_id(text, start)
                    if not (valid and is_space(byte(text, at))):
                        code = fault.ID
                        break
                    ids[np.uint64(total)] = id_bits
                    total += 1
            else:
                for k in range(count):
                    if place >= 0 and byte(text, at) == 32:
                        number, after = read_short_number(text, at + 1)
                        if after > at + 1 and is_space(byte(text, after)):
                            numbers[row, place + k], at = number, after
                            continue
                    start = skip_spaces(text, at, end)
                    if start == end:
                        code = fault.NUMBER if place >= 0 else fault.CUT
                        break
                    if place >= 0:
                        number, at, valid = read_number(text, start, end, POINT)
                        if valid and is_space(byte(text, at)):
                            numbers[row, place + k] = number
                            continue
                    at = token_end(text, start)
                    if place >= 0 and not is_missing(text, start, at):
                        code = fault.NUMBER
                        break
            if code:
                break
            if roles[column, SPAN] >= 0:
                spans[0, row, roles[column, SPAN]] = skip_spaces(text, opening, at)
                spans[1, row, roles[column, SPAN]] = at
        if code == 0:
            start = skip_spaces(text, at, end)
            code = fault.LEFTOVER if start < end else fault.TOO_MANY if total - before > MAX_ROW_IDS else 0
        if code:
            wrong_width = code == fault.WIDTH
            first = roles[column, WIDTH] if wrong_width else start
            report(table, row, code, column, first, count if wrong_width else token_end(text, start))
            total = before
            for slot in range(counts.shape[1]):
                counts[row, slot] = 0
    return total
