"""A worker's own copies of the rows that it trains between two exchanges, in geo mode."""

import dataclasses
from collections.abc import Callable

import numpy as np

from oarlock.table import columns, optimizers
from oarlock.table.api import Table
from oarlock.table.columns import Columns
from oarlock.table.hashing import Floats, Ids, distinct, frozen
from oarlock.table.shard import Shard

_TRAINED = ("ids", "weight", "state")


class Copies:
    """Holds only the ids of the batches since the last exchange, so its size is bounded by theirs."""

    def __init__(self, table: Table, steps: int) -> None:
        self._table = table
        self._steps = steps
        # That of the last step. The shards work out the rows' decay by `l2` from it.
        self.lr = 0.0
        self.clear()

    def clear(self) -> None:
        plain = dataclasses.replace(self._table.spec, entries=(), max_rows=None, dtype="float32")
        # `_fetched` has a row for every id asked for. One that the servers have not admitted has no copy.
        self._copies = Shard(plain)
        self._fetched = Shard(plain)
        self._tallies: list[Columns] = []

    def __len__(self) -> int:
        return self._fetched.rows.count

    def pull(self, ids: Ids, upcoming: Callable[[int], list[Ids]]) -> Floats:
        """`upcoming(n)` gives the ids of the next n batches, so that one request serves until the exchange."""
        if (self._fetched.rows.find(ids) < 0).any():
            wanted = distinct(frozen(np.concatenate([ids, *upcoming(self._steps - len(self._tallies) - 1)])))[0]
            wanted = wanted[self._fetched.rows.find(wanted) < 0]
            found = self._table.read(wanted, _TRAINED)
            for shard in (self._copies, self._fetched):
                shard.write(found)
                if shard is self._fetched or not self._table.spec.filters:
                    shard.pull(wanted, "create")
        return self._copies.pull(ids, "zeros")["weight"]

    def train(self, update: Columns, lr: float) -> None:
        self.lr = lr
        spec = self._table.spec
        rows = self._copies.rows
        target = optimizers.Target.in_table(rows.matrix.floats, spec.dim)
        optimizers.update(spec.optimizer, lr, target, rows.find(update["ids"]), update["gradient"])
        self._tallies.append({name: array for name, array in update.items() if name != "gradient"})

    def drain(self) -> Columns | None:
        """Return the differences made since the last exchange, if a step was taken, and drop the copies."""
        if not self._tallies:
            self.clear()
            return None
        update = dict(columns.merge(self._tallies))
        ids = update["ids"]
        spec = self._table.spec
        copied = self._copies.rows.find(ids) >= 0
        now, then = (_values(shard, ids[copied]) for shard in (self._copies, self._fetched))
        then[:, optimizers.sent_whole(spec.optimizer, spec.dim)] = 0
        update["difference"] = np.zeros((len(ids), spec.dim + spec.state_width), np.float32)
        update["difference"][copied] = now - then
        self.clear()
        return update


def _values(shard: Shard, ids: Ids) -> Floats:
    found = shard.read(ids, ("weight", "state"))
    return np.hstack([found["weight"], found["state"]])
