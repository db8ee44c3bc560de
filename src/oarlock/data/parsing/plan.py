"""The last step of parsing, which all formats share: labels, sample weights and kept text."""

import numpy as np
from numpy.typing import NDArray

from oarlock.data.names import Header, split_type
from oarlock.data.parsing.block import Block, gather
from oarlock.data.parsing.cells import Cells, NumberColumn
from oarlock.data.parsing.faults import Faults, decode, quoted
from oarlock.data.parsing.scan import MISSING, Floats, Ints, Text, digest
from oarlock.data.schema import Schema, label_word
from oarlock.errors import DataError
from oarlock.kernels.jit import jit
from oarlock.kernels.runs import borrowed
from oarlock.table.hashing import prefetch


class ParsePlan:
    """What a parser must extract from one file.

    Attributes:
        numbers: The place and width in `Block.numbers` of each numeric column.
        texts: The columns to give as spans of text: the kept ones, the group and the labels. One may repeat.
        absent: The target columns that the file lacks. Only a file that is being scored may lack any.
    """

    def __init__(self, schema: Schema, scoring: bool, absent: frozenset[str] = frozenset()) -> None:
        self.schema = schema
        self.scoring = scoring
        self.absent = absent
        self.numbers: dict[str, tuple[int, int]] = {}
        place = 0
        for name, width in (schema.dense_widths | ({schema.weight: 1} if schema.weight else {})).items():
            if name not in absent:
                self.numbers[name] = (place, width)
            place += width
        self.width = place + len(schema.label_names)
        self.texts = (*schema.keep_names, *([schema.group] if schema.group else []), *schema.label_names)

    @staticmethod
    def for_header(schema: Schema, scoring: bool, header: Header) -> "ParsePlan":
        """The plan for a file that names its columns."""
        for name, kind in map(split_type, header.names):
            if kind == "token_seq" and name in schema.slot_names and not schema.list_separator_of(name):
                raise DataError(f'{header.where}: {name}:{kind} holds lists; set list_separator to {{"{name}": " "}}')
        absent = frozenset(name for name in schema.target_names if scoring and name not in header)
        return ParsePlan(schema, scoring, absent - set(schema.keep_names))

    def number_columns(self, header: Header) -> list[NumberColumn]:
        """The columns of a file that fill `Block.numbers`, in order. `name[n]` is one of them, or n."""
        columns = []
        for name, (_, width) in self.numbers.items():
            fields = header.spread(name, width)
            separator = self.schema.list_separator_of(name)
            origin = self.schema.origin_of(name)
            columns += [NumberColumn(field, width // len(fields), separator, origin) for field in fields]
        return columns

    def block(
        self,
        numbers: Floats,
        ids: Ints,
        counts: NDArray[np.int32],
        spans: tuple[Text, Ints, Ints],
        faults: Faults,
        weights: Floats | None = None,
        point: str = ".",
    ) -> Block:
        """Complete and check what a parser found. `spans` has `[rows, len(texts)]` starts and ends."""
        schema = self.schema
        text, starts, ends = spans
        kept = len(self.texts) - len(schema.label_names)
        for k, name in enumerate(schema.label_names):
            if name not in self.absent:
                own = text, starts[:, kept + k].ravel(), ends[:, kept + k].ravel()
                if name in schema.continuous_names:
                    labels = self._continuous_labels(name, *own, point, faults)
                else:
                    labels = self._labels(name, *own, faults)
                numbers[:, self.width - len(schema.label_names) + k] = labels
        if schema.weight and not self.scoring:
            sample = numbers[:, schema.dense_width]
            faults.add(
                ~(sample >= 0),
                lambda row: f"column {schema.weight!r}: expected a weight of 0 or more, found {sample[row]:g}",
            )
        for name, origin in (schema.origins or {}).items():
            _check_unit(name, numbers[:, self.numbers[name][0]], origin, faults)
        starts = starts[:, :kept]
        ends = ends[:, :kept]
        weights = np.empty(0, np.float32) if weights is None else weights
        lengths = (ends - starts).astype(np.int32)
        return Block(numbers, counts, lengths, ids, weights, gather(text, starts, ends), self.absent)

    def _continuous_labels(self, name: str, text: Text, starts: Ints, ends: Ints, point: str, faults: Faults) -> Floats:
        cells = Cells.single(text, starts[:, None], ends[:, None])
        labels = cells.numbers([NumberColumn(name, 1, "", 0)], point, Faults(len(starts)) if self.scoring else faults)
        if not self.scoring and name not in self.schema.nullable_names:
            faults.add(np.isnan(labels[:, 0]), lambda _: f"column {name!r}: expected a number, found none")
        return labels[:, 0]

    def _labels(self, name: str, text: Text, starts: Ints, ends: Ints, faults: Faults) -> Floats:
        """A column has few distinct labels, so Python can judge each spelling once."""

        def spelling(row: int) -> str:
            return decode(text[starts[row] : ends[row]].tobytes())

        kinds, examples = np.empty((2, len(starts)), np.int64)
        distinct = _classify(text, starts, ends, np.empty(2 << len(starts).bit_length(), np.int32), kinds, examples)
        meanings = [self.schema.label_value(spelling(row)) for row in examples[:distinct].tolist()]
        labels = np.array(meanings, np.float32)[kinds]
        if None in meanings and not self.scoring:
            expected = _expected_labels(self.schema)
            bad = np.isnan(labels)
            if name in self.schema.nullable_names:
                bad &= np.array([label_word(spelling(row)) not in MISSING for row in examples[:distinct]])[kinds]
            faults.add(bad, lambda row: f"column {name!r}: expected {expected}, found {quoted(spelling(row))}")
        return labels


def _expected_labels(schema: Schema) -> str:
    if not schema.positive:
        return "0 or 1 (or -1/1, true/false, yes/no; `positive` names other labels)"
    return f"one of {', '.join([*schema.positive, *schema.negative])}" if schema.negative else "a label"


def _check_unit(name: str, numbers: Floats, origin: int, faults: Faults) -> None:
    """Mark times in milliseconds among those in seconds, and the like."""
    if origin < 10**8:
        return
    ratios = numbers.astype(np.float64) / origin + 1
    wrong = np.logical_or.reduce([np.abs(ratios / factor - 1) < 0.25 for factor in (1e-6, 1e-3, 1e3, 1e6, 1e9)])
    faults.add(
        wrong,
        lambda row: (
            f"column {name!r}: expected a number near its origin, {origin}, found about "
            f"{ratios[row] * origin:.3g}; write all times in one unit, such as seconds"
        ),
    )


@jit
def _classify(text: Text, starts: Ints, ends: Ints, index: NDArray[np.int32], kinds: Ints, examples: Ints) -> int:
    """Number the distinct spellings, give a row of each, and return how many. `index` is room for a hash table."""
    text = borrowed(text)
    distinct = 0
    mask = len(index) - 1
    for at in range(len(index)):
        index[at] = -1
    for row in range(len(starts)):
        prefetch(text, starts[min(row + 16, len(starts) - 1)])
        key = digest(text, starts[row], ends[row])
        at = (key ^ (key >> 29)) & mask
        while index[at] >= 0 and digest(text, starts[examples[index[at]]], ends[examples[index[at]]]) != key:
            at = (at + 1) & mask
        if index[at] < 0:
            index[at] = distinct
            examples[distinct] = row
            distinct += 1
        kinds[row] = index[at]
    return distinct
