"""A table beside a dict, and everything that can happen to both."""

import collections
import copy
import math

import numpy as np
import torch
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

import oarlock
from oarlock import SparseEmbedding, fleet

MASK = 2**64 - 1


def splitmix(x):
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 & MASK
    x = (x ^ x >> 27) * 0x94D049BB133111EB & MASK
    return x ^ x >> 31


def unmix(x):
    x = (x ^ x >> 31 ^ x >> 62) * pow(0x94D049BB133111EB, -1, 2**64) & MASK
    x = (x ^ x >> 27 ^ x >> 54) * pow(0xBF58476D1CE4E5B9, -1, 2**64) & MASK
    return x ^ x >> 30 ^ x >> 60


FAMILIES = [
    lambda k: k,
    lambda k: k << 32,
    lambda k: MASK - k,
    # These share the half of the hash that the index holds. The last land on its final slot and wrap round.
    lambda k: unmix(7 << 32 | k % 300),
    lambda k: unmix(MASK - k % 300),
]
runs = st.builds(
    lambda family, start, count: [family(start + k) for k in range(count)],
    st.sampled_from(FAMILIES),
    st.integers(0, 500),
    st.sampled_from([1, 3, 40, 900]),
)
batches = st.lists(runs, min_size=1, max_size=3).map(lambda runs: [id for run in runs for id in run])


def tensor(ids):
    return torch.from_numpy(np.array(list(ids), np.uint64).view(np.int64))


class TableMachine(RuleBasedStateMachine):
    device = "cpu"
    gpu_memory = None
    memory = None

    @initialize(threshold=st.sampled_from([None, 3]), max_rows=st.sampled_from([None, 50, 1000]))
    def build(self, threshold, max_rows):
        entry = threshold and oarlock.CountFilterEntry(threshold, forget_every=4)
        options = {"entry": entry, "max_rows": max_rows, "gpu_memory": self.gpu_memory, "memory": self.memory}
        self.embed = SparseEmbedding(2, optimizer=oarlock.SGD(1.0), init_range=0, **options).to(self.device)
        self.optimizer = fleet.distributed_optimizer(None, self.embed)
        self.threshold, self.max_rows, self.step = threshold, max_rows, 0
        self.rows, self.waiting, self.fresh = {}, collections.Counter(), set()

    def sweep(self):
        self.waiting = collections.Counter({id: count for id, count in self.waiting.items() if id in self.fresh})
        self.fresh = set()

    def bound(self):
        if self.max_rows and len(self.rows) > self.max_rows:
            idle = {id: self.step - row["seen"] for id, row in self.rows.items()}
            half_life = 8 * 2 ** sorted(idle.values())[math.ceil(len(idle) / 10) - 1].bit_length()
            rank = {
                id: (np.float32(0.1) * row["shows"] / 2 ** (idle[id] // half_life), row["seen"], splitmix(id))
                for id, row in self.rows.items()
            }
            self.rows = {id: self.rows[id] for id in sorted(rank, key=rank.get)[-int(self.max_rows * 0.9) :]}

    @rule(ids=batches)
    def train(self, ids):
        looked_up = self.embed(tensor(ids)[None])[0]  # One row, since a batch of none takes no step.
        assert looked_up[:, 0].tolist() == [self.rows[id]["value"] if id in self.rows else 0 for id in ids]
        looked_up.sum().backward()
        self.optimizer.step()
        self.step += 1
        for id, count in collections.Counter(ids).items():
            gradient = count
            if id not in self.rows and self.threshold:
                self.waiting[id] += count
                self.fresh.add(id)
                if self.waiting[id] < self.threshold:
                    continue
                del self.waiting[id]
                gradient = 0
            row = self.rows.setdefault(id, {"value": 0, "shows": np.float32(0)})
            row.update(value=row["value"] - gradient, shows=row["shows"] + np.float32(count), seen=self.step)
        if self.step % 4 == 0:
            self.sweep()
        self.bound()

    @rule(steps=st.sampled_from([7, 40]))
    def train_on_nothing(self, steps):
        for _ in range(steps):
            self.train([])

    @rule(ids=batches, value=st.integers(-9, 9))
    def write(self, ids, value):
        self.embed.write_rows(tensor(ids), torch.full((len(ids), 2), float(value)))
        for id in ids:
            self.rows.setdefault(id, {"shows": np.float32(1), "seen": self.step})["value"] = value
            self.waiting.pop(id, None)
        self.bound()

    @rule(min_score=st.sampled_from([0, 0.06, 0.3]), max_idle=st.sampled_from([None, 1, 3]))
    def shrink(self, min_score, max_idle):
        before = len(self.rows)
        for row in self.rows.values():
            row["shows"] *= np.float32(0.5)
        self.rows = {
            id: row
            for id, row in self.rows.items()
            if np.float32(0.1) * row["shows"] >= np.float32(min_score) and self.step - row["seen"] < (max_idle or 1e9)
        }
        self.sweep()
        assert self.embed.shrink(decay=0.5, min_score=min_score, max_idle=max_idle) == before - len(self.rows)

    @rule()
    def continue_on_a_copy(self):
        self.embed = copy.deepcopy(self.embed)
        self.optimizer = fleet.distributed_optimizer(None, self.embed)

    @invariant()
    def holds_what_the_dict_holds(self):
        state = self.embed.state_dict()
        ids = state["ids"].numpy().view(np.uint64).tolist()
        assert ids == sorted(self.rows, key=splitmix)
        assert state["weight"][:, 1].tolist() == [self.rows[id]["value"] for id in ids]
        assert self.embed.read_rows(tensor(ids))[:, 0].tolist() == [self.rows[id]["value"] for id in ids]
        waiting = state["waiting_ids"].numpy().view(np.uint64).tolist()
        assert dict(zip(waiting, (state["waiting_marks"] // 2).tolist(), strict=True)) == self.waiting
