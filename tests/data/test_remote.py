"""Remote storage, where each byte fetched costs time and money."""

import os

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
from data.counting import fetched
from data.rows import NUMBERED, numbers_of, rows_of, write
from processes import run_workers

from oarlock import DataError, QueueDataset, Schema
from oarlock.data.io import remote

JOB = """
    import sys
    from pathlib import Path
    import data.counting
    from oarlock.jobs import jobfile, worker
    from oarlock.jobs.data import inference

    values = {"data": {"train": sys.argv[1], "label": "y", "test": 0.1, "shuffle": False}, "model": {"name": "lr"}}
    job = jobfile.build(values, ["train.epochs=2"], folder=Path(), source="test")
    worker.run_role(inference.name_columns(job), Path("run"))
"""


@pytest.fixture(scope="module")
def table():
    rng = np.random.default_rng(0)
    columns = {f"x{k}": rng.normal(size=40_000) for k in range(28)}
    return pa.table(columns | {"y": columns["x0"] > 0, "user": rng.integers(0, 100, 40_000)})


def test_two_workers_fetch_each_byte_once_in_a_whole_job(tmp_path, table):
    pq.write_table(table, path := tmp_path / "rows.parquet", row_group_size=5000)
    run_workers(JOB, tmp_path, 2, args=[f"counted://{path}"], env={"TMPDIR": tmp_path})
    assert (tmp_path / "run" / "metrics.json").exists()
    assert 1 <= fetched(path) / path.stat().st_size <= 1.2
    assert not any(tmp_path.glob("oarlock-remote-*/*"))


@pytest.mark.parametrize("save", [pq.write_table, pyarrow.csv.write_csv])
def test_a_pass_fetches_no_more_than_the_file_even_with_no_cache(tmp_path, table, save, monkeypatch):
    monkeypatch.setattr(remote, "_cache", lambda: None)
    save(table, path := tmp_path / "rows")
    schema = Schema("y", ["x0..x27"], ["user"])
    assert rows_of(QueueDataset(f"counted://{path}", schema)) == rows_of(QueueDataset(path, schema))
    assert fetched(path) <= 1.2 * path.stat().st_size


def test_a_listing_and_a_file_that_is_written_anew_are_never_stale(tmp_path):
    write(tmp_path / "part-0", "1 0 1 1\n")
    assert numbers_of(QueueDataset(f"counted://{tmp_path}", NUMBERED)) == [[1]]
    os.utime(write(tmp_path / "part-0", "1 0 1 2\n"), (1, 1))
    write(tmp_path / "part-1", "1 0 1 3\n")
    for files in (tmp_path, tmp_path / "part-*"):
        assert numbers_of(QueueDataset(f"counted://{files}", NUMBERED)) == [[2, 3]]


def test_a_file_that_shrinks_is_an_error(tmp_path):
    data = QueueDataset(f"counted://{write(tmp_path / 'rows', '1 0 1 1 ' * 9)}", NUMBERED)
    write(tmp_path / "rows", "1 0 1 1\n")
    with pytest.raises(DataError, match="had 72 bytes when it was listed"):
        list(data)
