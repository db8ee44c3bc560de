"""Keeps a host that has finished on standby, in case worker 0 is replaced and needs the others again."""

import contextlib
from collections.abc import Sequence
from pathlib import Path

from oarlock.errors import OarlockError, PeerError
from oarlock.launch.layout import Layout
from oarlock.launch.supervisor import run_with_restarts
from oarlock.log import logger
from oarlock.runtime import environment
from oarlock.transport import deadlines
from oarlock.transport.caller import Caller, Unreached
from oarlock.transport.wire import Message


def supervise(command: Sequence[str], layout: Layout, folder: Path | None = None) -> int:
    """Run this host's part of a job, as `run_with_restarts` does, and return an exit code.

    A scheduler that replaces hosts never restarts one that has exited with 0. So under such a scheduler only host 0
    exits when it has finished, and the others stand by until the scheduler stops them.
    """
    while True:
        code = run_with_restarts(command, layout, folder)
        if code or not layout.node_rank or not environment.stopped_hosts_return():
            return code
        assert layout.master is not None
        logger.info("this host has finished, and stands by until the job ends")
        _await_new_first_worker(layout.master)
        logger.info("worker 0 has been replaced; joining it")


def _await_new_first_worker(master: str) -> None:
    caller = Caller("worker 0", master)
    for _ in deadlines.polls(deadlines.timeout(), 1.0):
        with contextlib.suppress(Unreached, OarlockError):
            # A new worker 0 has begun no collective yet, unlike the one that we worked with.
            if not caller.attempt("status", Message(), 2.0).fields["begun"]:
                return
    raise PeerError(f"this host has finished, but the job has not ended, and no new worker 0 has come up at {master}")
