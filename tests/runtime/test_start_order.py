"""Processes started by hand, as a scheduler would, in awkward orders."""

import contextlib
import signal
import sys
import time

import pytest
from processes import finish, free_port, run, running_server, started, wait_for, wait_for_words, write_script

TRAIN = """
    from oarlock import fleet
    fleet.init()
    if fleet.is_server():
        import sys
        fleet.run_server()
        print("torch" in sys.modules)
        sys.exit()
    import torch, oarlock
    embed = oarlock.SparseEmbedding(1, optimizer=oarlock.SGD(1.0), init_range=0)
    optimizer = fleet.distributed_optimizer(None, embed)
    embed(torch.tensor([fleet.worker_index()])).mean().backward()
    optimizer.step()
    print(embed.all_rows()[1].flatten().tolist())
"""


def test_workers_started_before_their_server_train_normally(tmp_path):
    """With Paddle's variables, where workers know only the server and must also meet through it."""
    port, command = free_port(), [sys.executable, write_script(TRAIN, tmp_path)]
    common = {"PADDLE_PSERVERS_IP_PORT_LIST": f"127.0.0.1:{port}", "PADDLE_TRAINERS_NUM": 2, "POD_IP": "127.0.0.1"}
    with contextlib.ExitStack() as stack:
        workers = [
            stack.enter_context(started(command, env=common | {"TRAINING_ROLE": "TRAINER", "PADDLE_TRAINER_ID": index}))
            for index in (1, 0)
        ]
        for worker in workers:
            wait_for_words(worker, f"waiting for server 0 at 127.0.0.1:{port}")
        server = run(command, env=common | {"TRAINING_ROLE": "PSERVER", "PADDLE_PORT": port})
        results = [finish(worker) for worker in workers]
    assert server.stdout.strip() == "False"
    assert [result.stdout.strip() for result in results] == ["[-0.5, -0.5]"] * 2


def test_with_no_server_a_worker_fails_at_the_deadline_and_names_it(tmp_path):
    address = f"127.0.0.1:{free_port()}"
    env = {"OARLOCK_SERVERS": address, "OARLOCK_TIMEOUT": 2}
    result = run([sys.executable, write_script(TRAIN, tmp_path)], env=env, check=False)
    assert result.returncode == 1
    assert f"gave up on server 0 at {address} after 2 s (OARLOCK_TIMEOUT): connection refused" in result.stderr


STALL = """
    import os, pathlib, sys, time
    from oarlock import fleet
    index, master, servers, *rest = sys.argv[1:]
    fleet.init(cluster=fleet.Cluster(workers=2, index=int(index), master=master, servers=servers.split()))
    fleet.barrier_worker()
    pathlib.Path(f"joined-{os.getpid()}").touch()
    if rest == ["stall"]:
        time.sleep(200)
    if rest == ["impatient"]:
        os.environ["OARLOCK_TIMEOUT"] = "1"
    if rest == ["fail"]:
        raise KeyError("a slip")
    if rest != ["leave"]:
        fleet.barrier_worker()
"""


@pytest.mark.slow
def test_a_frozen_dead_or_finished_worker_is_named_and_successors_join_in_any_order(tmp_path):
    script, master = write_script(STALL, tmp_path), f"127.0.0.1:{free_port()}"
    with contextlib.ExitStack() as stack:
        _, servers = stack.enter_context(running_server())

        def start(index, *behaviour):
            return stack.enter_context(started([sys.executable, script, index, master, servers, *behaviour], tmp_path))

        def joined(worker):
            wait_for((tmp_path / f"joined-{worker.pid}").exists, "a worker to join")

        def last_words(worker):
            result = finish(worker, check=False)
            assert result.returncode == 1
            return result.stderr.splitlines()[-1]

        second, first = start(1, "stall"), start(0, "impatient")
        joined(second)
        second.send_signal(signal.SIGSTOP)
        assert "fleet.barrier_worker after 1 s (OARLOCK_TIMEOUT): worker 1 at" in (words := last_words(first))
        assert "frozen" in words

        # The next worker 1 meets a worker 0 that is killed, and the one after that its successor.
        first, second = start(0, "stall"), start(1)
        joined(second)
        successor = start(1, "leave")
        time.sleep(3)
        first.kill()
        assert f"worker 0 at {master} has died" in last_words(second)
        assert "ended its script without this call" in last_words(start(0))
        finish(successor)

        start(1, "fail")
        assert "worker 1 failed with KeyError: 'a slip'" in last_words(start(0))
