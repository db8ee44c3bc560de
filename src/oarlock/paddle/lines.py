"""The lines in which Paddle's parameter server saves a sparse table. Checked against the output of Paddle 2.6.2.

    common  id slot idle_days delta_score shows clicks w state... [vector... state...]
    double  id idle_days delta_score shows clicks w state slot [state vector...]

A line does not say how much of it is optimizer state, so the user does.
"""

import dataclasses
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from oarlock.data.parsing.faults import quoted
from oarlock.errors import ConfigError, DataError
from oarlock.table.options import MAX_DIM, check_whole

# How many floats of state each of Paddle's rules keeps for n weights.
RULES: dict[str, Callable[[int], int]] = {
    "naive": lambda n: 0,
    "adagrad": lambda n: 1,
    "std_adagrad": lambda n: n,
    "adam": lambda n: 2 * n + 2,
    "shared_adam": lambda n: 4,
}


class _Positions(NamedTuple):
    """Where each value is in a line, counting the id as 0, and how long a line is without and with its vector."""

    slot: int
    idle_days: int
    shows: int
    clicks: int
    w: int
    vector: int
    short: int
    long: int


@dataclasses.dataclass(frozen=True)
class Layout:
    """`dim` counts `w` and the vector. `rule` trained `w`, and `vector_rule` the vector."""

    dim: int
    rule: str
    vector_rule: str
    accessor: str

    def __post_init__(self) -> None:
        check_whole("import-paddle", "--dim", self.dim, 2, MAX_DIM)
        if unknown := {self.rule, self.vector_rule} - RULES.keys():
            raise ConfigError(f"Paddle has no optimizer {min(unknown)!r}; give one of {', '.join(RULES)}")
        if self.accessor not in ("common", "double"):
            raise ConfigError(f"--accessor is {self.accessor!r}; it must be common or double")
        if self.accessor == "double" and {self.rule, self.vector_rule} != {"adagrad"}:
            raise ConfigError("--accessor double has room for the state of adagrad only; leave --optimizer out")

    @property
    def record(self) -> np.dtype[Any]:
        fields = [("ids", "u8"), ("weight", "f4", (self.dim,)), ("shows", "f4"), ("clicks", "f4"), ("source", "u4")]
        return np.dtype(fields)

    @property
    def positions(self) -> _Positions:
        if self.accessor == "double":
            return _Positions(7, 1, 3, 4, 5, 9, 8, 8 + self.dim)
        short = 7 + RULES[self.rule](1)
        width = self.dim - 1
        return _Positions(1, 2, 4, 5, 6, short, short, short + width + RULES[self.vector_rule](width))

    def parse(self, text: bytes, name: str, first_line: int) -> NDArray[Any]:
        """Records from whole lines. A line without a vector gets zeros, which is what Paddle looks up for it."""
        lines = pc.ascii_trim_whitespace(pc.split_pattern(pa.array([text.decode(errors="replace")]), "\n").flatten())
        numbers = np.flatnonzero(pc.binary_length(lines).to_numpy())
        words = pc.ascii_split_whitespace(lines.take(numbers))
        starts = words.offsets.to_numpy()[:-1]
        lengths = words.value_lengths().to_numpy()
        positions = self.positions

        def refuse(row: int, reason: str) -> NoReturn:
            raise DataError(f"{name}, line {first_line + numbers[row]}: {reason}")

        def read(rows: NDArray[Any], columns: Any, what: str, kind: Any, valid: Callable[[Any], Any]) -> NDArray[Any]:
            cells = words.values.take((starts[rows, None] + columns).ravel())
            values = _leading(cells, kind)
            if (count := int(np.append(valid(values), False).argmin())) < len(cells):
                found = quoted(cells[count].as_py())
                refuse(rows[count // np.size(columns)], f"expected {what}, found {found}")
            return values

        if (misfit := (lengths != positions.short) & (lengths != positions.long)).any():
            row = int(misfit.argmax())
            expected = f"expected {positions.short} values, or {positions.long} with a vector, found {lengths[row]}"
            refuse(row, f"{expected}. {self._advice(int(lengths[row]))}")
        every = np.arange(len(starts))
        grown = np.flatnonzero(lengths == positions.long)
        real = pa.float32()
        records = np.zeros(len(starts), self.record)
        records["ids"] = read(every, 0, "an id from 0 to 2^64-1", pa.uint64(), np.isfinite)
        # The accessors' lines can be equally long. These checks tell them apart.
        other = f"(is it --accessor {'common' if self.accessor == 'double' else 'double'}?)"
        read(every, [positions.slot, positions.idle_days], f"a whole slot or count of days {other}", real, _is_whole)
        for key in ("shows", "clicks"):
            records[key] = read(every, getattr(positions, key), f"{key} of 0 or more {other}", real, _is_count)
        records["weight"][:, 0] = read(every, positions.w, "a finite weight", real, np.isfinite)
        vectors = read(grown, positions.vector + np.arange(self.dim - 1), "a finite weight", real, np.isfinite)
        records["weight"][grown, 1:] = vectors.reshape(-1, self.dim - 1)
        return records

    def _advice(self, length: int) -> str:
        if length < 7:
            return "Is this a dense table, or a file that is cut off?"
        fitting = [
            f"--dim {dim} --optimizer {rule}"
            for dim, rule in itertools.product(dict.fromkeys([self.dim, *range(2, min(length, 1024))]), RULES)
            if (positions := Layout(dim, rule, rule, "common").positions).long == length
            or (dim == self.dim and positions.short == length)
        ]
        return f"Unless the file is damaged, the options are wrong; the line would fit {', or '.join(fitting)}"


def _leading(cells: Any, kind: Any) -> NDArray[Any]:
    """The cells as numbers, up to the first that is not a number, which is found by halving."""
    try:
        return np.asarray(cells.cast(kind).to_numpy())
    except pa.ArrowInvalid:
        half = len(cells) // 2
        first = _leading(cells[:half], kind)
        return first if len(first) < half or not half else np.append(first, _leading(cells[half:], kind))


def _is_whole(values: NDArray[Any]) -> Any:
    return np.isfinite(values) & (values == np.floor(values))


def _is_count(values: NDArray[Any]) -> Any:
    return np.isfinite(values) & (values >= 0)
