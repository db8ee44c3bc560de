import bz2
import datetime
import gzip
import io
import lzma
import uuid
import zipfile

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from data.rows import NUMBERED, hashed, numbers_of, random_text, read, rows_of, schema_for, write

from oarlock import ConfigError, DataError, QueueDataset, Schema
from oarlock.data import infer_schema


@pytest.mark.parametrize("format", ["multislot", "slot", "slot_reversed", "libsvm", "libffm", "csv"])
def test_the_format_is_guessed(tmp_path, format):
    write(tmp_path / "part-0", "\n")
    write(tmp_path / "part-1", random_text(format, 0, 20))
    assert QueueDataset(tmp_path, schema_for(format)).format == format


def test_numbered_slots_are_told_from_reversed_ones(tmp_path):
    schema, expected = Schema("1", sparse=["2..3"]), [(1, [], [[7, 1], []]), (0, [], [[], [3]])]
    assert read(tmp_path / "rows", "1:1 7:2 1:2\n0:1 3:3\n", schema) == expected
    assert read(tmp_path / "rows", "1:1 2:7 2:1\n1:0 3:3\n", schema) == expected


EVERY_ROLE = {
    "multislot": "1 r:1 1 1 1 0 1 2.5 1 5 2 8 9 1 x 1 8\n1 ré 1 0 1 1 1 0 1 6 0 1 x 1 9\n1 r3 1 0 1 0 1 1 1 5 0 0 0\n",
    "slot": "id:r:1 y:1 z:0 w:2.5 user:5 seen:8 seen:9 item:8\nitem:9 id:ré y:0 z:1 w:0 user:6\n"
    "id:r3 y:0 z:0 w:1 user:5",
    "csv": "id,y,z,w,user,seen,junk,item\nr:1,1,0,2.5,5,8|9,x,8\nré,0,1,0,6,,x,9\nr3,0,0,1,5,,,\n",
}


@pytest.mark.parametrize("format", [*EVERY_ROLE, "parquet"])
def test_every_role_of_a_column(tmp_path, format):
    columns = ["id", "y", "z", "w", "user", "seen", "junk", "item"]
    roles = {"weight": "w", "group": "user", "keep": ["id", "user"], "ignore": ["junk"], "shared": [["item", "seen"]]}
    schema = Schema(["y", "z"], sparse=["item", "seen", "user"], columns=columns, list_separator="|", **roles)
    if format == "parquet":
        values = [["r:1", "ré", "r3"], [True, False, False], [0, 1, 0], [2.5, 0, 1], [5, 6, 5], [[8, 9], [], None]]
        pq.write_table(pa.table([*values, [{"a": 1}] * 3, ["8", "9", None]], columns), tmp_path / "rows")
    else:
        write(tmp_path / "rows", EVERY_ROLE[format])
    [batch] = QueueDataset(tmp_path / "rows", schema)

    def ids(space, *numbers):
        return [hashed(space, str(n)) if format in ("csv", "parquet") else n for n in numbers]

    assert rows_of([batch]) == [
        ([1, 0], [], [ids("item", 8), ids("item", 8, 9), ids("user", 5)]),
        ([0, 1], [], [ids("item", 9), [], ids("user", 6)]),
        ([0, 0], [], [[], [], ids("user", 5)]),
    ]
    assert batch.weight.tolist() == [2.5, 0, 1]
    assert batch.group[0] == batch.group[2] != batch.group[1]
    assert (batch["id"].tolist(), batch["user"].tolist()) == (["r:1", "ré", "r3"], ["5", "6", "5"])


def test_a_multislot_line_may_begin_with_an_instance_id(tmp_path):
    path = write(tmp_path / "rows", "1 req-a 1 1 1 7\n1 req-b 1 0 1 0\n")
    assert rows_of(QueueDataset(path, NUMBERED)) == [(1, [], [[7]]), (0, [], [[0]])]
    [batch] = QueueDataset(path, NUMBERED.replace(keep=["request"]))
    assert batch["request"].tolist() == ["req-a", "req-b"]


def test_a_slot_that_the_schema_forgot_does_not_pass_for_an_instance_id(tmp_path):
    with pytest.raises(DataError, match="line 1, column 'row': expected the end of the line"):
        read(tmp_path / "rows", "1 1 1 0 1 7\n1 0 1 1 1 8\n", NUMBERED)


def test_libsvm_has_one_slot_or_named_fields(tmp_path):
    path, text = tmp_path / "rows", "# from scikit-learn\n1 qid:4 3:1 10:0.5 # a note\n-1 qid:4 4:2 11:1\n"
    assert read(path, text, Schema("y")) == [(1, [], [[(3, 1), (10, 0.5)]]), (0, [], [[(4, 2), (11, 1)]])]
    assert read(path, text, Schema("y", sparse=["user", "item"]))[0] == (1, [], [[(3, 1)], [(10, 0.5)]])
    assert read(path, text, Schema("y", ["10"], ["rest"], ignore=["11"])) == [
        (1, [0.5], [[(3, 1)]]),
        (0, [0], [[(4, 2)]]),
    ]
    [batch] = QueueDataset(write(path, "1 0.25 qid:4 3:1\n"), Schema("y", weight="w", group="qid", keep=["qid"]))
    assert (batch.weight.tolist(), batch["qid"].tolist(), len(batch.group)) == ([0.25], ["4"], 1)


def test_libffm_fields_go_by_number_or_by_order(tmp_path):
    path, text = tmp_path / "rows", "1\t2:10:0.5 0:3:1 1:9:7\n"
    assert read(path, text, Schema("y", ["1"], ["2"])) == [(1, [7], [[(10, 0.5)]])]
    schema = Schema("y", ["price"], ["item", "user"], columns=["y", "user", "price", "item"])
    assert read(path, text, schema) == [(1, [7], [[(10, 0.5)], [(3, 1)]])]


@pytest.mark.parametrize(
    ("format", "labelled", "bare"),
    [
        ("multislot", "1 ? 1 2 1 7\n", "1 7\n"),
        ("multislot", "1 req-1 1 0 1 2 1 7\n", "1 req-1 1 7\n"),
        ("slot", "y:? w:2 a:7\n", "a:7\n"),
        ("libsvm", "5 2 7:1\n", "7:1\n"),
        ("libffm", "0 2 0:7:1\n", "0:7:1\n"),
        ("csv", "a,w,y\n7,2,\n", "a\n7\n"),
        ("csv", "?,2,7\n", "7\n"),
    ],
)
def test_scoring_needs_no_label(tmp_path, format, labelled, bare):
    schema = Schema("y", sparse=["a"], weight="w", columns=["y", "w", "a"])
    [full] = QueueDataset(write(tmp_path / "full", labelled), schema, format=format, labels="optional")
    [batch] = QueueDataset(write(tmp_path / "bare", bare), schema, format=format, labels="optional")
    assert (len(full.label), full.weight.tolist(), batch.label, batch.weight) == (1, [2], None, None)
    assert batch.sparse.ids.tolist() == full.sparse.ids.tolist() != []
    with pytest.raises(DataError):
        list(QueueDataset(tmp_path / "bare", schema, format=format))


@pytest.mark.parametrize("rows", [3, 1500])
def test_parquet_types_give_the_ids_of_their_text(tmp_path, rows):
    when = datetime.datetime(2013, 1, 1, 5)
    columns = {
        "int": (pa.array([7, None, -(2**63)]), [["7"], [], [str(-(2**63))]]),
        "uint": (pa.array([2**64 - 1, 0, 1], pa.uint64()), [[str(2**64 - 1)], ["0"], ["1"]]),
        "float": (pa.array([7.0, None, 0.1], pa.float32()), [["7"], [], ["0.1"]]),
        "text": (pa.array([" 7.0", "007", ""], pa.large_string()), [["7"], ["007"], []]),
        "dict": (pa.array(["é", None, "é"]).dictionary_encode(), [["é"], [], ["é"]]),
        "bool": (pa.array([True, None, False]), [["true"], [], ["false"]]),
        "time": (pa.array([when, None, when], pa.timestamp("ns")), [[str(when)], [], [str(when)]]),
        "ints": (pa.array([[1, None, 2], None, []]), [["1", "2"], [], []]),
        "texts": (pa.array([[], ["a", "b"], ["c"]]), [[], ["a", "b"], ["c"]]),
        "void": (pa.nulls(3), [[], [], []]),
    }
    numbers = {"y": ["no", "yes", "no"], "x": [1, None, 3], "v": [[0.5, 1], None, [2, 3]], "s": ["1.5", "NA", None]}
    table = pa.table({name: array for name, (array, _) in columns.items()} | numbers).take([0, 1, 2] * (rows // 3))
    pq.write_table(table, tmp_path / "rows", row_group_size=1200)
    dense = [[1, 0.5, 1, 1.5], [None] * 4, [3, 2, 3, None]]
    expected = [
        (k % 2, dense[k], [[hashed(name, text) for text in texts[k]] for name, (_, texts) in columns.items()])
        for k in range(3)
    ]
    data = QueueDataset(tmp_path / "rows", Schema("Y", ["x", "v[2]", "s"], list(columns)), batch_size=1100)
    assert rows_of(data) == expected * (rows // 3)


def zipped(data, names=("rows.txt", "__MACOSX/._rows.txt")):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name in names:
            archive.writestr(name, data)
    return buffer.getvalue()


def zstd(data):
    return pa.compress(data, "zstd", asbytes=True)


@pytest.mark.parametrize("compress", [gzip.compress, zstd, zipped, bz2.compress, lzma.compress])
def test_compressed_files_are_read_whole_or_refused(tmp_path, compress):
    text = random_text("multislot", 0, 1000).encode()
    packed = compress(text)
    assert read(tmp_path / "packed", packed) == read(tmp_path / "plain", text)
    with pytest.raises(DataError, match=r"packed.*cut off or damaged"):
        read(tmp_path / "packed", packed[:-200], max_bad_rows=10)


@pytest.mark.parametrize("compress", [gzip.compress, zstd])
def test_concatenated_members_are_all_read(tmp_path, compress):
    assert len(read(tmp_path / "rows", compress(b"1 0 1 1\n") + compress(b"1 0 1 2\n"), NUMBERED)) == 2


def test_a_zip_of_two_files_is_refused(tmp_path):
    with pytest.raises(DataError, match="zip of one file, found 2"):
        read(tmp_path / "rows", zipped(b"1 0 1 1\n", ("a", "b")))


@pytest.mark.parametrize("scheme", ["", "file://", "memory://"])
def test_folders_globs_and_urls(tmp_path, scheme):
    root = f"{scheme}{tmp_path}"
    names = ["day=1/part-0", "day=1/part-1", "day=2/part-0", "_SUCCESS", ".hidden", "day=1/part-0.crc", "_temporary/p"]
    for k, name in enumerate(names):
        with fsspec.open(f"{root}/{name}", "wb", auto_mkdir=True) as file:
            file.write(gzip.compress(f"1 0 1 {k}\n".encode()))
    assert numbers_of(QueueDataset(f"{root}/_temp*/*", NUMBERED)) == [[6]]
    for files in (
        root,
        f"{root}/*",
        f"{root}/*/p*",
        f"{root}/**",
        f"{root}/day*/part*",
        [f"{root}/day=2", f"{root}/day=1", f"{root}/day=1/part-1"],
    ):
        assert numbers_of(QueueDataset(files, NUMBERED)) == [[0, 1, 2]]
    assert numbers_of(QueueDataset(root, NUMBERED, pipe_command="cat")) == [[0, 1, 2]]
    with fsspec.open(f"{root}/table", "wb") as file:
        pq.write_table(pa.table({"label": [1], "row": [5]}), file)
    assert rows_of(QueueDataset(f"{root}/table", NUMBERED)) == [(1, [], [[hashed("row", "5")]])]
    with pytest.raises(DataError, match="nowhere: there is no such file"):
        QueueDataset(f"{root}/nowhere", NUMBERED)


def test_links_repeat_no_rows(tmp_path):
    write(tmp_path / "_data" / "day1" / "part", "1 0 1 1\n")
    write(tmp_path / "elsewhere" / "part", "1 0 1 2\n")
    root = tmp_path / "_data"
    for link, target in {"current": "day1", "day1/up": "..", "day2": "../elsewhere", "last": "day2/part"}.items():
        (root / link).symlink_to(target)
    for files in (root, f"{root}/*/part", [root / "day1", root / "day2", root / "current"]):
        assert numbers_of(QueueDataset(files, NUMBERED)) == [[1, 2]]


def test_parquet_of_unusual_types(tmp_path):
    key, path = uuid.UUID(int=7), tmp_path / "rows"
    columns = {
        "label": [0, 1],
        "key": pa.array([key.bytes, None], pa.uuid()),
        "json": pa.array(["{}", "[]"], pa.json_()),
        "day": pa.array([0, 2**31 - 1], pa.date32()),
        "time": pa.array([0, 2**63 - 1], pa.timestamp("us")),
        "local": pa.array([0, 1], pa.timestamp("ms", "Nowhere/Land")),
        "v": pa.FixedShapeTensorArray.from_numpy_ndarray(np.array([[0.5, 1], [2, 3]])),
    }
    pq.write_table(pa.table(columns), path)
    schema = infer_schema(path, "label").schema
    assert (schema.sparse, schema.dense, schema.ignore) == (["key", "json", "day", "time"], ["v[2]"], ["local"])
    first, second = rows_of(QueueDataset(path, schema))
    texts = str(key), "{}", "1970-01-01", "1970-01-01"
    assert first == (0, [0.5, 1], [[hashed(*pair)] for pair in zip(schema.sparse, texts, strict=True)])
    assert list(map(len, second[2])) == [0, 1, 1, 1]
    with pytest.raises(DataError, match=r"column 'local': expected numbers or text, found timestamp"):
        list(QueueDataset(path, Schema("label", sparse=["local"])))


def test_unknown_settings_are_refused(tmp_path):
    path = write(tmp_path / "rows", "1 0 1 1\n")
    for options in ({"format": "tsv"}, {"batch_size": 0}, {"split_by": "lines"}, {"max_bad_rows": -1}):
        with pytest.raises(ConfigError, match=next(iter(options))):
            QueueDataset(path, NUMBERED, **options)
    with pytest.raises(ConfigError, match="names no features"):
        list(QueueDataset(path, Schema("label")))
    with pytest.raises(ConfigError, match="nothing says where w would be"):
        list(QueueDataset(path, NUMBERED.replace(weight="w")))
