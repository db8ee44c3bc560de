"""`oarlock serve`. test_clients.py has the clients of Triton and KServe."""

import contextlib
import json
import os
import shutil
import signal
import ssl
import struct
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest
import trustme
from exports import HOURS, MODULE, REQUEST, Net, endless
from jobs.clicks import scores
from processes import DEADLINE, finish, wait_for
from serving import Client, serving, serving_here

import oarlock
from oarlock import ConfigError, Predictor, fleet
from oarlock.jobs import jobfile, training
from oarlock.serving.http import app, server

COLUMNS = {name: values.tolist() for name, values in REQUEST.items()}
ROW = {"user": ["ann"], "item": [1], "price": [1]}
INFER = "/v2/models/model/infer"


def tensor(name, data, datatype="INT64", shape=None):
    return {"name": name, "datatype": datatype, "shape": shape or [len(data)], "data": data}


def binary(name, datatype, shape, size):
    return {"name": name, "datatype": datatype, "shape": shape, "parameters": {"binary_data_size": size}}


def train(folder, text, **data):
    (folder / "rows").write_text(text)
    values = {"data": {"train": "rows", "label": "y"} | data, "model": {"name": "lr"}, "train": {"epochs": 2}}
    training.train(jobfile.build(values, folder=folder, source="test"), folder / "run")
    return folder / "run"


class Gate:
    """A model whose `forward` waits until the gate is open, and notes each batch's size."""

    def __init__(self):
        self.opened = opened = threading.Event()
        self.sizes = sizes = []

        class Gated(Net):
            def forward(self, batch):
                sizes.append(len(batch))
                assert opened.wait(DEADLINE)
                return super().forward(batch)

        self.module = Gated

    def send_together(self, client, pool, bodies):
        """Hold one request in `forward` until these wait behind it."""
        pool.submit(client.predict, ROW)
        wait_for(lambda: self.sizes, "the first batch")
        replies = [pool.submit(client.call, "/predict", body) for body in bodies]
        wait_for(lambda: client.metric("queued_requests") == 1 + len(bodies), "the other requests")
        return replies


@pytest.fixture(scope="module")
def client(exports):
    with serving_here(exports[0] / "out/0", MODULE, max_rows=300) as client:
        yield client


def test_a_runs_scores_are_those_of_the_command_by_either_route(clicks, tmp_path, lone_worker):
    clicks.train(tmp_path, "train.epochs=1", "model.name=deepfm", 'data.label=["click", "buy"]')
    printed = scores(tmp_path, clicks.folder / "test.csv")
    columns = clicks.test.to_pydict()
    with serving_here(tmp_path, name="ctr") as client:
        np.testing.assert_array_equal(client.predict(columns), printed)
        assert client.predict({name: [] for name in columns}) == []
        _, about = client.call("/v2/models/ctr")
        inputs = [each | {"shape": [600], "data": columns[each["name"]]} for each in about["inputs"]]
        _, reply = client.call(f"/v2/models/ctr/versions/{about['versions'][0]}/infer", {"inputs": inputs, "id": "7"})
        assert client.call(INFER, {"inputs": inputs})[0] == client.call("/v2/models/ctr/versions/1/ready")[0] == 404
    (output,) = reply["outputs"]
    assert (reply["id"], reply["model_version"]) == ("7", Predictor(tmp_path).id)
    np.testing.assert_array_equal(np.reshape(output["data"], output["shape"]), printed)


def test_lists_and_weights_have_a_form_in_both_protocols(tmp_path, lone_worker):
    run = train(tmp_path, f"1 1:1 2:0.5\n0 3:1 {2**64 - 1}:0.25\n" * 20, format="libsvm", sparse=["ids"])
    (tmp_path / "new").write_text(f"0 1:0.5 {2**64 - 1}:1\n0\n0 3:0.25\n")
    printed = scores(run, tmp_path / "new").tolist()
    inputs = [binary("ids", "UINT64", [3], 24), tensor("ids.lengths", [2, 0, 1]), tensor("ids.weights", [0.5, 1, 0.25])]
    header = json.dumps({"inputs": inputs}).encode()
    with serving_here(run) as client:
        assert client.predict({"ids": [{"1": 0.5, str(2**64 - 1): 1}, [], [[3, 0.25]]]}) == printed
        body = header + struct.pack("<3Q", 1, 2**64 - 1, 3)
        _, reply = client.call(INFER, body, {"Inference-Header-Content-Length": len(header)})
    assert reply["outputs"][0]["data"] == printed and len(set(printed)) == 3


@pytest.mark.parametrize(
    ("path", "body", "status", "words"),
    [
        ("/predict", ROW | {"price": ["dear"]}, 400, "row 0 (counting from 0), column 'price'"),
        ("/predict", ROW | {"user": [{"a": 1}]}, 400, "'user'"),
        ("/predict", ROW | {"user": [2.0**60]}, 400, "lost its last digits"),
        ("/predict", ROW | {"item": [1, 2]}, 400, "column 'item': expected 1 values"),
        ("/predict", ROW | {"item": 1}, 400, "expected a list"),
        ("/predict", {"user": [1]}, 400, "no column"),
        ("/predict", {}, 400, "no columns"),
        ("/predict", b"[{}]", 400, "Expected `object`"),
        ("/predict", b'{"user": ["\xff"]}', 400, "JSON"),
        pytest.param("/predict", b'{"user": ' + b"[" * 100_000, 400, "JSON", id="deep"),
        ("/predict", {name: values * 301 for name, values in ROW.items()}, 413, "301 rows"),
        ("/predict", None, 405, "Not Allowed"),
        (INFER, {"inputs": [tensor("user", [1], "TEXT")]}, 400, "the datatypes are"),
        (INFER, {"inputs": [tensor("user", [1], shape=[2**30, 2**30])]}, 400, "it has 1 values"),
        (INFER, {"inputs": [tensor("user", [], shape=[2**30, 0])]}, 413, "rows"),
        (INFER, {"inputs": [binary("user.lengths", "INT8", [10**7], 10**7)]}, 413, "10,000,000 rows"),
        (INFER, {"inputs": [tensor("user", [1]), tensor("user", [1])]}, 400, "twice"),
        (INFER, {"inputs": [tensor("user", [1]), tensor("user.lengths", [2])]}, 400, "add up"),
        (INFER, {"inputs": [binary("user", "BYTES", [1], 5)]}, 400, "input 'user'"),
        (INFER, {"inputs": [], "outputs": [{"name": "y"}]}, 400, "no output 'y'"),
    ],
)
def test_a_bad_request_is_told_why(client, path, body, status, words):
    code, reply = client.call(path, body)
    assert code == status and words in reply["error"], reply


def test_a_large_body_is_refused_before_it_has_come(client, monkeypatch):
    assert client.call("/predict", b"", {"Content-Length": 1 << 40})[0] == 413
    monkeypatch.setattr(app, "MAX_BODY_BYTES", 100)
    assert client.call("/predict", b"65\r\n" + b" " * 101 + b"\r\n", {"Transfer-Encoding": "chunked"})[0] == 413
    monkeypatch.setattr(app, "_BODY_SECONDS", 0.01)
    assert client.call("/predict", b"{", {"Content-Length": 50})[0] == 408


def test_waiting_requests_are_scored_together_and_a_bad_one_fails_alone(expected):
    bodies = [{name: values[k : k + 2] for name, values in COLUMNS.items()} for k in range(0, 16, 2)]
    bodies[5]["price"] = [1, "dear"]
    gate = Gate()
    with serving_here("out/0", gate.module, max_queue=9) as client, ThreadPoolExecutor(9) as pool:
        replies = gate.send_together(client, pool, bodies)
        assert client.call("/predict", ROW)[0] == 429
        assert client.call("/v2/health/ready")[0] == 200
        gate.opened.set()
        status, refusal = replies.pop(5).result(DEADLINE)
        found = [score for reply in replies for score in reply.result(DEADLINE)[1]["predictions"]]
        counts = [client.metric("requests_total", status=code) for code in ("200", "400", "429")]
        assert counts == [8, 1, 1] and client.metric("request_seconds_count") == 10
    assert status == 400 and "row 1 (counting from 0), column 'price'" in refusal["error"]
    np.testing.assert_allclose(found, np.delete(expected[0][:16], [10, 11]), atol=1e-6)
    assert sorted(gate.sizes) == [1, 2, 4, 8]


@pytest.mark.parametrize(
    ("good", "bad"), [("00501", 501), ("01/22/2025", "2025-01-22"), ("2025-01-22", "01/22/2025")], ids=str
)
def test_another_requests_ids_do_not_hide_those_that_a_tool_has_respelled(expected, lone_worker, good, bad):
    Path("codes").write_text("click,user,item,price\n" + f"1,{good},1,1\n" * 10)
    model = fleet.distributed_model(Net())
    model(next(iter(oarlock.QueueDataset("codes", endless.SCHEMA))))
    fleet.save("padded", model)
    gate = Gate()
    with serving_here("padded", gate.module) as client, ThreadPoolExecutor(3) as pool:
        replies = gate.send_together(client, pool, [ROW | {"user": [good]}, ROW | {"user": [bad]}])
        gate.opened.set()
        assert [reply.result(DEADLINE)[0] for reply in replies] == [200, 400]


def test_unknown_ids_are_counted_by_slot(expected):
    with serving_here("out/0", MODULE) as client:
        client.predict({"user": [COLUMNS["user"][0], "nobody", None], "item": ["a", ["b", "c"], "d"], "price": [1] * 3})
        counts = [
            client.metric(name, slot=slot) for slot in ("user", "item") for name in ("ids_total", "unknown_ids_total")
        ]
        assert counts == [2, 1, 4, 4]
        assert client.metric("model", id=Predictor("out/0", Net).id) == 1 and client.metric("model_age_seconds") > 0


def test_a_folder_is_followed_past_gaps_and_damage(expected, caplog):
    def serves(hour):
        wait_for(lambda: client.predict(COLUMNS) == expected[hour].tolist(), f"export {hour}")

    Path("live/.3.draft-0").mkdir(parents=True)
    Path("out/0").rename("live/0")
    part = Path("out/3/table0-00000.safetensors")
    whole = part.read_bytes()
    part.write_bytes(whole[:-1])
    with serving_here("live", MODULE) as client:
        Path("out/2").rename("live/2")  # A copy may bring them in any order.
        wait_for(lambda: "has a gap" in caplog.text, "the gap to be logged")
        serves(0)
        Path("out/1").rename("live/1")
        serves(2)
        shutil.rmtree("live/0")
        Path("out/3").rename("live/3")
        wait_for(
            lambda: "still serving live/2: live/3/table0-00000.safetensors is damaged" in caplog.text, "the damage"
        )
        serves(2)
        Path("live/3", part.name).write_bytes(whole)
        serves(3)
        Path("last").rename("live/10")
        serves(HOURS - 1)
        assert client.metric("failed_updates_total") >= 2


def test_runs_whose_names_do_not_sort_are_taken_as_they_finish(clicks, tmp_path, lone_worker):
    clicks.train(tmp_path / "thursday", "train.epochs=1")
    clicks.train(tmp_path / "friday", "train.epochs=1", "train.seed=1")
    (tmp_path / "friday/metrics.json").rename(tmp_path / "later")
    with pytest.raises(ConfigError, match="finished run"), serving_here(tmp_path / "friday"):
        pass
    with serving_here(tmp_path) as client:

        def served():
            return client.call("/v2/models/model")[1]["versions"][0]

        assert served() == Predictor(tmp_path / "thursday").id
        (tmp_path / "later").rename(tmp_path / "friday/metrics.json")
        wait_for(lambda: served() == Predictor(tmp_path / "friday").id, "the next run")


def test_a_model_that_is_saved_again_is_taken(expected, lone_worker):
    with serving_here("out/0", MODULE) as client:
        fleet.save("out/0", fleet.load("last", Net()))
        wait_for(lambda: client.predict(COLUMNS) == expected[-1].tolist(), "the new model")


@pytest.mark.parametrize("age", [0, 1000])
def test_a_link_that_goes_back_to_a_model_that_is_no_newer_is_followed(expected, age):
    os.utime("out/0/manifest.json", (5000 - age, 5000 - age))
    os.utime("last/manifest.json", (5000, 5000))
    Path("current").symlink_to("last")
    with serving_here("current", MODULE) as client:
        Path("next").symlink_to("out/0")
        Path("next").replace("current")
        wait_for(lambda: client.predict(COLUMNS) == expected[0].tolist(), "the old model")


def test_following_outlasts_an_outage_of_the_storage(expected, monkeypatch, caplog):
    def unreadable(*_):
        raise oarlock.PeerError("cannot read job.toml, after trying for 60 s: Stale file handle")

    Path("live").mkdir()
    Path("out/0").rename("live/0")
    with serving_here("live", MODULE) as client:
        with monkeypatch.context() as patch:
            patch.setattr("oarlock.transport.storage.retrying", unreadable)
            wait_for(lambda: "Stale file handle" in caplog.text, "the outage to be logged")
        Path("out/1").rename("live/1")
        wait_for(lambda: client.predict(COLUMNS) == expected[1].tolist(), "the next model")


def test_sigterm_while_loading_leaves_no_copy_of_the_table(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr(server, "_load", lambda _: signal.raise_signal(signal.SIGTERM))
    before = signal.signal(signal.SIGTERM, lambda *_: pytest.fail("the process would have ended at once"))
    try:
        with pytest.raises(SystemExit, match="143"):
            server.serve(app.Settings(tmp_path), "127.0.0.1:0", workers=2)
    finally:
        signal.signal(signal.SIGTERM, before)
    assert not list(tmp_path.iterdir())


def test_no_token_no_network_and_no_model_no_server(tmp_path, monkeypatch):
    monkeypatch.delenv("OARLOCK_TOKEN", raising=False)
    with pytest.raises(ConfigError, match="OARLOCK_TOKEN"):
        server.serve(app.Settings(tmp_path), "0.0.0.0:0", workers=1)
    with pytest.raises(ConfigError, match="is no model"), serving_here(tmp_path):
        pass


def test_the_command_has_tls_and_a_token_and_finishes_a_request_after_sigterm(expected):
    authority = trustme.CA()
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path("pem")
    context = ssl.create_default_context()
    authority.configure_trust(context)
    env = {"OARLOCK_TOKEN": "made-up", "OARLOCK_TLS_CERT": "pem", "OARLOCK_TLS_KEY": "pem"}
    with serving("out", "--module", MODULE, env=env) as (process, port):
        stranger = Client(port, context, {"Authorization": "Bearer other"})
        assert stranger.call("/v2/health/live")[0] == stranger.call("/v2/models/model/ready")[0] == 200
        calls = [("/predict", ROW), (INFER, {}), ("/metrics",), ("/v2",), ("/v2/models/model",)]
        assert {stranger.call(*call)[0] for call in calls} == {401}

        client = Client(port, context, {"Authorization": "Bearer made-up"})
        body = json.dumps(COLUMNS).encode()
        with contextlib.closing(client.connect()) as connection:
            connection.request("POST", "/predict", body[:10], client.headers | {"Content-Length": len(body)})
            wait_for(lambda: client.metric("queued_requests"), "the request")
            process.send_signal(signal.SIGTERM)
            listening = psutil.Process(process.pid).net_connections
            wait_for(lambda: all(each.status != psutil.CONN_LISTEN for each in listening()), "the stop")
            connection.send(body[10:])
            np.testing.assert_allclose(json.load(connection.getresponse())["predictions"], expected[-1], atol=1e-6)
        assert "Traceback" not in finish(process, check=False).stderr


@pytest.mark.slow
@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL], ids=lambda each: each.name)
def test_two_processes_map_one_table_and_no_request_sees_a_mixed_model(expected, tmp_path, ending):
    ids = {Predictor(f"out/{hour}", Net).id: hour for hour in range(HOURS)}
    request = {"inputs": [tensor(name, values) for name, values in COLUMNS.items()]}
    done = threading.Event()

    def ask():
        while not done.is_set():
            _, reply = client.call(INFER, request)
            np.testing.assert_allclose(reply["outputs"][0]["data"], expected[ids[reply["model_version"]]], atol=1e-6)

    for folder in ("live", "scratch"):
        Path(folder).mkdir()
    Path("out/0").rename("live/0")
    arguments = ["live", "--module", MODULE, "--workers", 2, "--every", 0.02]
    with serving(*arguments, env={"TMPDIR": tmp_path / "scratch"}) as (process, port), ThreadPoolExecutor(3) as pool:
        client = Client(port)
        askers = [pool.submit(ask) for _ in range(3)]
        try:
            for id, hour in ids.items():
                if hour:
                    Path(f"out/{hour}").rename(f"live/{hour}")
                wait_for(lambda id=id: client.metric("model", id=id) == 2, f"both to serve export {hour}")
        finally:
            done.set()
        assert [asker.result(DEADLINE) for asker in askers] == [None] * 3
        assert client.call("/metrics")[1].count(b"oarlock_model{") == 1
        children = psutil.Process(process.pid).children()
        mapped = [each.path for child in children for each in child.memory_maps() if each.path.endswith(".rows")]
        assert len(mapped) == 2 and len(set(mapped)) == 1
        process.send_signal(ending)
        finish(process, check=ending == signal.SIGTERM)  # It waits for all that hold the pipes.
    assert not list(Path("scratch").glob("oarlock-*"))
