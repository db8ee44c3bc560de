"""A worker's calls to a server, over real sockets, with things going wrong in between."""

import contextlib
import copy
import http.client
import os
import random
import signal
import socket
import ssl
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import trustme
from processes import finish, free_port, oarlock, running_server, wait_for

from oarlock import SGD, ConfigError, CountFilterEntry, OarlockError, PeerError
from oarlock.table import columns
from oarlock.table.api import Step, Update, ids_to_tensor
from oarlock.table.remote import service
from oarlock.table.remote.client import Client
from oarlock.table.remote.table import RemoteGroup
from oarlock.table.shard import Shard
from oarlock.table.spec import TableSpec
from oarlock.transport import caller, deadlines, wire
from oarlock.transport.caller import Caller
from oarlock.transport.listener import Listener
from oarlock.transport.wire import Message

IDS = np.array([3, 2**64 - 1], np.uint64)
CLIENTS = []
UPDATE = {"ids": IDS, "counts": np.ones(2, np.int64), "gradient": -np.ones((2, 2), np.float32)}


@pytest.fixture(autouse=True)
def deadline(monkeypatch):
    monkeypatch.setenv("OARLOCK_TIMEOUT", "60")
    yield
    while CLIENTS:  # Or they would go on calling servers that have gone.
        CLIENTS.pop().leave()


@contextlib.contextmanager
def serving(address="127.0.0.1:0"):
    listener = Listener(address)
    listener.add(service.Service().handlers())
    listener.start()
    try:
        yield listener.address
    finally:
        listener.stop(0)


def connect(address, session="one", **terms):
    client = Client([Caller("server 0", address)], session=session, **terms)
    CLIENTS.append(client)
    client.open()
    return RemoteGroup(client).create(TableSpec("t", 2, SGD(), init_range=0))


def step(rows):
    rows.step += 1
    rows.group.apply([Step(rows, Update.of(UPDATE), 1.0)])()


def values(rows):
    return rows.pull(ids_to_tensor(IDS), "zeros")().weight[:, 0].tolist()


def join(address, first, worker, **terms):
    """Another worker's view of the table `first`."""
    client = Client([Caller("server 0", address)], session="one", worker=worker, workers=first.group.workers, **terms)
    CLIENTS.append(client)
    return RemoteGroup(client).create(first.spec)


def test_a_batch_that_must_wait_comes_again_and_its_push_applies_once(monkeypatch):
    came = []
    serve = service.Service.serve_batch
    monkeypatch.setattr(service, "_WAIT_SECONDS", 0.05)
    monkeypatch.setattr(service.Service, "serve_batch", lambda *call: came.append(call) or serve(*call))
    with serving() as address:
        first = connect(address, workers=2)
        second = join(address, first, 1)
        came.clear()
        first.step = 1
        with first.group.together():
            first.group.apply([Step(first, Update.of(UPDATE), 1.0)])
            pulled = first.pull(ids_to_tensor(IDS), "zeros")
        wait_for(lambda: len(came) > 1, "the batch to be sent again, though nobody waits for it")
        step(second)
        assert pulled().weight[:, 0].tolist() == [2, 2]


def test_a_slow_read_is_run_once_however_often_it_is_sent(monkeypatch):
    sent_again = threading.Event()
    reads = []
    serve = service.Service.serve_batch
    pull = Shard.pull

    def watched(self, request):
        if reads:
            sent_again.set()
        return serve(self, request)

    def slow_pull(*arguments, **named):
        reads.append(arguments)
        assert sent_again.wait(30)
        return pull(*arguments, **named)

    monkeypatch.setattr(service.Service, "serve_batch", watched)
    monkeypatch.setattr(Shard, "pull", slow_pull)
    with serving() as address:
        rows = connect(address)
        step(rows)
        monkeypatch.setattr(caller, "_FIRST_PATIENCE", 0.2)
        monkeypatch.setattr(caller, "_LEAST_PATIENCE", 0.2)
        assert (values(rows), len(reads)) == ([1, 1], 1)


def test_ctrl_c_in_the_midst_of_a_reply_loses_and_repeats_nothing(monkeypatch):
    receive = wire.receive

    def interrupted(connection):
        if threading.current_thread() is not threading.main_thread():
            return receive(connection)
        monkeypatch.undo()
        connection.recv(20)
        raise KeyboardInterrupt

    with serving() as address:
        rows = connect(address)
        monkeypatch.setattr(wire, "receive", interrupted)
        with pytest.raises(KeyboardInterrupt):
            step(rows)
        step(rows)
        assert values(rows) == [2, 2]


def test_arrays_of_every_shape_cross_whole():
    arrays = {"none": np.empty((0, 3), np.float32), "odd": np.arange(3, dtype=np.uint8), "strided": IDS[::-1]}
    message = Message({"lr": np.float64(0.5), "seed": 2**64 - 1}, arrays, [Message(parts=[Message({}, UPDATE)])])
    received = wire.decode(np.frombuffer(wire.encode(message), np.uint8))
    assert received.fields == message.fields
    np.testing.assert_equal(received.arrays, arrays)
    np.testing.assert_equal(received.parts[0].parts[0].arrays, UPDATE)


@pytest.mark.parametrize("in_this_process", [False, True])
def test_a_large_dense_vector_is_the_callers_to_change(in_this_process):
    vector = torch.arange(100_001.0)
    with serving() as address:
        client = Client([service.Service() if in_this_process else Caller("server 0", address)], session="one")
        CLIENTS.append(client)
        client.open()
        group = RemoteGroup(client)
        group.set_dense("w", vector)
        first = group.add_dense("w", vector)
        second = group.add_dense("w", vector)()
        assert torch.equal(first(), 2 * vector) and torch.equal(second, 3 * vector)
        second.zero_()
        assert torch.equal(group.add_dense("w", vector)(), 4 * vector)


class Relay:
    """Forwards connections. `fault` is what befalls the next request: its reply is "reset" or "swallowed"."""

    def __init__(self, target):
        self.target, self.fault, self.faults = ("127.0.0.1", int(target.rpartition(":")[2])), None, 0
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self.listener.getsockname()[1]}"
        self.sockets = [self.listener]
        self.seen = b""
        threading.Thread(target=self.accept, daemon=True).start()

    def accept(self):
        with contextlib.suppress(OSError):
            while True:
                near, far = self.listener.accept()[0], socket.create_connection(self.target)
                self.sockets += [near, far]
                for ends in ((near, far, False), (far, near, True)):
                    threading.Thread(target=self.pump, args=ends, daemon=True).start()

    def pump(self, source, sink, replies):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                if replies and self.fault and b"sizes" in data:  # The server has applied the push.
                    fault, self.fault, self.faults = self.fault, None, self.faults + 1
                    return sink.shutdown(socket.SHUT_RDWR) if fault == "reset" else None
                self.seen += data
                sink.sendall(data)
        return None

    def close(self):
        for each in self.sockets:
            with contextlib.suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
            each.close()


@pytest.mark.parametrize("lockstep", [True, False])
def test_a_push_resent_after_a_lost_reply_applies_once(monkeypatch, lockstep):
    monkeypatch.setattr(caller, "_FIRST_PATIENCE", 1.5)
    with serving() as address, contextlib.closing(Relay(address)) as relay:
        rows = connect(relay.address, lockstep=lockstep)
        for relay.fault in (None, "reset", "swallowed", None):
            step(rows)
        assert (values(rows), relay.faults) == ([4, 4], 2)


def test_a_name_that_resolves_late_and_then_moves_is_followed(monkeypatch, caplog):
    real, asked = socket.getaddrinfo, []

    def lookup(host, *args, **kwargs):
        if host != "ps.test":
            return real(host, *args, **kwargs)
        asked.append(host)
        if len(asked) < 3:
            raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
        return real("127.0.0.2" if len(asked) < 6 else "127.0.0.1", *args, **kwargs)

    monkeypatch.setattr(socket, "getaddrinfo", lookup)
    with serving() as address:
        rows = connect(address.replace("127.0.0.1", "ps.test"))
        step(rows)
        assert (values(rows), len(asked)) == ([1, 1], 6)
        rows.group.client.leave()  # Or dropping the table would look the name up in earnest.


def test_retries_back_off_with_jitter_up_to_a_cap_and_say_whom_they_wait_for(monkeypatch, caplog):
    pauses = []
    clock = type("Clock", (), {"sleep": pauses.append, "monotonic": lambda: sum(pauses)})
    monkeypatch.setattr(deadlines, "time", clock)
    retry = deadlines.Retry("server 1 at a:1", 300)
    with pytest.raises(PeerError, match=r"gave up on server 1 at a:1 after 300 s \(OARLOCK_TIMEOUT\): refused"):
        for _ in range(1000):
            retry.back_off("refused")
    assert pauses[0] < 0.05 and 1.5 < max(pauses) <= 2 and len(set(pauses[-50:])) == 50
    assert 5 < caplog.text.count("waiting for server 1 at a:1") < 20


def test_each_way_of_being_absent_ends_in_an_error_that_names_peer_and_cause(monkeypatch):
    def fails(address, cause):
        with pytest.raises(PeerError, match=f"server 0 at {address} after 0.5 s .*{cause}"):
            Caller("server 0", address).call("notice", Message(), 0.5)

    fails(f"127.0.0.1:{free_port()}", "connection refused")
    with socket.create_server(("127.0.0.1", 0)) as silent:
        fails(f"127.0.0.1:{silent.getsockname()[1]}", "no answer")
    with running_server() as (server, address):
        server.send_signal(signal.SIGSTOP)
        fails(address, "frozen")

    def unknown(*args, **kwargs):
        raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")

    monkeypatch.setattr(socket, "getaddrinfo", unknown)
    fails("ps.test:1", "not in DNS")


def test_a_step_that_waits_for_a_worker_names_it(monkeypatch):
    with serving() as address:
        rows = connect(address, workers=3)
        step(rows)
        monkeypatch.setenv("OARLOCK_TIMEOUT", "0.5")
        with pytest.raises(PeerError, match="no gradients yet from worker 1, worker 2"):
            values(rows)


def test_proxy_variables_are_ignored_and_left_set(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as proxy, serving() as address:
        url = f"http://127.0.0.1:{proxy.getsockname()[1]}"
        for name in ("https_proxy", "http_proxy"):
            monkeypatch.setenv(name, url)
        monkeypatch.delenv("no_proxy", raising=False)
        assert values(connect(address)) == [0, 0]
        proxy.setblocking(False)
        with pytest.raises(BlockingIOError):
            proxy.accept()
        assert os.environ["https_proxy"] == url


def test_a_server_that_came_back_empty_is_never_trained_on():
    with serving() as address:
        rows = connect(address)
        step(rows)
    with serving(address), pytest.raises(PeerError, match=f"server 0 at {address}: .*has restarted"):
        step(rows)


def test_a_server_serves_one_job_until_its_claim_lapses(monkeypatch):
    with serving() as address:
        first = connect(address)
        monkeypatch.setenv("OARLOCK_TIMEOUT", "0.2")
        with pytest.raises(PeerError, match="another job is using it"):
            connect(address, "two")
        monkeypatch.setenv("OARLOCK_TIMEOUT", "60")
        step(first)
        monkeypatch.setattr(service, "LEASE_SECONDS", 0)
        assert values(connect(address, "two")) == [0, 0]
        with pytest.raises(PeerError, match="taken it over"):
            step(first)


def test_on_sigterm_a_server_waits_for_its_job():
    with running_server() as (server, address):
        rows = connect(address)
        rows.group.client.hold(lambda error: None)
        server.terminate()
        assert "once its job has let go" in server.stderr.readline()
        step(rows)
        assert values(rows) == [1, 1]
        rows.group.client.close(succeeded=False)
        finish(server)


def test_a_taken_port_and_an_open_address_without_a_token_are_refused():
    with serving() as address:
        assert "the port is in use" in oarlock("server", "--listen", address, check=False).stderr
    result = oarlock("server", "--listen", "0.0.0.0:0", check=False)
    assert result.returncode == 1 and "Set OARLOCK_TOKEN" in result.stderr


def test_only_the_right_token_gets_in_and_it_never_travels(monkeypatch):
    with running_server(env={"OARLOCK_TOKEN": "s3crét\n"}) as (_, address):
        for token in ("", "s3cr", "s3crét!"):
            monkeypatch.setenv("OARLOCK_TOKEN", token)
            with pytest.raises(ConfigError, match="refused our token"):
                connect(address)
        monkeypatch.setenv("OARLOCK_TOKEN", "s3crét")
        assert values(connect(address)) == [0, 0]
        with contextlib.closing(http.client.HTTPConnection(address, timeout=30)) as probe:
            probe.request("GET", "/health")
            assert probe.getresponse().status == 200
        with contextlib.closing(Relay(address)) as relay:
            assert Caller("server 0", relay.address).attempt("notice", Message(), 30).fields["in_use"]
            assert b"notice" in relay.seen and b"s3cr" not in relay.seen


def test_another_program_on_the_port_is_named():
    with socket.create_server(("127.0.0.1", 0)) as other, ThreadPoolExecutor() as pool:
        asked = pool.submit(Caller("server 0", f"127.0.0.1:{other.getsockname()[1]}").attempt, "notice", Message(), 30)
        with other.accept()[0] as connection, pytest.raises(ConfigError, match="another program or Oarlock version"):
            connection.sendall(b"HTTP/1.1 400 Bad Request")
            asked.result()


def test_tls_works_and_a_stranger_is_not_trusted(tmp_path, monkeypatch):
    ours, other = trustme.CA(), trustme.CA()
    issued = ours.issue_cert("localhost")
    for name, pem in (("CA", ours.cert_pem), ("CERT", issued.cert_chain_pems[0]), ("KEY", issued.private_key_pem)):
        pem.write_to_path(tmp_path / name)
        monkeypatch.setenv(f"OARLOCK_TLS_{name}", str(tmp_path / name))
    with serving() as address:
        address = address.replace("127.0.0.1", "localhost")
        assert values(connect(address)) == [0, 0]
        trusting = ssl.create_default_context(cafile=tmp_path / "CA")
        secure = http.client.HTTPSConnection(address, timeout=30, context=trusting)
        for probe in (secure, http.client.HTTPConnection(address, timeout=30)):
            with contextlib.closing(probe):
                probe.request("GET", "/health")
                assert probe.getresponse().status == 200
        other.cert_pem.write_to_path(tmp_path / "CA")
        with pytest.raises(PeerError, match="TLS failed"):
            Caller("server 0", address).call("notice", Message(), 0.3)
        for name in ("CA", "CERT", "KEY"):
            monkeypatch.delenv(f"OARLOCK_TLS_{name}")
        with pytest.raises(PeerError, match="only one side uses TLS"):
            Caller("server 0", address).call("notice", Message(), 0.3)


def malformed(call, rng):
    """A call with one thing wrong."""
    call = copy.deepcopy(call)
    inner = rng.choice([call, *call.parts])
    if inner.arrays and rng.random() < 0.5:
        name = rng.choice(list(inner.arrays))
        array = inner.arrays.pop(name)
        wrong = [{}, {name: np.concatenate([array, array])[1:, None]}, {name: array.astype(np.float64)}]
        inner.arrays |= rng.choice(wrong)
    else:
        inner.fields[rng.choice(list(inner.fields))] = rng.choice([None, "x", [{}], {"a": 1}, -1.5, float("nan")])
    return call


def test_malformed_requests_are_refused_and_harm_nothing():
    rng = random.Random(0)
    table = {"table": "t"}
    calls = {
        "pull": Message(table | {"missing": "create", "with_state": True}, {"ids": IDS}),
        "read": Message(table | {"columns": ["weight"]}, {"ids": IDS}),
        "export": Message(table | {"columns": ["ids"], "start": 0, "stop": 9}),
        "write": Message(table, {"ids": IDS, "weight": UPDATE["gradient"]}),
        "reset": Message(table | {"rows": 0, "waiting": 0, "step": 0}),
        "evict": Message(table | {"digits": [65535], "now": 1, "half_life": 8}),
        "shrink": Message(table | {"decay": 0.0, "min_score": 9.0}),
        "declare": Message(table | {"spec": TableSpec("t", 1, entries=(CountFilterEntry(1),)).to_json()}),
        "push": Message({"steps": 1, "workers": [0]}, {}, [Message(table | {"step": 2, "lr": 1.0}, UPDATE)]),
    }
    for method, call in calls.items():
        call.fields = call.fields | {"method": method, "after": 0}
    sender = {"method": "batch", "session": "one", "worker": 0, "number": 10**6}
    with running_server(env={"NUMBA_BOUNDSCHECK": 1}) as (server, address):
        rows = connect(address)
        raw = Caller("server 0", address)
        step(rows)
        before = list(rows.export(columns.FULL))
        for _ in range(1500):
            call = rng.choice(list(calls.values()))
            wrong = malformed(call, rng)
            if call is calls["declare"] and wrong.fields["table"] == "x":
                continue  # That is a good request for another table.
            whole = wire.encode(Message(sender, {}, [call]))[8:]
            bodies = [whole[: rng.randrange(8, len(whole))], whole + bytes(16), rng.randbytes(40)]
            body = rng.choice([wire.encode(Message(sender, {}, [wrong]))[8:], rng.choice(bodies)])
            raw._request = (len(body) + 8).to_bytes(8, "little") + body
            with pytest.raises(OarlockError):
                raw.receive()
        for fields in ({}, {"method": "close", "after": 0}, {"method": "run", "after": 0}):
            with pytest.raises(OarlockError):
                raw.attempt("batch", Message(sender, {}, [Message(fields)]), 30)
        np.testing.assert_equal(list(rows.export(columns.FULL)), before)
        step(rows)
        assert values(rows) == [2, 2]
        rows.group.client.close(succeeded=True)
        server.terminate()
        wait_for(lambda: server.poll() is not None, "the server to stop")
        assert "Traceback" not in finish(server).stderr  # Each was refused by a check, none by an accident.
