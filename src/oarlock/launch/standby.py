"""A host whose workers have finished stays for as long as worker 0 may be replaced, and would then need it."""

import contextlib
from collections.abc import Sequence
from pathlib import Path

from oarlock.errors import OarlockError, PeerError
from oarlock.launch import supervisor
from oarlock.launch.layout import Layout
from oarlock.log import logger
from oarlock.runtime import environment
from oarlock.transport import deadlines
from oarlock.transport.caller import Caller, Unreached
from oarlock.transport.wire import Message


def supervise(command: Sequence[str], layout: Layout, folder: Path | None = None) -> int:
    """Run this host's part of a job, as `supervisor.supervise` does, and return an exit code.

    A scheduler that replaces hosts never starts one again that has ended well. So there only host 0 does,
    and the scheduler then stops the others.
    """
    while True:
        code = supervisor.supervise(command, layout, folder)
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
            # The one that we worked with has begun collectives.
            if not caller.attempt("status", Message(), 2.0).fields["begun"]:
                return
    raise PeerError(f"this host has finished, but the job has not ended, and no new worker 0 has come up at {master}")
