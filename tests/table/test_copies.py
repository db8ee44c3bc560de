"""Geo mode's copies of rows, with the workers' turns played out in one process."""

import numpy as np
import pytest

import oarlock
from oarlock.table.spec import TableSpec
from oarlock.table.stores.copies import Copies
from oarlock.table.stores.local import LocalGroup

IDS = np.arange(4, dtype=np.uint64)
AIM = np.array([[-1], [1], [-0.5], [0.5]], np.float32)
STEPS = 16
RULES = [oarlock.SGD(0.01), oarlock.Adagrad(), oarlock.RowAdagrad(), oarlock.Adam(0.002), oarlock.FTRL()]


def update(weights):
    return {"ids": IDS, "counts": np.ones(4, np.int64), "gradient": weights - AIM}


def in_geo(rule, workers, exchanges):
    """All workers fetch the rows before any sends its differences."""
    table = LocalGroup().create(TableSpec("t", 1, rule))
    all_copies = [Copies(table, STEPS) for _ in range(workers)]
    for exchange in range(1, exchanges + 1):
        for copies in all_copies:
            for _ in range(STEPS):
                copies.train(update(copies.pull(IDS, lambda _: [])), rule.lr)
        for copies in all_copies:
            table.shards[0].apply(copies.drain(), exchange * STEPS, copies.lr)
    return table.read(IDS, ["weight", "state"])


@pytest.mark.parametrize("rule", RULES, ids=repr)
def test_one_worker_trains_its_copies_as_the_rows_themselves(rule):
    (shard,) = LocalGroup().create(TableSpec("t", 1, rule)).shards
    for step in range(1, 3 * STEPS + 1):
        shard.apply(update(shard.pull(IDS, "first")["weight"]), step, rule.lr)
    for name, values in in_geo(rule, 1, 3).items():
        np.testing.assert_allclose(values, shard.read(IDS, [name])[name], rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("rule", RULES, ids=repr)
def test_rows_that_four_workers_share_come_to_their_best_values(rule):
    np.testing.assert_allclose(in_geo(rule, 4, 150)["weight"], AIM, atol=0.1)
