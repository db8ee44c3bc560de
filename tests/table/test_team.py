"""Workers that merge their calls, here as threads, against real servers."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from oarlock import SGD, ConfigError, PeerError
from oarlock.table.api import Step, Update
from oarlock.table.remote.client import Client
from oarlock.table.remote.service import Service
from oarlock.table.remote.table import RemoteGroup
from oarlock.table.remote.team import Team
from oarlock.table.spec import TableSpec
from oarlock.transport.caller import Caller
from oarlock.transport.listener import Listener

HOSTS = [[0, 1, 2], [3, 4]]
WORKERS = 5
IDS = 50


class Host:
    def __init__(self, members):
        self.members = members
        self.barrier = threading.Barrier(len(members), timeout=30)
        self.posted = {}

    def team(self, worker):
        def all_to_all(pieces, _):
            self.posted[worker] = pieces
            self.barrier.wait()
            incoming = [self.posted[member][self.members.index(worker)].copy() for member in self.members]
            self.barrier.wait()
            return incoming

        return Team(self.members, worker, all_to_all, lambda _: self.barrier.abort())


@pytest.fixture
def job():
    """Each worker's table, and the batches that each of four servers has had since they were made."""
    heard = [[] for _ in range(4)]
    ended = threading.Event()

    def check():
        if ended.is_set():
            raise PeerError("the test has ended")

    with contextlib.ExitStack() as stack:
        stack.callback(ended.set)
        addresses = []
        for batches in heard:
            service = Service()
            listener = Listener("127.0.0.1:0")
            listener.add(service.handlers())
            listener.add({"batch": lambda batch, to=batches, on=service: to.append(batch) or on.serve_batch(batch)})
            listener.start()
            stack.callback(listener.stop, 0)
            addresses.append(listener.address)
        tables = []
        for host in map(Host, HOSTS):
            for worker in host.members:
                callers = [Caller("a server", address, check) for address in addresses]
                client = Client(callers, session="one", worker=worker, workers=WORKERS, team=host.team(worker))
                stack.callback(client.leave)
                client.open()
                tables.append(RemoteGroup(client).create(TableSpec("t", 2, SGD(), init_range=0)))
        for batches in heard:
            batches.clear()
        yield tables, heard


def step(table, ids, wanted, offer=None):
    update = Update(ids, torch.ones_like(ids), -torch.ones(len(ids), 2))
    if offer is not None:
        table.group.offer({table: update if offer == "same" else update._replace(gradient=update.gradient * 9)})
    table.step += 1
    with table.group.together():
        table.group.apply([Step(table, update, 1.0)])
        pulled = table.pull(wanted, "zeros")
    table.group.finish_step()
    return pulled().weight[:, 0].long()


def test_a_host_sends_each_server_one_message_a_step_with_each_id_once(job):
    tables, heard = job
    torch.manual_seed(0)
    counts = torch.zeros(IDS, dtype=torch.int64)
    with ThreadPoolExecutor(WORKERS) as workers:
        some_change = ["same", "changed", "same", "changed", "changed"]
        for offers in [[None] * WORKERS, ["same"] * WORKERS, some_change] * 4:
            trained, wanted = ([torch.randperm(IDS)[: torch.randint(3, ()) * 20] for _ in tables] for _ in range(2))
            counts += torch.bincount(torch.cat(trained), minlength=IDS)
            for ids, rows in zip(wanted, workers.map(step, tables, trained, wanted, offers), strict=True):
                assert torch.equal(rows, counts[ids])
    # One that has had to wait for a second comes again, under the same number.
    numbers = [{(batch.fields["worker"], batch.fields["number"]) for batch in batches} for batches in heard]
    assert list(map(len, numbers)) == [12 * len(HOSTS)] * 4
    for push, *pulls in (batch.parts for batches in heard for batch in batches):
        assert len(pulls) <= 1
        assert all(len(set(part.arrays["ids"])) == len(part.arrays["ids"]) for part in (*push.parts, *pulls))


def test_members_that_take_different_steps_are_named(job):
    first, second, third, *_ = job[0]
    third.step = 7
    with ThreadPoolExecutor(3) as workers:
        steps = [workers.submit(step, table, torch.arange(9), torch.arange(9)) for table in (first, second, third)]
    named = [str(each.exception()) for each in steps if isinstance(each.exception(), ConfigError)]
    assert named and all("workers 0 and 2 step different tables" in text for text in named)


def test_a_gradient_that_was_offered_does_not_travel_again(job, monkeypatch):
    carried = []
    to_agents = Team._to_agents

    def watched(team, messages, what):
        carried.append((what, sum(message.array_bytes() for message in messages)))
        return to_agents(team, messages, what)

    monkeypatch.setattr(Team, "_to_agents", watched)
    ids = torch.arange(IDS)
    with ThreadPoolExecutor(WORKERS) as workers:
        for rows in workers.map(lambda table: step(table, ids, ids[:3], "same"), job[0]):
            assert rows.tolist() == [WORKERS] * 3
    assert set(carried) == {("the tables' gradients", IDS * (8 + 8 + 8)), ("the tables' step", 3 * 8)}
