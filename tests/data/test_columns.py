import random

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from data.rows import hashed, read, rows_of

from oarlock import DataError, Schema, hash_ids
from oarlock.data import HASH_NAMES, from_columns


def unsigned(ids):
    assert ids.dtype == torch.int64
    return ids.numpy().view(np.uint64).tolist()


def test_the_hash_is_pinned():
    assert HASH_NAMES == {1: "xxh64(text, seed=xxh64(space))", 2: "xxh64(usual_spelling(text), seed=xxh64(space))"}
    assert unsigned(hash_ids("user", ["7", "007", "Köln", "x" * 40])) == [
        0x25904760F02178B7,
        0x867D0DF8B8D6F1C8,
        0xB7A5993945DF7080,
        0xE5EB04B323F15DE6,
    ]


def test_the_hash_is_xxh64_at_every_length():
    rng = random.Random(0)
    texts = ["".join(rng.choices("abcXYZ019é中", k=size)) for size in range(1, 140)] + ["a\0b"]
    assert unsigned(hash_ids("space", texts)) == [hashed("space", text) for text in texts]


def test_spellings_of_one_value_are_one_id():
    same = {
        "7": [7, 7.0, "7", "7.0", " 7.00 ", np.int8(7), np.float32(7), b"7"],
        "-3": [-3, -3.0, "-3.0"],
        "true": [True, "TRUE", np.True_],
        str(2**64 - 1): [2**64 - 1, np.uint64(2**64 - 1)],
    }
    for text, values in same.items():
        assert unsigned(hash_ids("a", values)) == [hashed("a", text)] * len(values)
        assert [unsigned(hash_ids("a", [value])) for value in values] == [[hashed("a", text)]] * len(values)
    texts = ["007", "007.0", "123e4567", "7.", "7.50", "70", "+7", ".0", "v1.0", "NA"]
    assert unsigned(hash_ids("a", texts)) == [hashed("a", text) for text in texts]


def test_hash_ids_keeps_the_shape_and_gives_0_for_missing():
    one, two = hashed("a", "1"), hashed("a", "2")
    assert unsigned(hash_ids("a", torch.tensor([[1, 2], [2, 2]]))) == [[one, two], [two, two]]
    assert unsigned(hash_ids("a", [["1", None], [float("nan"), 2]])) == [[one, 0], [0, two]]
    assert (unsigned(hash_ids("a", "1")), unsigned(hash_ids("a", []))) == (one, [])


SCHEMA = Schema("y", ["x", "v[2]"], ["user", "city", "tags"], list_separator="|", keep=["request"], weight="w")
COLUMNS = {
    "tags": [["a", "b"], [], ["c"]],
    "X": [1.5, None, 3],
    "v": [[1, 2], [3, 4], [5, 6]],
    "user": [1042, None, 7],
    "city": ["Köln", "007", None],
}
CSV = "x,v,user,city,tags\n1.5,1|2,1042,Köln,a|b\n,3|4,,007,\n3,5|6,7,,c\n"
KINDS = {
    "lists": dict,
    "pandas": pd.DataFrame,
    "nullable pandas": lambda columns: pd.DataFrame(columns).convert_dtypes(),
    "categories": lambda columns: pd.DataFrame(columns).astype({"city": "category", "user": "category"}),
    "arrow": pa.table,
    "arrays": lambda columns: columns | {"v": np.array(columns["v"]), "user": np.array([1042, np.nan, 7])},
    "text": lambda columns: columns | {"tags": ["a|b", "", "c"], "X": ["1.5", "NA", "3"], "v": ["1|2", "3|4", "5|6"]},
}


@pytest.mark.parametrize("kind", KINDS)
def test_values_in_memory_give_what_the_file_gives(tmp_path, kind):
    expected = read(tmp_path / "rows", CSV, SCHEMA.replace(keep=[]), labels="optional")
    assert rows_of([from_columns(SCHEMA, KINDS[kind](COLUMNS), "csv")]) == expected


@pytest.mark.parametrize("kind", [dict, pd.DataFrame, pa.table])
def test_columns_of_one_type_keep_their_places(kind):
    columns = {"p": [1.0, 2.0], "q": [3.0, float("nan")], "a": ["x", "y"], "b": ["z", None]}
    schema = Schema("y", ["q", "p"], ["b", "a"])
    assert rows_of([from_columns(schema, kind(columns), "csv")]) == [
        (None, [3, 1], [[hashed("b", "z")], [hashed("a", "x")]]),
        (None, [None, 2], [[], [hashed("a", "y")]]),
    ]
    with pytest.raises(DataError, match=r"row 1 .*'p': expected a finite number"):
        from_columns(schema, kind(columns | {"p": [1.0, 1e300]}), "csv")


def test_text_formats_take_ids_as_written():
    schema, expected = Schema("y", sparse=["a", "b"]), [[[2**64 - 1], [1, 2]], [[5], []]]
    for columns in (
        {"a": [2**64 - 1, 5], "b": [[1, 2], []]},
        {"a": [-1, "5"], "b": [np.array([1, 2]), None]},
        {"a": np.array([-1, 5]), "b": pa.array([[1, 2], None])},
    ):
        assert [row[2] for row in rows_of([from_columns(schema, columns, "multislot")])] == expected
    batch = from_columns(schema, {"a": [{3: 0.5}, 4], "b": [[(1, 2.0), 2], None]}, "libffm")
    assert [row[2] for row in rows_of([batch])] == [[[(3, 0.5)], [(1, 2), (2, 1)]], [[(4, 1)], []]]


@pytest.mark.parametrize("format", ["csv", "multislot", "libffm"])
def test_no_rows_make_an_empty_batch(format):
    batch = from_columns(SCHEMA, {name: [] for name in [*COLUMNS, "y", "request"]}, format)
    assert (batch.dense.shape, batch.sparse.offsets.tolist()) == ((0, 3), [0])


@pytest.mark.parametrize(
    ("change", "format", "message"),
    [
        ({"user": [1]}, "csv", "'user': expected 3 values"),
        ({"user": "abc"}, "csv", "'user': expected a list"),
        ({"user": [1, {}, 2]}, "csv", "expected a number or text, found a dict"),
        ({"X": [1, float("inf"), 2]}, "csv", "row 1 .*'x': expected a finite number, found 'inf'"),
        ({"v": [[1, 2], [3], [4, 5, 6]]}, "csv", r"row 1 .*'v': expected 2 value\(s\), found 1"),
        ({"v": [1, 2, 3]}, "csv", r"row 0 .*'v': expected 2 value\(s\), found 1"),
        ({"city": [1, 2, "Oslo"], "tags": [1, 2, 3]}, "slot", "row 2 .*'city': expected a whole number.*'Oslo'"),
        ({"city": [1, 2.0**60, 3], "tags": [1, 2, 3]}, "slot", "row 1 .*'city'.*not as a float"),
    ],
)
def test_bad_values_are_placed(change, format, message):
    with pytest.raises(DataError, match=message):
        from_columns(SCHEMA, COLUMNS | change, format)


def test_a_missing_feature_is_named():
    with pytest.raises(DataError, match=r"no column 'user'.*Did you mean 'users'"):
        from_columns(Schema("y", sparse=["user"]), {"users": [1]}, "csv")
