"""Two copies of each shard, on real sockets, with the coordinator of one lone worker."""

import contextlib
import dataclasses
import sys
import threading

import numpy as np
import pytest
import torch
from processes import started, wait_for

import oarlock
from oarlock.errors import PeerError
from oarlock.table import columns
from oarlock.table.api import Step, Update
from oarlock.table.hashing import BUCKETS
from oarlock.table.remote.replicas import heartbeat, session
from oarlock.table.remote.replicas.client import ReplicatedClient
from oarlock.table.remote.replicas.coordinator import Coordinator, placement
from oarlock.table.remote.server import Server
from oarlock.table.remote.table import RemoteGroup
from oarlock.table.stores.disk.shard import new_shard
from oarlock.table.stores.local import LocalGroup
from oarlock.transport.caller import Caller
from oarlock.transport.listener import Listener
from oarlock.transport.wire import Message, NotYet

ENTRY = [oarlock.CountFilterEntry(2, forget_every=5), oarlock.ProbabilityEntry(0.8)]
SPEC = oarlock.SparseEmbedding(3, optimizer=oarlock.Adam(0.1), entry=ENTRY)._backing.spec


def random_update(rng):
    ids = np.unique(rng.integers(0, 4000, 200).astype(np.uint64))
    gradient = rng.standard_normal((len(ids), 3), np.float32)
    return {"ids": ids, "counts": rng.integers(1, 3, len(ids)), "gradient": gradient}


def step(table, update):
    table.step += 1
    table.group.apply([Step(table, Update.of(update), 0.1)])()


def contents(table):
    exports = [list(table.export(names)) for names in (columns.FULL, columns.WAITING)]
    pieces = [columns.concatenate(each) for each in exports if each]  # Two sweeps in a row leave no id waiting.
    return [{name: column.tolist() for name, column in piece.items()} for piece in pieces]


class Cluster:
    def __init__(self, stack, lockstep=True):
        self.listeners = [self.start("127.0.0.1:0") for _ in range(2)]
        stack.callback(lambda: [listener.stop(0) for listener in self.listeners])
        addresses = [listener.address for listener in self.listeners]
        self.loss = None
        self.failovers = []
        self.client = ReplicatedClient(
            addresses, self.check, session="one", worker=0, workers=1, lockstep=lockstep, team=None
        )
        stack.callback(self.client.leave)
        terms = {"session": "one", "owner": "us", "keep": False, "workers": 1, "lockstep": lockstep}
        self.coordinator = Coordinator(addresses, [terms | {"shard": shard} for shard in range(2)], self)
        self.coordinator.open()
        self.coordinator.start()
        stack.callback(self.coordinator.close, succeeded=True, keep=False)
        self.table = RemoteGroup(self.client).create(SPEC)

    def start(self, address):
        listener = Listener(address)
        listener.server = Server()
        listener.add(listener.server.handlers())
        heartbeat.beat_for(listener)
        listener.start()
        return listener

    def replace(self, *servers):
        for server in servers:
            self.listeners[server].stop(1)
        for server in servers:
            self.listeners[server] = self.start(self.listeners[server].address)

    def check(self):
        if self.loss is not None:
            raise self.loss

    def on_primary(self, shard, server, epoch):
        self.client.set_primary(shard, server, epoch)

    def on_failover(self, server, seconds):
        self.failovers.append(server)

    def on_loss(self, error):
        self.loss = error

    def on_server(self, server, pid):
        pass


@pytest.fixture
def cluster(monkeypatch):
    monkeypatch.setenv("OARLOCK_TIMEOUT", "60")
    with contextlib.ExitStack() as stack:
        yield Cluster(stack)


@pytest.mark.parametrize("seed", range(2))
def test_a_table_that_loses_each_server_in_turn_stays_equal_to_a_local_one(cluster, monkeypatch, seed):
    monkeypatch.setattr(session, "_PIECE_BYTES", 500)  # So that many steps fall within a catch-up.
    filtered = []
    among_filled = session.ReplicatedSession._among_filled
    monkeypatch.setattr(
        session.ReplicatedSession,
        "_among_filled",
        lambda self, key, rows: filtered.append(key in self._filled) or among_filled(self, key, rows),
    )
    rng = np.random.default_rng(seed)
    local = LocalGroup().create(SPEC)

    def train():
        update = random_update(rng)
        shrinks = rng.random() < 0.1
        for table in (cluster.table, local):
            step(table, update)
            if shrinks:
                table.shrink(0.9, 0.05, 30)
        return True

    for _ in range(30):
        train()
    for lost in (0, 1, 0):
        before = len(cluster.failovers)
        cluster.replace(lost)
        wait_for(lambda: train() and cluster.failovers[before:] and not cluster.coordinator.unprotected, "a catch-up")  # noqa: B023
        assert contents(cluster.table) == contents(local)
    assert cluster.failovers == [0, 1, 0]
    assert any(filtered)


def test_a_copy_that_has_just_been_filled_can_undo_the_steps_that_its_partner_can(cluster):
    rng = np.random.default_rng(0)
    cluster.client.undo_from = 3
    for _ in range(4):
        step(cluster.table, random_update(rng))
    before = contents(cluster.table)
    step(cluster.table, random_update(rng))
    for lost in (0, 1):
        cluster.replace(lost)
        wait_for(lambda: lost in cluster.failovers and not cluster.coordinator.unprotected, "a catch-up")  # noqa: B023
    for listener in cluster.listeners:
        for copy in listener.server._copies.values():
            assert copy._session.journal.floor == 3
            copy._session.journal.roll_back(4, copy._session._shards)
    assert contents(cluster.table) == before


def test_losing_both_copies_is_an_error(cluster):
    step(cluster.table, random_update(np.random.default_rng(0)))
    cluster.replace(0, 1)
    with pytest.raises(PeerError, match=r"both copies of shard \d are lost"):
        cluster.table.sizes()


def test_a_primary_that_has_been_replaced_behind_its_back_answers_no_read(cluster):
    for pair in cluster.coordinator._pairs:
        pair.closed.set()
    first, second = (Caller("a server", listener.address) for listener in cluster.listeners)
    shard = {"session": "one", "shard": 0}
    pull = {"method": "pull", "after": 0, "table": cluster.table.key, "missing": "zeros", "with_state": False}
    read = Message(shard | {"worker": 0, "number": 99}, {}, [Message(pull, {"ids": np.arange(3, dtype=np.uint64)})])
    assert first.attempt("batch", read, 30).parts
    with pytest.raises(NotYet, match="not the primary"):
        second.attempt("batch", read, 30)

    second.attempt("assign", Message(shard | {"role": "primary", "epoch": 9, "since": 1}), 30)
    assert second.attempt("batch", read, 30).parts
    with pytest.raises(NotYet, match="lost its backup"):
        first.attempt("batch", read, 30)


def test_a_backup_that_has_an_async_push_has_its_dense_difference_too():
    def die(_):
        raise PeerError("the primary's host is gone")

    with contextlib.ExitStack() as stack:
        cluster = Cluster(stack, lockstep=False)
        group = cluster.table.group
        group.set_dense("dense", torch.zeros(2))
        primary, backup = (listener.server._copies[0]._session for listener in cluster.listeners)
        primary.push = die
        with group.together():
            group.apply([Step(cluster.table, Update.of(random_update(np.random.default_rng(0))), 0.1)])
            reply = group.add_dense("dense", torch.ones(2))
        with pytest.raises(PeerError, match="is gone"):
            reply()
        wait_for(lambda: backup.journal.pushed == [1], "the push")
        with cluster.listeners[1].server._copies[0]._changed:
            assert backup._dense["dense"].tolist() == [1]


def test_a_server_that_returns_from_a_later_epoch_is_not_whole_until_it_is_filled(cluster):
    pair = cluster.coordinator._pairs[0]
    pair.closed.set()
    pair._go_on_alone(0.0)
    copy = cluster.listeners[1].server._copies[0]
    # It was out of reach when these workers began, and was the primary of earlier ones.
    copy.open(Message(pair._terms | {"session": "earlier"}))
    copy._epoch = pair._epoch + 1
    pair._terms = pair._terms | {"keep": True}
    pair._direct = lambda role: None
    pair._refill()
    assert pair._paired_since is not None and not copy._is_whole


@pytest.mark.parametrize("seed", range(3))
def test_steps_are_undone_exactly(seed):
    rng = np.random.default_rng(seed)
    shard = new_shard(dataclasses.replace(SPEC, memory=300 if seed % 2 else None))

    def state():
        pieces = [shard.export(0, BUCKETS, names) for names in (columns.FULL, columns.WAITING)]
        return shard.sizes(), [column.tolist() for piece in pieces for column in piece.values()]

    states = []
    overwritten = []
    for number in range(1, 13):
        states.append(state())
        shard.apply(random_update(rng), number, 0.1, overwritten.append)
    assert shard.sizes().rows and shard.sizes().waiting
    while states:
        shard.put_back(overwritten.pop())
        assert state() == states.pop()


@pytest.mark.parametrize("hosts", ["ab", "aabb", "abab", "aab", "abc", "aaa", "aabbcc", "abcab"])
def test_each_server_holds_two_copies_and_partners_are_on_other_hosts_where_that_can_be(hosts):
    pairs = placement([f"{host}:{7000 + k}" for k, host in enumerate(hosts)])
    assert [first for first, _ in pairs] == sorted(second for _, second in pairs) == list(range(len(hosts)))
    assert all(first != second for first, second in pairs)
    unavoidable = max(2 * max(map(hosts.count, hosts)) - len(hosts), 0)
    assert sum(hosts[first] == hosts[second] for first, second in pairs) == unavoidable


BUSY = """
import ctypes, os, signal, sys
from oarlock.table.remote.replicas import heartbeat
from oarlock.transport.listener import Listener

listener = Listener("127.0.0.1:0")
heartbeat.beat_for(listener)
listener.start()
print(listener.address, flush=True)
while not os.path.exists(sys.argv[1]):
    ctypes.CDLL(None).usleep(10000)
ctypes.PyDLL(None).sleep(3)  # With the GIL.
print("awake", flush=True)
os.kill(os.getpid(), signal.SIGSTOP)
"""


def test_a_process_that_holds_the_gil_beats_on_and_a_frozen_one_is_found(tmp_path):
    with started([sys.executable, "-c", BUSY, tmp_path / "go"]) as process:
        lost = threading.Event()
        watch = heartbeat.Heartbeat(Caller("it", process.stdout.readline().strip()), lost.set)
        began = watch._heard
        wait_for(lambda: watch._heard > began, "the first beat")
        (tmp_path / "go").touch()
        assert process.stdout.readline() == "awake\n" and not lost.is_set()
        assert lost.wait(60)
        watch.stop()


def test_a_backup_that_alone_refuses_a_change_is_filled_again(cluster):
    rng = np.random.default_rng(0)
    local = LocalGroup().create(SPEC)

    def train():
        update = random_update(rng)
        for table in (cluster.table, local):
            step(table, update)

    train()
    refused = []

    def refuse(*_):
        refused.append(True)
        raise oarlock.ConfigError("this host has no room")

    backup = cluster.listeners[1].server._copies[0]
    faulty = backup._session
    faulty._apply = refuse
    train()
    assert refused
    wait_for(lambda: backup._session is not faulty and not cluster.coordinator.unprotected, "the new copy")
    cluster.replace(0)
    train()
    assert contents(cluster.table) == contents(local)
