"""Servers on loopback, and a plain client for them."""

import contextlib
import http.client
import json
import socket
import threading
from pathlib import Path

import uvicorn
from processes import DEADLINE, OARLOCK, started, wait_for, wait_for_words
from prometheus_client.parser import text_string_to_metric_families

from oarlock.jobs import modules
from oarlock.serving.http.app import Service, Settings
from oarlock.serving.http.following import Follower


class Client:
    def __init__(self, port, context=None, headers=()):
        self.port = port
        self.context = context
        self.headers = dict(headers)

    def connect(self):
        if self.context is None:
            return http.client.HTTPConnection("127.0.0.1", self.port, timeout=DEADLINE)
        return http.client.HTTPSConnection("127.0.0.1", self.port, timeout=DEADLINE, context=self.context)

    def call(self, path, body=None, headers=()):
        """The status and the body, which is parsed if it is JSON."""
        with contextlib.closing(self.connect()) as connection:
            data = json.dumps(body) if isinstance(body, dict) else body
            connection.request("GET" if body is None else "POST", path, data, self.headers | dict(headers))
            reply = connection.getresponse()
            text = reply.read()
        return reply.status, json.loads(text) if reply.headers["Content-Type"] == "application/json" else text

    def predict(self, columns):
        status, reply = self.call("/predict", columns)
        assert status == 200, reply
        return reply["predictions"]

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.call("/metrics")[1].decode())
        samples = [sample for family in families for sample in family.samples]
        return sum(sample.value for sample in samples if sample.name == f"oarlock_{name}" and sample.labels == labels)


@contextlib.contextmanager
def serving_here(path, module=None, **settings):
    """A server on a thread of this process."""
    follower = Follower(Path(path), modules.find(module) if isinstance(module, str) else module, "cpu", None)
    service = Service(Settings(Path(path), every=0.02, **settings), follower)
    server = uvicorn.Server(uvicorn.Config(service.app, log_config=None, ws="none"))
    listener = socket.create_server(("127.0.0.1", 0))
    client = Client(listener.getsockname()[1])
    thread = threading.Thread(target=server.run, args=[[listener]], daemon=True)
    thread.start()
    try:
        wait_for(lambda: server.started, "the server")
        yield client
    finally:
        server.should_exit = True
        thread.join(DEADLINE)


@contextlib.contextmanager
def serving(*arguments, env=None):
    """`oarlock serve`, and its port."""
    with started([*OARLOCK, "serve", *arguments, "--listen", "127.0.0.1:0"], env=env) as process:
        wait_for_words(process, "://127.0.0.1:")
        yield process, int(wait_for_words(process, "\n"))
