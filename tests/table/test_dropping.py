"""A table's life on the shards."""

import pytest
from processes import run_workers

SCRIPT = """
    import gc, os, psutil, torch, oarlock
    from oarlock import fleet
    from oarlock.runtime.world import world
    from processes import wait_for

    fleet.init()
    ROWS = 100_000  # 100 MB on each of two shards.

    def trained():
        model = fleet.distributed_model(oarlock.SparseEmbedding(512))
        optimizer = fleet.distributed_optimizer(None, model)
        for ids in torch.arange(ROWS).split(5000):
            model(ids).mean().backward()
            optimizer.step()
        assert len(model) == ROWS
        return model

    def resident():
        if world.host is not None:
            return os.fstat(world.host.arena.descriptor).st_blocks * 512
        return psutil.Process().memory_info().rss

    model = trained()
    rows = model.read_rows(torch.arange(100))
    fleet.barrier_worker()
    full = resident()
    if fleet.worker_index() == 0:
        del model
        gc.collect()
    other = fleet.distributed_model(oarlock.SparseEmbedding(1))
    if fleet.worker_index() == 1:
        assert len(model) == ROWS
        assert torch.equal(model.read_rows(torch.arange(100)), rows)
        del model
        gc.collect()
    wait_for(lambda: resident() < full - 80e6, "the shard to be freed", 30)
    fleet.barrier_worker()
"""


@pytest.mark.parametrize("shared_memory", [1, pytest.param(0, marks=pytest.mark.slow)])
def test_a_table_is_freed_once_every_worker_has_let_go_and_no_sooner(tmp_path, shared_memory):
    run_workers(SCRIPT, tmp_path, workers=2, env={"OARLOCK_SHARED_MEMORY": shared_memory})
