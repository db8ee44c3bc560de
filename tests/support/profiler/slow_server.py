"""A server whose clock is an hour ahead. It is slow at the table "slow", and slow to be reached about "far"."""

import time

from oarlock import log
from oarlock.table.remote import server
from oarlock.table.shard import Shard
from oarlock.transport import listener

clock, pull, answer = time.perf_counter, Shard.pull, listener.Listener._answer


def slow_pull(shard, *arguments, **named):
    time.sleep(0.1 * (shard.spec.name == "slow"))
    return pull(shard, *arguments, **named)


def late_answer(server, request):
    time.sleep(0.1 * (b":far" in request[:300].tobytes()))
    return answer(server, request)


time.perf_counter, Shard.pull, listener.Listener._answer = lambda: clock() + 3600, slow_pull, late_answer
log.to_stderr()
server.serve("127.0.0.1:0")
