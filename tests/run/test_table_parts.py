"""A checkpoint's tables are written by all the workers that see its folder."""

import pytest
from processes import run_workers, stored_bytes

from oarlock.checkpoint import Reader

SCRIPT = """
    import errno, os
    import pytest, torch, oarlock
    from oarlock import fleet
    from oarlock.checkpoint import disk
    from oarlock.run import table_parts
    from oarlock.table import columns

    fleet.init()
    me = fleet.worker_index()
    columns.PIECE_BYTES = 4000
    embed = oarlock.SparseEmbedding(4)
    optimizer = fleet.distributed_optimizer(None, embed)
    embed.write_rows(torch.arange(1000), torch.arange(4000.0).view(-1, 4))
    write_synced, written = disk.write_synced, []

    def checkpoint(folder):
        written.clear()
        run = fleet.Run(folder, embed, optimizer)
        try:
            list(run.batches([None]))
        finally:
            run.close()
        return fleet.all_gather(torch.tensor([sum(name.startswith("table") for name in written)])).tolist()

    disk.write_synced = lambda path, data: (written.append(path.name), write_synced(path, data))
    assert checkpoint("all") == [4, 3, 3]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(table_parts.os, "access", lambda *_: me == 2)
        patch.setattr(table_parts, "deadlines", type("Hurried", (), {"timeout": lambda: 0}))
        assert checkpoint("some") == [5, 0, 5]
        patch.setattr(table_parts.os, "access", lambda *_: False)
        assert checkpoint("first") == [10, 0, 0]

    def full(path, data):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    if me == 1:
        disk.write_synced = full
    with pytest.raises(oarlock.StoreError, match=r"cannot write full/checkpoints/step-0+1: No space left"):
        checkpoint("full")
"""


@pytest.mark.parametrize("servers", [0, 1])
def test_the_files_are_the_same_whoever_writes_and_any_workers_failure_publishes_nothing(tmp_path, servers):
    run_workers(SCRIPT, tmp_path, servers=servers)
    folders = [tmp_path / name / "checkpoints/step-000000001" for name in ("all", "some", "first")]
    tables = [{name: data for name, data in stored_bytes(folder).items() if "table" in name} for folder in folders]
    assert tables[0] == tables[1] == tables[2]
    assert (
        Reader(folders[0]).manifest.tables == Reader(folders[1]).manifest.tables == Reader(folders[2]).manifest.tables
    )
    rows = {
        int(id): row[0]
        for piece in Reader(folders[0]).rows("embedding")
        for id, row in zip(piece["ids"], piece["weight"], strict=True)
    }
    assert rows == {id: 4 * id for id in range(1000)}
    assert not list((tmp_path / "full/checkpoints").iterdir())
