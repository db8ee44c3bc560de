"""Starts a server's processes on one socket."""

import contextlib
import dataclasses
import functools
import multiprocessing
import os
import shutil
import signal
import socket
import sys
import tempfile
import threading
from pathlib import Path
from typing import Any

import torch
import uvicorn
from uvicorn.config import STARTUP_FAILURE
from uvicorn.supervisors import Multiprocess

from oarlock import log
from oarlock.errors import ConfigError, OarlockError
from oarlock.jobs import modules
from oarlock.log import logger
from oarlock.runtime import tuning
from oarlock.serving.http.app import Service, Settings
from oarlock.serving.http.following import Follower
from oarlock.table.stores.disk.file import default_folder
from oarlock.transport import net, security

_SHUTDOWN_SECONDS = 30
# Importing torch can keep a new process from answering its supervisor for longer than uvicorn's 5 s.
_SILENCE_SECONDS = 120


def serve(settings: Settings, listen: str, workers: int) -> None:
    """Serve until SIGTERM or Ctrl-C, and then finish the requests in flight."""
    host, port = net.split_address(listen)
    tls = security.tls_for_listening() is not None
    certificate, key = security.certificate_and_key()
    try:
        address = net.resolve(host)[0]
        security.require_token(address, "the model")
        listener = socket.create_server((address, port), family=net.family(address), backlog=2048)
    except OSError as error:
        raise ConfigError(f"cannot listen on {listen}: {error.strerror or error}; give --listen another") from None
    url = f"{'https' if tls else 'http'}://{net.join_address(host, listener.getsockname()[1])}"
    options: dict[str, Any] = {
        "log_level": "warning",
        "access_log": False,
        "proxy_headers": False,
        "ws": "none",
        "timeout_graceful_shutdown": _SHUTDOWN_SECONDS,
        "timeout_worker_healthcheck": _SILENCE_SECONDS,
        "ssl_certfile": certificate,
        "ssl_keyfile": key,
    }
    if workers == 1:
        follower = _load(settings)
        logger.info("serving %s at %s", follower.entry.path, url)
        uvicorn.Server(uvicorn.Config(Service(settings, follower).app, **options)).run([listener])
        return
    # Until the supervisor has its own handler, SIGTERM would leave a copy of the table on the disk.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    with listener, tempfile.TemporaryDirectory(prefix="oarlock-", dir=default_folder()) as folder:
        settings = dataclasses.replace(settings, shared_folder=Path(folder))
        # Loaded here first, so that a mistake is reported once.
        logger.info("serving %s at %s", _load(settings).entry.path, url)
        os.environ["PROMETHEUS_MULTIPROC_DIR"] = folder
        config = uvicorn.Config(functools.partial(_worker_app, settings), factory=True, workers=workers, **options)
        supervisor = Multiprocess(config, [listener])
        supervisor.run()
    if any(process.exitcode == STARTUP_FAILURE for process in supervisor.processes):
        sys.exit(1)


def _worker_app(settings: Settings) -> Any:
    log.to_stderr()
    threading.Thread(target=_end_with_parent, args=[settings.shared_folder], daemon=True).start()
    try:
        return Service(settings, _load(settings)).app
    except OarlockError as error:
        logger.error("error: %s", error)
        sys.exit(STARTUP_FAILURE)


def _end_with_parent(shared_folder: Path) -> None:
    """If the first process is killed, the others would keep its port, and its copy of the table would stay."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    shutil.rmtree(shared_folder, ignore_errors=True)
    os.kill(os.getpid(), signal.SIGTERM)


def _load(settings: Settings) -> Follower:
    torch.set_num_threads(1)  # Idle threads would spin against the event loop. More cores are for more processes.
    tuning.keep_freed_memory()
    module = None if settings.module is None else modules.find(settings.module)
    follower = Follower(settings.path, module, settings.device, settings.shared_folder)
    version = follower.version
    tuning.fit_matmul(version.model)
    with contextlib.suppress(Exception):  # The first request would otherwise wait for kernels to compile.
        numbers = {name: [[0] * width] for name, width in version.schema.dense_widths.items()}
        top = version.objective.top_count(None)
        version.score(version.parse(numbers | {name: [None] for name in version.schema.slot_names}, top), top)
    return follower
