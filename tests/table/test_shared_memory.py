"""Three workers on one host, with their shards and their collectives in shared memory."""

from pathlib import Path

import processes
from processes import oarlock, write_script

SCRIPT = """
    import copy, os, stat, time
    from pathlib import Path
    import pytest, torch, oarlock
    from oarlock import fleet
    from oarlock.runtime import comm
    from oarlock.runtime.world import world
    from oarlock.transport.caller import Caller

    fleet.init()
    me = fleet.worker_index()

    def drawn(worker, shape, dtype):
        return (torch.randn(shape, generator=torch.Generator().manual_seed(worker)) * 100).to(dtype)

    def collectives_equal_sums_in_the_workers_order():
        for dtype in (torch.float32, torch.float64, torch.bfloat16, torch.int64):
            for shape in ((), (0,), (5, 3), (20_001,), (700, 1001)):
                a, b, c = (drawn(worker, shape, dtype) for worker in range(3))
                for op, expected in (("sum", a + b + c), ("max", a.maximum(b).maximum(c))):
                    tensor = drawn(me, shape, dtype).t()
                    comm.all_reduce(tensor, op)
                    assert torch.equal(tensor.t(), expected)
                tensor = drawn(me, shape, dtype).t()
                comm.broadcast(tensor, "a test")
                assert torch.equal(tensor.t(), a)
        assert [piece.tolist() for piece in comm.all_gather_tensors(torch.arange(me), "a test")] == [[], [0], [0, 1]]

    def shards_grow_and_no_message_is_sent():
        model = fleet.distributed_model(oarlock.SparseEmbedding(32, optimizer=oarlock.SGD(1.0), init_range=0))
        # Before there is an optimizer, all three create rows in all shards at once.
        for ids in torch.arange(me, 60_000, 2).split(500):
            model(ids)
        fleet.barrier_worker()
        assert model.all_rows()[0].tolist() == list(range(60_000))
        optimizer = fleet.distributed_optimizer(None, model)
        expected = torch.zeros(700_000)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(Caller, "call", None)
            for step in range(20):
                slices = torch.randint(700_000, (3, 2**14), generator=torch.Generator().manual_seed(step))
                rows = model(slices[me])
                torch.testing.assert_close(rows[:, 7], expected[slices[me]])
                rows.sum(1).mean().backward()
                optimizer.step()
                expected -= torch.bincount(slices.flatten(), minlength=700_000) / slices.numel()
            torch.testing.assert_close(copy.deepcopy(model).read_rows(torch.arange(700_000))[:, 0], expected)
        fleet.barrier_worker()
        file = os.fstat(world.host.arena.descriptor)
        assert file.st_blocks * 512 < 1.6 * len(model) * 4 * (32 + 5), "the rows are held once"
        assert (stat.S_IMODE(file.st_mode), file.st_nlink) == (0o600, 0)
        assert "/dev/shm" not in Path("/proc/self/maps").read_text()
        return model, optimizer

    def a_worker_that_does_not_come_is_named(model, optimizer):
        model(torch.tensor([1])).sum().backward()
        os.environ["OARLOCK_TIMEOUT"] = "1"
        if me == 2:
            time.sleep(60)
        used = time.thread_time()
        try:
            optimizer.step()
        finally:
            assert time.thread_time() - used < 0.5, "a waiter must give up its core"

    collectives_equal_sums_in_the_workers_order()
    if world.host.size == 3:
        a_worker_that_does_not_come_is_named(*shards_grow_and_no_message_is_sent())
"""


def test_collectives_growth_privacy_and_a_missing_worker(tmp_path):
    script = write_script(SCRIPT, tmp_path)
    stderr = oarlock("launch", "--workers", 3, "--max-restarts", 0, script, check=False).stderr
    assert "AssertionError" not in stderr, stderr
    assert "after 1 s (OARLOCK_TIMEOUT): worker 2 at" in stderr and "is alive but has not got there" in stderr, stderr


def test_collectives_on_a_host_of_two_workers_and_a_host_of_one(tmp_path):
    two_hosts = Path(processes.__file__).with_name("two_hosts.py")
    oarlock("launch", "--workers", 3, "--max-restarts", 0, two_hosts, write_script(SCRIPT, tmp_path))
