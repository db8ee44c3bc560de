"""Storage that fails now and then gives the same rows. Storage that goes on failing is not blamed on the file."""

import errno
import gzip
import io
import itertools
import os
import zipfile

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
from data import counting
from data.rows import hashed, write

from oarlock import DataError, PeerError, QueueDataset, Schema
from oarlock.data.io import remote, reopening

SCHEMA = Schema("y", sparse=["row"])
IDS = np.random.default_rng(0).integers(0, 2**62, 60_000)


def stored(kind):
    table = pa.table({"y": IDS % 2, "row": IDS})
    sink = io.BytesIO()
    if kind == "parquet":
        pq.write_table(table, sink, use_dictionary=False, data_page_size=1 << 14)
        return sink.getvalue()
    pyarrow.csv.write_csv(table, sink)
    if kind == "zip":
        with zipfile.ZipFile(packed := io.BytesIO(), "w") as archive:
            archive.writestr("rows.csv", sink.getvalue())
        return packed.getvalue()
    pack = {"csv": bytes, "gz": gzip.compress, "zstd": lambda text: pa.compress(text, "zstd", asbytes=True)}
    return pack[kind](sink.getvalue())


def ids_in(path, **options):
    return np.concatenate([batch.sparse.ids for batch in QueueDataset(path, SCHEMA, batch_size=4096, **options)])


@pytest.fixture
def storage(monkeypatch):
    """Reads fail where `storage.fails(offset)` says so, locally and at counted:// alike."""

    class Storage:
        faults = 0
        numbers = itertools.cycle([errno.EIO, errno.ESTALE, errno.ECONNRESET, errno.ETIMEDOUT])

        def fails(self, offset):
            return False

        def read(self, offset):
            if self.fails(offset):
                self.faults += 1
                raise OSError(number := next(self.numbers), os.strerror(number))

    class Failing(io.FileIO):
        def read(self, size=-1):
            storage.read(self.tell())
            return super().read(size)

        def readinto(self, buffer):
            storage.read(self.tell())
            return super().readinto(buffer)

    def fetch(file, start, end):
        storage.read(start)
        return fetch_range(file, start, end)

    storage = Storage()
    fetch_range = counting.CountedFile._fetch_range
    monkeypatch.setattr(reopening, "FileIO", Failing)
    monkeypatch.setattr(pa, "OSFile", Failing)
    monkeypatch.setattr(counting.CountedFile, "_fetch_range", fetch)
    monkeypatch.setattr(remote, "_cache", lambda: None)
    monkeypatch.setenv("OARLOCK_TIMEOUT", "2")
    return storage


@pytest.mark.parametrize("scheme", ["", "counted://"])
@pytest.mark.parametrize("kind", ["csv", "gz", "zstd", "zip", "parquet"])
def test_faults_that_pass_lose_no_row_and_lasting_ones_ask_for_another_run(tmp_path, storage, scheme, kind):
    path = f"{scheme}{write(tmp_path / 'rows', stored(kind))}"
    seen = set()

    def once_in_each_stretch(offset):
        is_new = offset >> 17 not in seen
        seen.add(offset >> 17)
        return is_new

    data = QueueDataset(path, SCHEMA, batch_size=4096)
    expected = [hashed("row", str(number)) for number in IDS]
    storage.fails = once_in_each_stretch
    assert np.concatenate([batch.sparse.ids for batch in data]).view(np.uint64).tolist() == expected
    assert storage.faults
    storage.fails = lambda offset: offset > 200_000 or bool(scheme)
    with pytest.raises(PeerError, match=r"cannot read .*rows, after trying for 0.2 s"):
        ids_in(path)


def test_a_file_that_is_replaced_under_a_stale_handle_is_not_read_on(tmp_path, storage):
    path = write(tmp_path / "rows", b"a" * 100)
    with reopening.ReopeningFile(str(path), "rows") as file:
        assert file.read(10) == b"a" * 10
        write(tmp_path / "new", b"b" * 101).replace(path)
        storage.fails = lambda offset: not storage.faults
        with pytest.raises(DataError, match="rows: was replaced while it was being read"):
            file.read(10)


def test_a_listing_is_tried_again_but_a_missing_file_is_not(tmp_path, monkeypatch):
    answers = [ConnectionResetError(), TimeoutError()]
    ls = counting.Counted.ls

    def failing(*arguments, **options):
        if answers:
            raise answers.pop()
        return ls(*arguments, **options)

    monkeypatch.setattr(counting.Counted, "ls", failing)
    write(tmp_path / "rows", stored("csv"))
    assert len(ids_in(f"counted://{tmp_path}/rows")) == len(IDS) and not answers
    with pytest.raises(DataError, match="no such file"):
        ids_in(f"counted://{tmp_path}/none")


def test_a_filter_that_meets_a_fault_of_the_storage_asks_for_another_run(tmp_path):
    with pytest.raises(PeerError, match="Stale file handle"):
        ids_in(write(tmp_path / "rows", "y,row\n"), pipe_command="echo 'cat: -: Stale file handle' >&2; exit 1")
