"""Which new ids get a row, and the counts of those that wait for one."""

import numpy as np
from numpy.typing import NDArray

from oarlock.table import options
from oarlock.table.hashing import GOLDEN, Ids, Ints, Words, mix
from oarlock.table.id_map import IdMap
from oarlock.table.spec import TableSpec


class Waiting(IdMap):
    """The ids that have no row yet. A mark is twice an id's count, plus one if it has occurred since the last sweep."""

    def add(self, ids: Ids, counts: Ints, limit: int) -> Ints:
        """Count occurrences of distinct ids, up to `limit`, and return how many each had before."""
        before = self.get(ids).astype(np.int64) >> 1
        self.put(ids, (2 * np.minimum(before + counts, limit) + 1).astype(np.uint32))
        return before

    def read(self, ids: Ids) -> tuple[Ids, Words]:
        """Those of `ids` that wait, and their marks."""
        ids = ids if self.count else ids[:0]
        marks = self.get(ids)
        return ids[marks != 0], marks[marks != 0]

    def sweep(self) -> None:
        """Forget the ids that have not occurred since the last sweep."""
        marks = self._numbers.values
        marks[marks & 1 == 0] = 0
        marks &= ~np.uint32(1)
        self._count[0] = np.count_nonzero(marks)
        self._rebuild(self.count)


def admit(spec: TableSpec, waiting: Waiting, ids: Ids, counts: Ints, step: int) -> NDArray[np.bool_]:
    """Count this step's occurrences of ids that have no row, and say which have earned one."""
    chances = counts
    if threshold := spec.entry(options.CountFilterEntry):
        before = waiting.add(ids, counts, max(threshold.n, 1))
        chances = np.clip(before + counts - threshold.n + 1, 0, counts)  # Occurrences from the nth on.
    admitted = chances > 0
    if lottery := spec.entry(options.ProbabilityEntry):
        draws = (mix(mix(ids ^ salt(spec, step))) >> np.uint64(11)) * 2.0**-53
        admitted &= draws >= (1 - lottery.p) ** chances
    if threshold:
        waiting.remove(ids[admitted])
    return admitted


def salt(spec: TableSpec, step: int) -> Ids:
    """One number that gives each table and step draws of their own."""
    return mix(np.array([step + 1], np.uint64) * GOLDEN ^ ~np.uint64(spec.key))  # type: ignore[no-any-return]
