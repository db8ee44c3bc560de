"""A parameter server's process."""

import signal
import threading

from oarlock.log import logger
from oarlock.runtime import tuning
from oarlock.table.remote.service import Service
from oarlock.transport import deadlines
from oarlock.transport.listener import Listener
from oarlock.transport.security import require_token


def serve(address: str, *, one_job: bool = False) -> None:
    """Serve until SIGTERM or Ctrl-C, or with `one_job` until a job has ended well."""
    tuning.keep_freed_memory()
    service = Service()
    listener = Listener(address)
    require_token(listener.host, "the server")
    listener.add(service.handlers())
    signals: list[int] = []
    if threading.current_thread() is threading.main_thread():
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda number, _: signals.append(number))
    listener.start()
    logger.info("server listening on %s", listener.address)
    while not signals:
        if service.job_ended.wait(0.05):
            if one_job:
                break
            service.job_ended.clear()
    # A scheduler signals a whole job at once, and the workers need their tables for a last checkpoint.
    if service.in_use:
        logger.info("server stopping once its job has let go; signal again to stop now")
    for _ in deadlines.polls(deadlines.timeout()):
        if not service.in_use or len(signals) > 1:
            break
    listener.stop()
