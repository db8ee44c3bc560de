"""Tables as warehouses keep them: in partitions, under a log, and with columns that come and go."""

import bz2
import datetime
import decimal
import gzip
import json
import sys
from unittest import mock

import deltalake
import fsspec
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq
import pytest
from data.rows import hashed, rows_of, write

from oarlock import ConfigError, DataError, QueueDataset, Schema, hash_ids
from oarlock.data import from_columns, infer_schema
from oarlock.data.io.files import find_files
from oarlock.data.io.fingerprint import changed_checks

SCHEMA = Schema("y", ["x"], ["city", "day"])
CITIES = ["Oslo", "São Paulo", "a/b=c%20", None, "007"]
TABLE = pa.table(
    {
        "y": [k % 2 for k in range(40)],
        "x": [k + 0.5 for k in range(40)],
        "city": [CITIES[k % 5] for k in range(40)],
        "day": [datetime.date(2025, 1, 1 + k % 3) for k in range(40)],
    }
)


def expected(table):
    def ids(row, name):
        return [] if row[name] is None else [hashed(name, str(row[name]))]

    return sorted((row["y"], [row["x"]], [ids(row, "city"), ids(row, "day")]) for row in table.to_pylist())


def found(files, schema=SCHEMA, **options):
    return sorted(rows_of(QueueDataset(files, schema, **options)))


WRITERS = {
    "pyarrow": lambda root, keys: pq.write_to_dataset(TABLE, root, keys),
    "polars": lambda root, keys: pl.from_arrow(TABLE).write_parquet(root, partition_by=keys),
    "csv": lambda root, keys: ds.write_dataset(
        TABLE, root, format="csv", partitioning=keys, partitioning_flavor="hive"
    ),
    "delta": lambda root, keys: deltalake.write_deltalake(root, TABLE, partition_by=keys),
}


@pytest.mark.parametrize("keys", [["city", "day"], ["y"]])
@pytest.mark.parametrize("writer", WRITERS)
def test_partition_keys_are_columns(tmp_path, writer, keys):
    root = tmp_path / "run=3" / "table"
    WRITERS[writer](root, keys)
    assert found(root) == expected(TABLE)
    schema = infer_schema(root, "y").schema
    assert (schema.dense, sorted(schema.sparse)) == (["x"], ["city", "day"])
    assert found(root, schema.replace(sparse=SCHEMA.sparse)) == expected(TABLE)


def test_one_partition_keeps_its_key_and_a_run_sees_it_change(tmp_path):
    pq.write_to_dataset(TABLE, tmp_path, ["city"])
    assert found(tmp_path / "city=Oslo") == expected(TABLE.filter(ds.field("city") == "Oslo"))
    before = QueueDataset(tmp_path / "city=Oslo", SCHEMA).fingerprint()
    (tmp_path / "city=Oslo").rename(tmp_path / "city=Bern")
    assert changed_checks(before, QueueDataset(tmp_path / "city=Bern", SCHEMA).fingerprint())


def test_hives_own_text_files_have_no_header(tmp_path):
    write(tmp_path / "city=Oslo" / "000000_0", "1\x010.5\x012025-01-01\n0\x01\\N\x012025-01-02\n")
    assert rows_of(QueueDataset(tmp_path, SCHEMA)) == [
        (1, [0.5], [[hashed("city", "Oslo")], [hashed("day", "2025-01-01")]]),
        (0, [None], [[hashed("city", "Oslo")], [hashed("day", "2025-01-02")]]),
    ]


def changed_delta(root):
    deltalake.write_deltalake(root, TABLE.slice(0, 10), partition_by=["city"])
    deltalake.write_deltalake(root, TABLE, mode="overwrite")
    table = deltalake.DeltaTable(root)
    table.delete("x < 7")
    table.create_checkpoint()
    table.update(predicate="x > 30", new_values={"y": 1})
    return table.to_pyarrow_table(engine="datafusion").cast(TABLE.schema)


@pytest.mark.parametrize("scheme", ["", "memory://"])
def test_a_delta_table_gives_its_current_rows(tmp_path, scheme):
    current = changed_delta(tmp_path / "table")
    assert len(current) == 33 < sum(pq.read_metadata(path).num_rows for path in tmp_path.glob("table/city*/*"))
    if scheme:
        fsspec.filesystem("memory").put(str(tmp_path), str(tmp_path), recursive=True)
    for files in ("table", "table/*/*.parquet"):
        assert found(f"{scheme}{tmp_path}/{files}") == expected(current)
    assert found(f"{scheme}{tmp_path}/table/city=Oslo") == expected(current.filter(ds.field("city") == "Oslo"))


def test_a_delta_table_is_known_through_a_link_and_under_the_name_of_a_partition(tmp_path):
    current = changed_delta(tmp_path / "version=2")
    (tmp_path / "train").symlink_to(tmp_path / "version=2" / "city=Oslo")
    assert found(tmp_path / "train") == expected(current.filter(ds.field("city") == "Oslo"))
    fsspec.filesystem("memory").put(str(tmp_path / "version=2"), f"{tmp_path}/version=2", recursive=True)
    assert found(f"memory://{tmp_path}/version=2") == expected(current)


def test_a_remote_delta_table_is_known_among_many_plain_partitions(tmp_path):
    current = changed_delta(tmp_path / "day=9")
    for day in range(6):
        (tmp_path / f"day={day}").mkdir()
        pq.write_table(current.slice(0, 0), tmp_path / f"day={day}" / "empty.parquet")
    fsspec.filesystem("memory").put(str(tmp_path), str(tmp_path), recursive=True)
    assert found(f"memory://{tmp_path}") == expected(current)


def test_a_delta_table_is_never_read_without_its_log(tmp_path, monkeypatch):
    changed_delta(tmp_path)
    lost = deltalake.DeltaTable(tmp_path).file_uris(file_pruning_predicate="city = 'Oslo'")[0]
    fsspec.filesystem("file").rm(lost)
    with pytest.raises(DataError, match="which is not in its folder"):
        found(tmp_path)
    monkeypatch.setitem(sys.modules, "deltalake", None)
    with pytest.raises(ConfigError, match=r"Delta Lake table.*pip install 'oarlock\[delta\]'"):
        found(tmp_path)


def test_rows_that_a_deletion_vector_marks_are_gone(tmp_path):
    """deltalake writes none, so this one is written into the log by hand. It marks rows 3, 4, 7, 11, 18 and 29."""
    deltalake.write_deltalake(tmp_path, TABLE)
    log = map(json.loads, (tmp_path / "_delta_log" / f"{0:020}.json").read_text().splitlines())
    [add] = [action["add"] for action in log if "add" in action]
    inline = "^Bg9^0rr910000000000iXQKl0rr91000f55c8Xg0@@D72lkbi5=-{L"
    vector = {"storageType": "i", "pathOrInlineDv": inline, "sizeInBytes": 44, "cardinality": 6}
    features = {"readerFeatures": ["deletionVectors"], "writerFeatures": ["deletionVectors"]}
    actions = [
        {"protocol": {"minReaderVersion": 3, "minWriterVersion": 7} | features},
        {"remove": {"path": add["path"], "dataChange": True}},
        {"add": add | {"deletionVector": vector}},
    ]
    write(tmp_path / "_delta_log" / f"{1:020}.json", "\n".join(map(json.dumps, actions)))
    assert found(tmp_path) == expected(TABLE.take([k for k in range(40) if k not in (3, 4, 7, 11, 18, 29)]))


def test_a_delta_table_may_store_its_columns_under_other_names(tmp_path):
    mapping = {"delta.columnMapping.mode": "name"}
    deltalake.write_deltalake(tmp_path, TABLE, partition_by=["day"], configuration=mapping)
    assert "x" not in pq.read_schema(next(tmp_path.glob("[!_]*/**/*.parquet"))).names
    assert found(tmp_path) == expected(TABLE)


OTHER_LAKES = [("Iceberg", "metadata/v1.metadata.json"), ("Hudi", ".hoodie/hoodie.properties")]


@pytest.mark.parametrize(("kind", "mark"), OTHER_LAKES)
def test_other_lakes_are_refused_by_name(tmp_path, kind, mark):
    pq.write_to_dataset(TABLE, tmp_path / "data", ["day"])
    write(tmp_path / mark, "{}")
    for files in (tmp_path, tmp_path / "data", f"{tmp_path}/data/*/*.parquet"):
        with pytest.raises(DataError, match=f"is an Apache {kind} table"):
            found(files)


@pytest.mark.parametrize(("kind", "mark"), OTHER_LAKES)
@pytest.mark.parametrize("files", ["", "/*/*.parquet"])
def test_other_remote_lakes_are_refused_among_many_plain_partitions(tmp_path, kind, mark, files):
    for part in range(10):
        pq.write_to_dataset(TABLE, tmp_path / f"part={part}")
    write(tmp_path / "part=9" / mark, "{}")
    fsspec.filesystem("memory").put(str(tmp_path), str(tmp_path), recursive=True)
    with pytest.raises(DataError, match=f"part=9: is an Apache {kind} table"):
        find_files(f"memory://{tmp_path}{files}")


def test_looking_for_remote_tables_takes_no_request_for_each_partition(tmp_path, monkeypatch):
    memory = fsspec.filesystem("memory")
    requests = mock.Mock()
    for method in ("info", "ls", "find"):
        getattr(requests, method).side_effect = getattr(memory, method)
        monkeypatch.setattr(memory, method, getattr(requests, method))

    def count_requests(partitions):
        for part in range(partitions):
            memory.pipe_file(f"{tmp_path}/part={part}/rows.parquet", b"rows")
        requests.reset_mock()
        assert len(find_files(f"memory://{tmp_path}")) == partitions
        return len(requests.mock_calls)

    assert count_requests(10) == count_requests(50) > 0


def save(frame, path):
    if path.suffix == ".jsonl":
        frame.to_json(path, orient="records", lines=True)
    else:
        getattr(frame, f"to_{path.suffix[1:]}")(path, index=False)


@pytest.mark.parametrize("format", ["csv", "parquet", "jsonl"])
def test_files_may_differ_in_their_columns(tmp_path, format):
    frames = [
        pd.DataFrame({"y": [0, 1], "user": [7, 8], "old": [0.5, 1.5]}),
        pd.DataFrame({"user": ["7", "u9"], "y": [1, 0], "old": [None, None], "coupon": [None, None]}),
        pd.DataFrame({"Coupon": ["A", None], "user": [7.0, None], "y": [True, False]}),
    ]
    for day, frame in enumerate(frames):
        save(frame, tmp_path / f"day{day}.{format}")
    schema = infer_schema(tmp_path, "y").schema
    assert (schema.dense, schema.sparse, schema.optional) == (["old"], ["user", "coupon"], ["old", "coupon"])
    users = [[hashed("user", text)] for text in ("7", "8", "7", "u9", "7")] + [[]]
    coupons = [[], [], [], [], [hashed("coupon", "A")], []]
    dense = [[0.5], [1.5]] + [[None]] * 4
    rows = list(zip([0, 1, 1, 0, 1, 0], dense, map(list, zip(users, coupons, strict=True)), strict=True))
    assert rows_of(QueueDataset(tmp_path, schema.replace(optional=[]))) == rows
    assert rows_of(QueueDataset(tmp_path / f"day0.{format}", schema)) == rows[:2]
    assert rows_of([from_columns(schema, frames[0], format)]) == rows[:2]
    with pytest.raises(DataError, match="there is no column 'cupon'"):
        list(QueueDataset(tmp_path, Schema("y", sparse=["user", "cupon"])))
    save(frames[0].drop(columns="y"), tmp_path / f"day3.{format}")
    with pytest.raises(DataError, match=r"day3.*'y'"):
        list(QueueDataset(tmp_path, schema))


NOON = datetime.datetime(2025, 1, 22, 12, tzinfo=datetime.UTC)
TYPED_IDS = {
    "binary": pa.array([bytes([k, 255 - k]) + b"| " for k in range(40)]),
    "fixed binary": pa.array([bytes([0] * 15 + [k]) for k in range(40)], pa.binary(16)),
    "decimal": pa.array([decimal.Decimal(10**30 + k) for k in range(40)], pa.decimal128(38, 0)),
    "decimal with a scale": pa.array([decimal.Decimal(k * 50) / 100 for k in range(40)], pa.decimal128(38, 18)),
    "zoned": pa.array([NOON + datetime.timedelta(hours=k) for k in range(40)], pa.timestamp("us", "Asia/Shanghai")),
    "nanoseconds": pa.array([1737547200 * 10**9 + k for k in range(40)], pa.timestamp("ns", "UTC")),
}


@pytest.mark.parametrize("kind", TYPED_IDS)
def test_a_typed_value_has_one_id_in_a_file_and_in_python(tmp_path, kind):
    table = pa.table({"y": [0, 1] * 40, "key": pa.concat_arrays([TYPED_IDS[kind]] * 2)})
    pq.write_table(table, tmp_path / "rows")
    schema = infer_schema(tmp_path / "rows", "y", sparse=["key"]).schema
    [batch] = QueueDataset(tmp_path / "rows", schema.replace(keep=["key"]))
    ids = batch.sparse.ids.tolist()
    assert len(set(ids)) == 40 and ids[:40] == ids[40:]
    for columns in (table, table.to_pydict(), table.to_pandas(), pl.from_arrow(table)):
        assert from_columns(schema, columns, "parquet").sparse.ids.tolist() == ids
    if "binary" in kind:
        assert hash_ids("key", batch["key"]).tolist() == ids
    if kind == "zoned":
        assert hash_ids("key", table["key"].cast(pa.timestamp("us", "America/Lima"))).tolist() == ids


@pytest.mark.parametrize("format", ["parquet", "jsonl", "frame"])
def test_the_fields_of_structs_are_columns(tmp_path, format):
    records = [
        {"y": 1, "user": {"id": "ann", "home": {"size": 1.5}}, "seen": [{"item": "a"}, {"item": "b"}]},
        {"y": 0, "user": None, "seen": None},
        {"y": 0, "user": {"id": "bo", "home": None}, "seen": [{"item": "b"}]},
    ]
    source = pd.DataFrame(records) if format == "frame" else tmp_path / f"rows.{format}"
    if format != "frame":
        save(pd.DataFrame(records), source)
    schema = infer_schema(source, "y").schema
    assert (schema.dense, schema.sparse) == (["user.home.size"], ["user.id", "seen.item"])
    a, b = (hashed("seen.item", item) for item in "ab")
    rows = [(1, [1.5], [[hashed("user.id", "ann")], [a, b]]), (0, [None], [[], []])]
    rows.append((0, [None], [[hashed("user.id", "bo")], [b]]))
    assert rows_of(QueueDataset(source, schema)) == rows
    for columns in (pa.Table.from_pylist(records), pd.DataFrame(records)):
        assert rows_of([from_columns(schema, columns, "parquet")]) == rows


def test_sparks_empty_parts_and_markers_are_no_rows(tmp_path):
    write(tmp_path / "part-0.csv.bz2", bz2.compress(b""))
    write(tmp_path / "part-1.csv.gz", gzip.compress(b"y,x,city,day\n"))
    write(tmp_path / "part-2.csv.bz2", bz2.compress(b"y,x,city,day\n1,0.5,Oslo,a\n0,1.5,Oslo,b\n"))
    write(tmp_path / "part-3.csv", "")
    write(tmp_path / "_SUCCESS", "")
    assert infer_schema(tmp_path, "y").schema == SCHEMA and len(found(tmp_path)) == 2
    write(tmp_path / "part-4.csv.snappy", pa.compress(b"y,x,city,day\n", "snappy", asbytes=True))
    with pytest.raises(DataError, match=r"part-4.csv.snappy: is compressed with Snappy"):
        found(tmp_path)
