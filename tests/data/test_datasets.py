"""Datasets on one worker. test_workers.py has several."""

import gc
import gzip
import itertools
import json
import mmap
import shutil
import threading
import tracemalloc
import weakref
from unittest import mock

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from data.rows import NUMBERED, numbers_of, random_text, rows_of, schema_for, write, write_numbered

from oarlock import ConfigError, DataError, InMemoryDataset, QueueDataset, Schema
from oarlock.data.datasets import order, source
from oarlock.data.datasets.passes import LEAST_LOOKAHEAD, set_lookahead
from oarlock.data.formats import lines

KINDS = {
    "stream": QueueDataset,
    "buffer": lambda *args, **options: QueueDataset(*args, shuffle_buffer=25, **options),
    "memory": InMemoryDataset,
    "shuffled": lambda *args, **options: InMemoryDataset(*args, shuffle=True, **options),
}


@pytest.fixture(params=KINDS)
def kind(request):
    return KINDS[request.param]


@pytest.fixture
def folder(tmp_path):
    return write_numbered(tmp_path / "data", [40, 0, 3, 60])


def flat(batches):
    return list(itertools.chain.from_iterable(numbers_of(batches)))


def readers():
    return [thread for thread in threading.enumerate() if thread.name == "oarlock-reader"]


@pytest.mark.parametrize("dataset", [QueueDataset, InMemoryDataset])
def test_batch_k_is_rows_k_b_to_k_plus_1_b(folder, dataset):
    data = dataset(folder, NUMBERED, batch_size=10)
    assert numbers_of(data) == numbers_of(data) == [list(range(k, min(k + 10, 103))) for k in range(0, 103, 10)]
    assert data.epoch == 2


@pytest.mark.parametrize("name", ["buffer", "shuffled"])
def test_a_shuffle_depends_on_seed_and_epoch_only(folder, name, monkeypatch):
    data = KINDS[name](folder, NUMBERED, batch_size=10)
    first, second = flat(data), flat(data)
    assert sorted(first) == sorted(second) == list(range(103)) != first != second
    assert flat(KINDS[name](folder, NUMBERED, batch_size=10, seed=1)) != first
    monkeypatch.setattr(lines, "CHUNK_BYTES", 50)
    again = KINDS[name](folder, NUMBERED, batch_size=10)
    again.epoch = 1
    assert flat(again) == second


def test_every_order_is_about_equally_likely():
    orders = [tuple(order.permute(np.arange(4), 4, order.key_of(seed))) for seed in range(4800)]
    counts = [orders.count(each) for each in itertools.permutations(range(4))]
    assert sum(counts) == 4800
    assert sum((count - 200) ** 2 / 200 for count in counts) < 50  # Chi-squared, 23 degrees, p = 0.001.


@pytest.mark.parametrize("format", ["slot", "libffm", "csv"])
def test_shuffled_rows_stay_whole(tmp_path, kind, format):
    path, schema = write(tmp_path / "rows", random_text(format, 0, 200)), schema_for(format).replace(keep=["label"])
    batches = list(kind(path, schema, batch_size=16))
    assert sorted(map(repr, rows_of(batches))) == sorted(map(repr, rows_of(QueueDataset(path, schema))))
    assert all([int(text) > 0 for text in batch["label"]] == batch.label.bool().tolist() for batch in batches)


def test_a_pass_resumes_at_any_batch_with_its_bad_rows_counted(tmp_path, kind, caplog):
    folder = write_numbered(tmp_path, [40, 0, 3, 60], bad={4, 41, 102})
    whole = numbers_of(kind(folder, NUMBERED, batch_size=10, max_bad_rows=3))
    assert sorted(itertools.chain(*whole)) == sorted(set(range(103)) - {4, 41, 102})
    assert "part-2, line 2, column 'row'" in caplog.text and "Skipped 3 bad row(s)" in caplog.text
    for start in (1, 5, 10, 11, 12):
        data = kind(folder, NUMBERED, batch_size=10, max_bad_rows=3)
        assert (numbers_of(data.batches(start)), data.skipped, data.epoch) == (whole[start:], 3, 1)
    with pytest.raises(DataError, match="more bad rows than max_bad_rows = 2"):
        list(kind(folder, NUMBERED, batch_size=10, max_bad_rows=2).batches(10))


@pytest.mark.parametrize("dataset", [QueueDataset, InMemoryDataset])
def test_a_skipped_row_shortens_its_own_batch(tmp_path, dataset):
    data = dataset(write_numbered(tmp_path, [7], bad={1, 2, 3}), NUMBERED, batch_size=2, max_bad_rows=3)
    assert numbers_of(data) == [[0], [], [4, 5], [6]]


def test_an_error_waits_for_its_batch_and_earlier_batches_need_not_be_parsed(tmp_path):
    data, seen = QueueDataset(write_numbered(tmp_path, [9], bad={5}), NUMBERED, batch_size=2), []
    with pytest.raises(DataError, match="line 6"):
        seen.extend(data)
    assert (numbers_of(seen), data.epoch, readers()) == ([[0, 1], [2, 3]], 0, [])
    assert numbers_of(data.batches(3)) == [[6, 7], [8]]


@pytest.mark.parametrize(("line", "message"), [("1 2 1 5", "0 or 1.*found '2'"), ("1 1 1 oops", "found 'oops'")])
def test_head_refuses_the_rows_that_a_pass_refuses(tmp_path, line, message):
    path = write(tmp_path / "rows", f"1 0 1 3\n1 1 1 4\n{line}\n1 0 1 6\n")
    assert numbers_of([QueueDataset(path, NUMBERED).head(2)]) == [[3, 4]]
    with pytest.raises(DataError, match=f"line 3.*{message}"):
        QueueDataset(path, NUMBERED).head(3)
    assert numbers_of([QueueDataset(path, NUMBERED, max_bad_rows=1).head(3)]) == [[3, 4, 6]]


@pytest.mark.parametrize("stored", ["text", "gzip", "filter", "parquet", "one row group", "many files"])
def test_a_streamed_sample_comes_from_all_through_the_data(tmp_path, monkeypatch, stored):
    monkeypatch.setattr(source, "_SAMPLED_BYTES", 100_000)
    count, options = 200_000, {"pipe_command": "cat"} if stored == "filter" else {}
    if stored in ("parquet", "one row group"):
        table = pa.table({"label": np.arange(count) % 2, "x": np.arange(count)})
        pq.write_table(table, tmp_path / "rows", row_group_size=1000 if stored == "parquet" else count)
    else:
        for k, part in enumerate(np.split(np.arange(count), 100 if stored == "many files" else 1)):
            text = "label,x\n" + "".join(f"{n % 2},{n:06}\n" for n in part.tolist())
            write(tmp_path / f"part-{k:03}", gzip.compress(text.encode(), 1) if stored == "gzip" else text)
    schema = Schema("label", ["x"])
    sample = QueueDataset(tmp_path, schema, **options).sample(2000)
    numbers = sample.dense[:, 0].numpy()
    assert len(set(numbers)) == 2000 and (sample.label.numpy() == numbers % 2).all()
    assert np.allclose(np.percentile(numbers, [1, 25, 50, 75, 99]) / count, [0.01, 0.25, 0.5, 0.75, 0.99], atol=0.05)
    assert rows_of([QueueDataset(tmp_path, schema, **options).sample(2000)]) == rows_of([sample])


def test_constant_labels_are_found_and_data_without_labels_has_none(tmp_path):
    path = write(tmp_path / "rows.csv", "a,b,x\n1,0,0.5\n1,1,1.5\n")
    assert QueueDataset(path, Schema(["a", "b"], ["x"])).constant_labels() == {"a": 1}
    assert QueueDataset(path, Schema(dense=["x"])).constant_labels() == {}


def test_a_streamed_sample_leaves_out_held_out_rows(folder):
    rest, held_out = QueueDataset(folder, NUMBERED).split(0.3)
    assert flat([rest.sample(1000)]) == flat(rest) and set(flat([held_out.sample(5)])) < set(flat(held_out))


def test_a_split_is_exact_and_its_held_out_side_unshuffled(tmp_path, kind):
    folder = write_numbered(tmp_path, [700, 300])
    rest, held_out = kind(folder, NUMBERED, batch_size=64).split(0.2)
    kept, held = numbers_of(rest), flat(held_out)
    assert sorted([*itertools.chain(*kept), *held]) == list(range(1000))
    assert 150 < len(held) < 250 and {len(batch) for batch in kept[:-1]} == {64}
    assert held == sorted(held) == flat(held_out) == flat(QueueDataset(folder, NUMBERED).split(0.2)[1])
    assert flat([held_out.head(20)]) == held[:20]
    assert flat(kind(folder, NUMBERED, seed=1).split(0.2)[1]) != held
    assert sorted(itertools.chain(*map(flat, held_out.split(0.5)))) == held


def test_all_sides_of_a_split_load_at_once(folder):
    rest, held_out = InMemoryDataset(folder, NUMBERED).split(0.5)
    rest, more = rest.split(0.5)
    rest.load_into_memory()
    shutil.rmtree(folder)
    assert sorted(flat(held_out) + flat(rest) + flat(more)) == list(range(103))


def test_memory_is_preloaded_sized_and_released(folder):
    data = InMemoryDataset(folder, NUMBERED, batch_size=10)
    data.preload_into_memory()
    data.wait_preload_done()
    write(folder / "part-0", "1 0 1 oops\n")
    next(iter(data)).sparse.ids.zero_()
    assert (data.get_memory_data_size(), flat(data)) == (103, list(range(103)))
    data.local_shuffle()
    assert sorted(shuffled := flat(data)) == list(range(103)) != shuffled
    data.release_memory()
    assert data.get_memory_data_size() == 0
    data.preload_into_memory()
    with pytest.raises(DataError, match="part-0, line 1"):
        data.wait_preload_done()


@pytest.mark.parametrize("format", ["multislot", "libffm"])
def test_slots_shuffle_moves_only_the_named_columns(tmp_path, format):
    data = InMemoryDataset(write(tmp_path / "rows", random_text(format, 0, 50)), schema_for(format), batch_size=8)
    before = rows_of(data)
    data.slots_shuffle(["b", *data.schema.dense_names[:1]])
    after = rows_of(data)
    moved, fixed = (lambda row: repr((row[1][:1], row[2][1]))), (lambda row: (row[0], row[1][1:], row[2][::2]))
    assert list(map(fixed, after)) == list(map(fixed, before))
    assert sorted(map(moved, after)) == sorted(map(moved, before)) and list(map(moved, after)) != list(
        map(moved, before)
    )
    data.slots_shuffle([])
    assert rows_of(data) == before
    with pytest.raises(ConfigError, match="no feature 'label'"):
        data.slots_shuffle(["label"])


def test_batches_know_the_next_ones_and_do_not_keep_them_alive(folder, kind):
    set_lookahead(2)
    try:
        seen = [(batch, list(batch.sparse._upcoming)) for batch in kind(folder, NUMBERED, batch_size=20)]
    finally:
        set_lookahead(LEAST_LOOKAHEAD)
    slots = [batch.sparse for batch, _ in seen]
    assert [upcoming for _, upcoming in seen] == [slots[k + 1 : k + 3] for k in range(6)]
    first, second = slots[0], weakref.ref(slots[1])
    del seen, slots
    gc.collect()
    assert second() is None and not first._upcoming


def test_progress_rises_to_1_and_closing_stops_the_reader(tmp_path, kind):
    data = kind(write_numbered(tmp_path, [3000, 1000]), NUMBERED, batch_size=2)
    assert data.progress() is None
    fractions = [data.progress() for _ in data]
    assert np.allclose(fractions, np.arange(1, 2001) / 2000, atol=0.03) and fractions == sorted(fractions)
    batches = data.batches()
    next(batches)
    batches.close()
    assert (readers(), data.epoch) == ([], 1)


def test_the_fingerprint_follows_what_decides_the_batches(folder, tmp_path):
    def differences(data):
        other = json.loads(json.dumps(data.fingerprint()))
        return {key for key in base if base[key] != other[key]}

    base = QueueDataset(folder, NUMBERED).fingerprint()
    assert differences(QueueDataset(shutil.copytree(folder, tmp_path / "moved"), NUMBERED)) == set()
    assert differences(QueueDataset(folder, NUMBERED, batch_size=3, seed=1)) == {"batch_size", "seed"}
    assert differences(QueueDataset(folder, NUMBERED.replace(positive=["0"])).split(0.1)[0]) == {"schema", "split"}
    write(folder / "part-2", (folder / "part-2").read_text().replace("41", "99"))
    assert differences(QueueDataset(folder, NUMBERED)) == {"content", "checks"}


def test_the_size_in_memory_is_estimated_and_small(tmp_path):
    path, schema = write(tmp_path / "rows", f"1 0{' 1 123456789' * 26}\n" * 30_000), NUMBERED.replace(sparse=["1..26"])
    data = InMemoryDataset(path, schema)
    estimate = data.estimated_bytes()
    tracemalloc.start()
    data.load_into_memory()
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert 30_000 * 26 * 8 < held < 30_000 * 26 * 8 * 1.3
    assert held < estimate < 2 * held


@pytest.mark.parametrize("format", ["multislot", "csv", "parquet"])
def test_ten_times_the_data_streams_in_the_same_memory(tmp_path, format, monkeypatch):
    monkeypatch.setattr(lines, "CHUNK_BYTES", 100_000)

    def usual(rows):
        path, ids = tmp_path / str(rows), np.arange(rows) * 7919
        if format == "parquet":
            pq.write_table(pa.table({"label": ids % 2, "row": ids}), path, row_group_size=50_000)
        else:
            write(path, ("1 0 1 123456789\n" if format == "multislot" else "0,123456789\n") * rows)
        data, held, before = (
            QueueDataset(path, NUMBERED, batch_size=2500, shuffle_buffer=5000),
            [],
            pa.total_allocated_bytes(),
        )
        data.head(1)
        tracemalloc.start()
        held.extend(pa.total_allocated_bytes() - before + tracemalloc.get_traced_memory()[0] for _ in data)
        tracemalloc.stop()
        assert len(held) == rows / 2500
        return np.percentile(held, 80)  # How far the reader gets ahead varies.

    assert usual(1_000_000) < 1.5 * usual(100_000)


def test_a_feature_that_no_row_has_is_named_once(tmp_path, kind, caplog):
    path = write(tmp_path / "rows", "y:1 x:0.5 a:1\n" * 300 + "y:0 rare:3\n")
    data = kind(path, NUMBERED.replace(label="y", dense=["x", "z"], sparse=["a", "rare", "typo"]), batch_size=7)
    assert len(list(data)) == len(list(data))
    assert not list(kind(write(tmp_path / "empty", ""), data.schema))
    assert caplog.messages == [f"No row read from {path} has a value for z, typo; if some should, check the spelling."]


@pytest.mark.parametrize("most_rows", [37, 1000])
def test_chunks_end_with_batches_and_rows_keep_their_lines(tmp_path, monkeypatch, most_rows):
    monkeypatch.setattr(lines, "CHUNK_BYTES", 700)
    monkeypatch.setattr(lines, "CHUNK_ROWS", most_rows)
    monkeypatch.setattr(mmap, "mmap", mapped := mock.Mock(wraps=mmap.mmap))
    for k in range(2):
        write(tmp_path / f"part-{k}", "".join(f"1 0 1 {n}\n\n" for n in range(203)))
    done, ragged = 0, 0
    for piece in QueueDataset(tmp_path, NUMBERED)._source.pieces([0, 1], batch_size=8):
        rows = np.arange(piece.chunk.rows)
        numbers = piece.parse(rows)[0].ids.tolist()
        assert numbers == [(done + row) % 203 for row in rows]
        assert piece.chunk.where(0).endswith(f"line {2 * numbers[0] + 1}")
        done += len(rows)
        ragged += done % 8 != 0 and done % 203 != 0 and len(rows) >= 21
    assert (done, ragged) == (406, 0)
    assert 1 <= mapped.call_count <= 3  # Buffers are reused. tracemalloc does not see them.
