"""Rows beyond `memory`. The model-based, layout and kill tests cover the disk too."""

import errno
import multiprocessing
import os
import stat

import ahead_scenarios
import numpy as np
import pytest
import torch

import oarlock
from oarlock import SparseEmbedding, fleet, profiler
from oarlock.runtime import headroom
from oarlock.table import shard
from oarlock.table.spec import TableSpec
from oarlock.table.stores.disk.cold import ColdRows
from oarlock.table.stores.disk.file import ScratchFile, _idle_queues

ROW_BYTES = 88


def step(embed, optimizer, ids):
    (embed(ids) * (ids[:, None] % 5 - 2)).sum().backward()
    optimizer.step()


def train(steps=60, **options):
    embed = SparseEmbedding(16, **options)
    optimizer = fleet.distributed_optimizer(None, embed)
    rng = np.random.default_rng(0)
    for _ in range(steps):
        step(embed, optimizer, torch.from_numpy(rng.zipf(1.1, 1000) % 20_000))
    return embed, optimizer


def own_shard(embed):
    return embed._backing.table.shards[0]


def assert_same(embed, other):
    torch.testing.assert_close(embed.state_dict(), other.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(("memory", "dtype"), [(0, "float32"), ("100kB", "float32"), ("100kB", "bfloat16")])
def test_any_bound_gives_the_bits_of_none_and_holds_memory_and_disk_down(memory, dtype, tmp_path, lone_worker):
    embed, _ = train(memory=memory, folder=tmp_path / "new/folder", dtype=dtype)
    plain, _ = train(dtype=dtype)
    assert_same(embed, plain)
    assert own_shard(embed).rows.words.nbytes <= 100_000 < len(embed) * ROW_BYTES / 8
    file = own_shard(embed)._cold._file
    assert file.size < 2 * len(embed) * own_shard(embed).rows.row_bytes
    assert embed.shrink(min_score=0.25) == plain.shrink(min_score=0.25) > len(embed)
    assert_same(embed, plain)
    assert file.size < 2 * len(embed) * own_shard(embed).rows.row_bytes
    assert stat.S_IMODE(os.fstat(file.descriptor).st_mode) == 0o600
    assert not list((tmp_path / "new/folder").iterdir())


def test_a_model_and_its_delta_go_straight_to_disk(tmp_path, lone_worker):
    embed, optimizer = train(20, memory="50kB")
    fleet.save(tmp_path / "base", embed)
    step(embed, optimizer, torch.arange(0, 30_000, 7))
    fleet.save(tmp_path / "delta", embed, parent=tmp_path / "base")
    loaded = fleet.load(tmp_path / "delta", SparseEmbedding(16, memory="50kB"))
    torch.testing.assert_close(loaded.all_rows(), embed.all_rows(), rtol=0, atol=0)
    assert own_shard(loaded).rows.count == 0


def test_the_rows_of_the_coming_batches_are_read_ahead(tmp_path, lone_worker, monkeypatch):
    rows = ahead_scenarios.write(tmp_path)
    read, came_early = ColdRows.read, []

    def noting(cold, ids, places, early=None):
        came_early.extend(np.isin(places, [] if early is None else early.places))
        return read(cold, ids, places, early)

    embed = SparseEmbedding(2, memory="10kB")
    embed.write_rows(torch.arange(1000), torch.ones(1000, 2))
    optimizer = fleet.distributed_optimizer(None, embed)
    monkeypatch.setattr(ColdRows, "read", noting)
    for number, batch in enumerate(ahead_scenarios.dataset(rows)):
        if number == 4:
            came_early.clear()
        embed(batch.sparse).sum().backward()
        optimizer.step()
    assert len(embed) and len(came_early) > 20 and all(came_early)
    assert "of lookups needed no disk, and a step waits" in profiler.verdict()


def test_rows_that_were_read_ahead_and_then_changed_are_read_again(lone_worker):
    embed = SparseEmbedding(1, memory=0)
    ids = torch.arange(100)
    embed.write_rows(ids, torch.zeros(100, 1))
    embed._backing.table.read_ahead(ids)
    (expected,) = own_shard(embed)._expected.values()
    expected.early.rows.result(60)
    for value in (1.0, 2.0):  # The second write goes to where they were at first.
        embed.write_rows(ids, torch.full((100, 1), value))
    assert sorted(own_shard(embed)._cold.index.get(ids.numpy().view(np.uint64))) == list(expected.early.places)
    assert embed.read_rows(ids).unique().tolist() == [2]


def test_a_full_disk_is_named_and_loses_no_row(lone_worker, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    (embed, optimizer), (plain, its_optimizer) = train(5, memory="100kB"), train(5)
    with monkeypatch.context() as patch, pytest.raises(oarlock.StoreError, match="No space left on device"):
        patch.setattr(os, "pwrite", full)
        step(embed, optimizer, torch.arange(3000))
    step(plain, its_optimizer, torch.arange(3000))
    assert_same(embed, plain)


@pytest.mark.parametrize("damage", [lambda file: file.truncate(0), lambda file: file.write(0, np.ones((99, 22), "u4"))])
def test_a_damaged_file_is_never_read_as_rows(damage, lone_worker):
    embed, _ = train(5, memory="50kB")
    damage(own_shard(embed)._cold._file)
    with pytest.raises(oarlock.StoreError, match=r"cannot read|check the disk"):
        embed.all_rows()


def test_a_table_that_ctrl_c_caught_moving_rows_is_not_trained_on(lone_worker, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    embed, _ = train(5, memory=0)
    before = embed.state_dict()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(ColdRows, "remove", interrupt)
        embed(torch.arange(9))
    for use in (embed.all_rows, lambda: embed(torch.arange(9)), lambda: embed.read_rows(torch.arange(9))):
        with pytest.raises(oarlock.OarlockError, match="was interrupted while rows moved"):
            use()
    embed.load_state_dict(before)
    torch.testing.assert_close(embed.state_dict(), before, rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")
def test_a_forked_child_is_refused_the_rows_on_disk(lone_worker):
    def child():
        with pytest.raises(oarlock.ConfigError, match="a forked process"):
            embed.all_rows()
        os._exit(7)

    embed, _ = train(2, memory=0)
    process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
    process.start()
    process.join(60)
    assert process.exitcode == 7


@pytest.mark.parametrize("width", [1, 22, 1500, 200_000])
def test_rows_of_any_width_come_back_in_any_order(width):
    rows = np.arange(3_000_000 // width * width, dtype=np.uint32).reshape(-1, width)
    file = ScratchFile(None)
    file.write(0, rows)
    for count in (0, 300, 5000):
        chosen = np.random.default_rng(count).integers(len(rows), size=min(count, 3 * len(rows)))
        assert np.array_equal(file.read(chosen * 4 * width, width), rows[chosen])


def test_a_system_that_does_not_know_its_sectors_reads_whole_blocks(monkeypatch):
    monkeypatch.setattr("oarlock.table.stores.disk.file._AT_EMPTY_PATH", 0)  # The call then fails.
    rows = np.arange(4000, dtype=np.uint32).reshape(-1, 4)
    file = ScratchFile(None)
    file.write(0, rows)
    assert file._sector == 4096
    assert np.array_equal(file.read(np.array([700, 5]) * 16, 4), rows[[700, 5]])


def test_a_failed_read_gives_its_queue_back():
    """A read ahead fails whenever the file shrinks under it, and the whole host has only a few hundred queues."""
    scratch = ScratchFile(None)
    scratch.write(0, np.ones((1, 4), np.uint32))
    scratch.read(np.array([0]), 4)
    queues = {queue for queue, _ in _idle_queues}
    with pytest.raises(oarlock.StoreError, match="cannot read"):
        scratch.read(np.array([0, 1 << 20]), 4)
    assert queues <= {queue for queue, _ in _idle_queues}
    assert scratch.read(np.array([0]), 4).tolist() == [[1] * 4]


@pytest.mark.parametrize(("on_host", "short"), [(1, False), (8, True)])
def test_room_is_kept_for_the_indexes_of_all_the_shards_on_a_host(monkeypatch, on_host, short):
    monkeypatch.setattr(shard, "_LEAST_WATCHED_BYTES", 1)
    monkeypatch.setattr(shard, "_SPARE_BYTES", 80_000)
    monkeypatch.setattr(headroom, "shortage", None)
    one = shard.Shard(TableSpec("t", 1), on_host=on_host)
    monkeypatch.setattr(headroom, "available", lambda: 80_000 + 3 * one.rows.index_growth(1000))
    update = {"ids": np.arange(700, dtype=np.uint64), "counts": np.ones(700, np.int64)}
    one.apply(update | {"gradient": np.ones((700, 1), np.float32)}, 1, 0.1)
    assert (one.shortage is not None) == short


def test_a_folder_that_cannot_be_used_or_has_no_use_is_refused(tmp_path, lone_worker):
    (tmp_path / "file").touch()
    with pytest.raises(oarlock.ConfigError, match="cannot keep a table's rows in"):
        fleet.distributed_model(SparseEmbedding(1, memory="1GB", folder=tmp_path / "file"))
    with pytest.raises(oarlock.ConfigError, match="folder is for the rows beyond `memory`"):
        SparseEmbedding(1, folder=tmp_path)


def test_a_table_that_is_about_to_exhaust_memory_checkpoints_and_goes_on_with_a_bound(
    tmp_path, lone_worker, monkeypatch
):
    def run_job(folder, **options):
        embed = SparseEmbedding(16, **options)
        optimizer = fleet.distributed_optimizer(None, embed)
        monkeypatch.setattr(headroom, "available", lambda: spare - own_shard(embed).rows.words.nbytes)
        run = fleet.Run(tmp_path / folder, embed, optimizer)
        for ids in run.batches(torch.arange(20_000).split(1000)):
            step(embed, optimizer, ids)
        run.close()
        return embed

    monkeypatch.setattr(shard, "_LEAST_WATCHED_BYTES", 1)
    monkeypatch.setattr(shard, "_WATCH_EVERY_BYTES", 1)
    monkeypatch.setattr(shard, "_SPARE_BYTES", 1000)
    spare = 10**9
    unbroken = run_job("unbroken")
    spare = 800_000
    with pytest.raises(
        oarlock.ConfigError, match=r"stopped at step 10 with a checkpoint, because .* `memory` .* `folder`"
    ):
        run_job("run")
    with pytest.raises(oarlock.ConfigError, match=r"^table 'embedding' is running out of memory: a shard's 10,000"):
        run_job("run")
    assert_same(run_job("run", memory="100kB"), unbroken)
