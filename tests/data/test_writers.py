"""What a library writes is read as that library reads it."""

import csv
import json
import random
import uuid

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.csv
import pyarrow.feather
import pyarrow.orc
import pytest
import xgboost
from data.rows import hashed, read, rows_of, single, write
from sklearn.datasets import dump_svmlight_file, load_svmlight_file

from oarlock import ConfigError, DataError, InMemoryDataset, QueueDataset, Schema, hash_ids
from oarlock.data import infer_schema
from oarlock.data.formats import dialect

WORDS = ["Oslo", "a,b", 'say "hi"', "two\nlines", "北京", "😀", "a\\b/c", "semi;colon", "tab\there", "007", None]
SCHEMA = Schema("y", ["x"], ["word", "user"])


@pytest.fixture(scope="module")
def frame():
    rng = random.Random(0)
    return pd.DataFrame(
        {
            "y": [rng.random() < 0.3 for _ in range(300)],
            "x": [rng.choice([None, 1e-05, -2.5, 3e20, rng.randrange(99) / 8]) for _ in range(300)],
            "word": [rng.choice(WORDS) for _ in range(300)],
            "user": np.array([2**64 - 1 - rng.randrange(20) for _ in range(300)], np.uint64),
        }
    )


def expected(frame):
    return [
        (y, [single(x)], [[] if pd.isna(word) else [hashed("word", word)], [hashed("user", str(user))]])
        for y, x, word, user in frame.itertuples(index=False)
    ]


WRITERS = {
    "pandas.csv": lambda frame, path: frame.to_csv(path, index=False),
    "with its index.csv": lambda frame, path: frame.to_csv(path),
    "without a name for the index.csv": lambda frame, path: frame.to_csv(path, index_label=False),
    "all quoted.csv": lambda frame, path: frame.to_csv(path, index=False, quoting=csv.QUOTE_ALL),
    "german.csv": lambda frame, path: frame.to_csv(path, index=False, sep=";", decimal=","),
    "excel.txt": lambda frame, path: frame.to_csv(path, index=False, sep="\t", encoding="utf-16"),
    "pandas.csv.gz": lambda frame, path: frame.to_csv(path, index=False),
    "pandas.csv.zip": lambda frame, path: frame.to_csv(path, index=False),
    "pandas.parquet": lambda frame, path: frame.to_parquet(path),
    "pandas.json": lambda frame, path: frame.to_json(path, orient="records", lines=True),
    "polars.csv": lambda frame, path: pl.from_pandas(frame).write_csv(path),
    "polars.ndjson": lambda frame, path: pl.from_pandas(frame).write_ndjson(path),
    "polars.parquet": lambda frame, path: pl.from_pandas(frame).write_parquet(path),
    "arrow.csv": lambda frame, path: pyarrow.csv.write_csv(pa.table(frame), path),
    "python.log": lambda frame, path: write(
        path, "".join(json.dumps(row) + "\r\n" for row in frame.to_dict("records"))
    ),
}


@pytest.mark.parametrize("name", WRITERS)
def test_a_frame_comes_back_from_any_file(tmp_path, frame, name):
    WRITERS[name](frame, tmp_path / name)
    schema = infer_schema(tmp_path / name, "y").schema
    assert schema.replace(optional=[]) == SCHEMA
    assert rows_of(QueueDataset(tmp_path / name, schema)) == expected(frame)


TABLES = {
    "pandas": lambda frame: frame,
    "indexed": lambda frame: frame.set_index("user").astype({"word": "category"}),
    "polars": pl.from_pandas,
    "lazy": lambda frame: pl.from_pandas(frame).lazy(),
    "arrow": pa.table,
    "dict": lambda frame: frame.to_dict("list"),
    "list": lambda frame: [frame[:100], pa.table(frame[100:])],
}


@pytest.mark.parametrize("kind", TABLES)
def test_a_table_in_memory_is_a_dataset(frame, kind):
    table = TABLES[kind](frame)
    assert infer_schema(table, "y", sparse=["user"]).schema.dense == ["x"]
    assert rows_of(QueueDataset(table, SCHEMA, batch_size=64)) == expected(frame)
    assert rows_of(InMemoryDataset(table, SCHEMA, batch_size=64)) == expected(frame)


def test_a_table_is_copied_known_by_its_values_and_checked(frame):
    changed = frame.copy()
    data = QueueDataset(changed, SCHEMA)
    changed.loc[299, "x"] = np.inf
    assert rows_of(data) == expected(frame)
    assert (
        QueueDataset(frame, SCHEMA).fingerprint() == data.fingerprint() != QueueDataset(changed, SCHEMA).fingerprint()
    )
    with pytest.raises(DataError, match="the table, row 300, column 'x': expected a finite number"):
        list(QueueDataset(changed, SCHEMA))
    mixed = pd.DataFrame({"y": [0, 1], "user": [7, "ann"], "unused": [{"a": 1}, object()]})
    assert rows_of(QueueDataset(mixed, Schema("y", sparse=["user"])))[0][2] == [[hashed("user", "7")]]
    with pytest.raises(ConfigError, match="a list of either paths or tables"):
        QueueDataset([frame, "rows.csv"], SCHEMA)


def test_types_that_arrow_lacks_have_the_ids_of_their_text():
    key = uuid.UUID(int=7)
    tables = {
        "(0, 5]": pd.DataFrame({"c": pd.cut([3], [0, 5])}),
        str(key): pl.DataFrame({"c": pl.Series([key], dtype=pl.Object)}),
        str(2**63): pl.DataFrame({"c": pl.Series([2**63], dtype=pl.Int128)}),
    }
    for text, table in tables.items():
        ids = QueueDataset(table, Schema(sparse=["c"])).head(1).sparse.ids
        assert ids.tolist() == hash_ids("c", [text]).tolist()


OTHER_FORMATS = {
    "Feather": pyarrow.feather.write_feather,
    "ORC": lambda frame, path: pyarrow.orc.write_table(pa.table(frame[["y", "x"]]), path),
    "tar archive": lambda frame, path: frame.to_csv(path, compression="tar"),
    "one document": lambda frame, path: frame.to_json(path, orient="records"),
    "one document ": lambda frame, path: frame.to_json(path),
    "found one document": lambda frame, path: frame.to_json(path, orient="split"),
    "found one document ": lambda frame, path: frame.to_json(path, orient="index"),
    "pickle": lambda frame, path: frame.to_pickle(path),
}


@pytest.mark.parametrize("name", OTHER_FORMATS)
def test_a_format_that_is_not_read_is_named(tmp_path, frame, name):
    OTHER_FORMATS[name](frame, tmp_path / "rows")
    with pytest.raises(DataError, match=name.strip()):
        infer_schema(tmp_path / "rows", "y")
    with pytest.raises(DataError, match=name.strip()):
        list(QueueDataset(tmp_path / "rows", SCHEMA))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"y": 1, "x": 2, "word": "a"', "expected one whole JSON object"),
        ('{"y": 1, "x": 2} {"y": 0}', "expected one whole JSON object"),
        ("[1, 2]", "expected one whole JSON object"),
        ('{"y": 1, "word": "\\q"}', "expected one whole JSON object"),
        ('{"y": 1, "other": ' + "[" * 100 + "]" * 100 + "}", "expected one whole JSON object"),
        ('{"y": 1, "x": "cheap"}', "'x': expected a finite number, found 'cheap'"),
        ('{"y": 1, "x": [1, 2]}', r"'x': expected 1 value\(s\), found 2"),
        ('{"y": 1, "word": {"a": 1}}', "'word': expected a value or a list, found an object"),
        ('{"y": 1, "y": 0}', "'y': expected this key once"),
        ('{"x": 1}', "'y': expected 0 or 1"),
    ],
)
def test_a_bad_json_line_is_placed_or_skipped(tmp_path, line, message):
    good = '{"y": 1, "x": 2, "word": "a", "user": 7}\n'
    with pytest.raises(DataError, match=f"rows, line 3.*{message}"):
        read(tmp_path / "rows", f"{good}\n{line}\n{good}", SCHEMA)
    assert read(tmp_path / "rows", f"{good}\n{line}\n{good}", SCHEMA, max_bad_rows=1) == read(
        tmp_path / "good", good * 2, SCHEMA
    )


def test_json_keys_may_come_late(tmp_path):
    text = '{"y": 0, "x": 1}\n' * 20_000 + '{"user": "7", "word": ["a", null, 8], "y": true}\n'
    last = (1, [None], [[hashed("word", "a"), hashed("word", "8")], [hashed("user", "7")]])
    assert read(tmp_path / "rows", text, SCHEMA)[-1] == last


@pytest.fixture(scope="module")
def matrix():
    rng = np.random.default_rng(0)
    numbers = rng.normal(size=(200, 3)) * [1e-6, 1, 1e9] * (rng.random((200, 3)) < 0.7)
    values = np.hstack([numbers, rng.random((200, 4)) < 0.3])
    values[0] = 0
    return values, rng.choice([-1, 1], 200)


def as_matrix(data):
    rows = np.zeros((200, 9))
    for k, (_, dense, [ids]) in enumerate(rows_of(data)):
        rows[k, list(map(int, data.schema.dense_names))] = dense
        for feature, value in ids:
            rows[k, feature] = value
    return rows


@pytest.mark.parametrize("options", [{}, {"zero_based": False, "comment": "a\nb", "query_id": np.arange(200) // 9}])
def test_libsvm_as_scikit_learn_writes_it(tmp_path, matrix, options):
    dump_svmlight_file(*matrix, path := str(tmp_path / "rows.txt"), **options)
    values, labels = load_svmlight_file(path, n_features=9, zero_based=True, dtype=np.float32)
    schema = infer_schema(path, "y").schema
    assert len(schema.dense_names) == 3 and schema.slot_names == ("ids",)
    for data in (QueueDataset(path, schema), QueueDataset(path, Schema("y"))):
        np.testing.assert_array_equal(as_matrix(data), values.toarray())
        assert [row[0] for row in rows_of(data)] == (labels == 1).tolist()


@pytest.mark.filterwarnings("ignore:.*Text file input:UserWarning")
def test_libsvm_as_xgboost_and_letor_have_it(tmp_path, matrix):
    lines = []
    for k, (row, label) in enumerate(zip(*matrix, strict=True)):
        features = " ".join(f"{feature}:{value:.6g}" for feature, value in enumerate(row, 1) if value)
        lines.append(f"{int(label > 0)}:{k % 4 + 0.5} qid:{k // 9} {features} #docid = GX{k}, inc = 1\n")
    path = write(tmp_path / "rows.txt", "".join(lines))
    reference = xgboost.DMatrix(f"{path}?format=libsvm")
    [batch] = data = QueueDataset(path, infer_schema(path, "y").schema.replace(group="qid"))
    np.testing.assert_allclose(as_matrix(data)[:, :8], reference.get_data().toarray(), rtol=1e-6)
    np.testing.assert_array_equal(batch.label, reference.get_label())
    np.testing.assert_array_equal(batch.weight, reference.get_weight())
    assert len(batch.group.unique()) == len(reference.get_group())
    np.testing.assert_array_equal(as_matrix(QueueDataset(path, Schema("y"), labels="optional")), as_matrix(data))


def test_the_types_in_a_recbole_header_give_the_roles(tmp_path):
    header = "label:float\titem_id:token\tyear:float\tgenres:token_seq\tvector:float_seq\n"
    path = write(tmp_path / "rows.inter", header + "1\t7\t1995\tWar Film-Noir\t0.5 1\n0\t8\t1996\t\t2 3\n")
    genres = [hashed("genres", "War"), hashed("genres", "Film-Noir")]
    for label in ("label", "label:float"):
        assert rows_of(QueueDataset(path, infer_schema(path, label).schema)) == [
            (1, [1995, 0.5, 1], [[hashed("item_id", "7")], genres]),
            (0, [1996, 2, 3], [[hashed("item_id", "8")], []]),
        ]
    with pytest.raises(DataError, match="genres:token_seq holds lists; set list_separator"):
        list(QueueDataset(path, Schema("label", sparse=["genres"])))


def test_movielens_divides_by_two_colons(tmp_path):
    path = write(tmp_path / "ratings.dat", "1::1193::5::978300760\n1::661::3::978302109\n2::914::4::978301968\n")
    names = ["user", "item", "rating", "time"]
    reference = pd.read_csv(path, sep="::", names=names, engine="python")
    schema = infer_schema(path, "rating", columns=names, positive=[4, 5]).schema
    assert rows_of(QueueDataset(path, schema)) == [
        (rating > 3, [time - schema.origins["time"]], [[hashed("user", str(user))], [hashed("item", str(item))]])
        for user, item, rating, time in reference.itertuples(index=False)
    ]


def test_a_dialect_is_guessed_once_for_a_file(tmp_path, monkeypatch):
    calls = []
    monkeypatch.setattr(dialect, "sniff", lambda *arguments, real=dialect.sniff: calls.append(1) or real(*arguments))
    data = QueueDataset(write(tmp_path / "rows.csv", "y,x,word,user\n1,2,a,b\n"), SCHEMA)
    assert len(data.head(1)) == len(data.sample(1)) == len(list(data)) == len(list(data)) == len(calls) == 1


def test_too_many_columns_are_refused(tmp_path):
    path = write(tmp_path / "rows.csv", ",".join(["y", *(f"f{k}" for k in range(100_000))]) + "\n1" + ",2" * 100_000)
    with pytest.raises(DataError, match="expected at most 100,000 columns, found 100,001"):
        infer_schema(path, "y")
    with pytest.raises(DataError, match="expected at most 100,000 columns, found 100,001"):
        list(QueueDataset(path, Schema("y", ["f1"])))
