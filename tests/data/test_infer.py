import json
import random

import numpy as np
import pandas as pd
import pytest
from data.rows import hashed, random_text, rows_of, schema_for, write

from oarlock import ConfigError, DataError, QueueDataset
from oarlock.data import infer_schema
from oarlock.data.infer import schemas


@pytest.fixture(scope="module")
def table():
    rng, n = np.random.default_rng(0), 3000
    route, level = rng.integers(1, 60, n), rng.integers(1, 60, n)
    chance = 0.05 + 0.4 * rng.random(60)[route] + level / 120
    return pd.DataFrame(
        {
            "row": np.arange(n),
            "request": [f"r{k:x}" for k in rng.permutation(n)],
            "user": rng.integers(1, 2000, n),
            "itemId": rng.integers(1, 50, n),
            "token": rng.choice(["12345678", "123e4567", "55501234"], n),
            "agent": rng.choice(["007", "12", "9"], n),
            "mystery": rng.choice(rng.integers(10**9, 2 * 10**9, 500), n),
            "route": route,
            "tags": rng.choice(["1|2", "3", ""], n),
            "level": level,
            "user_age": rng.integers(18, 90, n),
            "signal": rng.normal(size=n),
            "salary": rng.permutation(n) * 37 + 10_000,
            "outcome": np.where(rng.random(n) < chance * 0.7, "bought", "left"),
        }
    )


@pytest.mark.parametrize("format", ["csv", "parquet"])
def test_ids_that_look_like_numbers_are_ids(tmp_path, table, format):
    getattr(table, f"to_{format}")(tmp_path / "rows", index=False)
    inferred = infer_schema(tmp_path / "rows", "Outcome")
    assert inferred.format == format
    assert inferred.schema.to_dict() == {
        "label": "outcome",
        "positive": ["bought"],
        "negative": ["left"],
        "ignore": ["row", "request"],
        "sparse": ["user", "itemId", "token", "agent", "mystery", "route", "tags"],
        "dense": ["level", "user_age", "signal", "salary"],
        "list_separator": "|",
    }
    assert "Ignored (unique to each row): row, request" in inferred.notes
    assert any("'bought' means 1" in note for note in inferred.notes)
    labels = [row[0] for row in rows_of(QueueDataset(tmp_path / "rows", inferred.schema))]
    assert labels == (table.outcome == "bought").tolist()


def test_the_user_overrules(tmp_path, table):
    table[:100].to_csv(path := tmp_path / "rows", index=False)
    schema = infer_schema(path, "outcome", sparse=["row"], dense=["USER"], ignore=["signal"], positive=["left"]).schema
    assert ("row" in schema.sparse, "user" in schema.dense, "signal" in schema.ignore) == (True, True, True)
    assert schema.positive == ["left"]
    with pytest.raises(DataError, match="no column 'usr'"):
        infer_schema(path, "outcome", sparse=["usr"])
    with pytest.raises(DataError, match=r"no column 'outcom'.*Did you mean 'outcome'"):
        infer_schema(path, "outcom")
    with pytest.raises(DataError, match=r"expected a label with two values.*--positive"):
        infer_schema(path, "agent")


def test_a_file_without_a_header_gets_names(tmp_path):
    path = write(tmp_path / "rows", "|A title\n" + "39, State-gov, <=50K.\n50, ?, <=50K.\n?, Private, >50K.\n" * 10)
    with pytest.raises(ConfigError, match=r"column1\.\.column3.*column2=State-gov.*--columns"):
        infer_schema(path, "income")
    assert infer_schema(path, "column3").schema.dense == ["column1"]
    schema = infer_schema(path, "income", columns=["age", "work", "income"]).schema
    assert (schema.dense, schema.sparse) == (["age"], ["work"])
    assert [row[0] for row in rows_of(QueueDataset(path, schema))] == [0, 0, 1] * 10


def test_a_name_may_look_like_a_range_or_a_width(tmp_path):
    path = write(tmp_path / "rows", "y,v[0],size[2],a1..a3\n1,0.5,1.5,2.5\n")
    assert rows_of(QueueDataset(path, infer_schema(path, "y").schema)) == [(1, [0.5, 1.5, 2.5], [])]


@pytest.mark.parametrize("dirt", ["1,about 3\n", "1,-\n0,inf\n" * 9])
def test_dirty_cells_are_reported_rather_than_making_ids_of_numbers(tmp_path, dirt):
    path = write(tmp_path / "rows", "y,x\n" + "".join(f"{k % 2},{k}.5\n" for k in range(60)) + dirt)
    with pytest.raises(DataError, match="line 62, column 'x'"):
        list(QueueDataset(path, infer_schema(path, "y").schema))


@pytest.mark.parametrize("format", ["multislot", "slot", "slot_reversed", "libsvm", "libffm"])
def test_the_text_formats_are_inferred(tmp_path, format):
    path = write(tmp_path / "rows", random_text(format, 0, 100, labels=("0", "1")))
    inferred = infer_schema(path, "label")

    def content(schema):
        return [(y, sorted(map(repr, dense)), sorted(ids)) for y, dense, ids in rows_of(QueueDataset(path, schema))]

    assert inferred.format == format
    assert content(inferred.schema) == content(schema_for(format))


def test_libsvm_fields_are_found_when_each_has_its_own_range(tmp_path):
    path = write(tmp_path / "rows", "".join(f"{k % 2} {k % 7}:1 {10 + k % 5}:1\n" for k in range(40)))
    assert infer_schema(path, "y").schema.slot_names == ("field1", "field2")
    assert infer_schema(path, "y", sparse=["user", "item"]).schema.slot_names == ("user", "item")


@pytest.mark.parametrize(
    ("one", "zero", "positive", "negative"),
    [("Y", "N", None, None), ("t", "f", None, None), ("won", "lost", ["won"], ["lost"]), ("5", "0", None, ["0"])],
)
def test_both_label_values_are_known_so_that_a_third_is_a_bad_row(tmp_path, one, zero, positive, negative):
    text = "y,x,nothing\n" + f"{one},1.5,\n{one},2.5,NA\n{zero},3.5,\n" * 5
    schema = infer_schema(write(tmp_path / "rows", text), "y", positive=positive).schema
    assert (schema.negative, schema.ignore) == (negative, ["nothing"])
    assert [row[0] for row in rows_of(QueueDataset(tmp_path / "rows", schema))] == [1, 1, 0] * 5
    with pytest.raises(DataError, match=r"line 17, column 'y'.*found 'maybe'"):
        list(QueueDataset(write(tmp_path / "rows", text + "maybe,1,\n"), schema))


def test_one_class_is_pointed_out(tmp_path):
    notes = infer_schema(write(tmp_path / "rows", "y,x\nno,1.5\nno,2.5\n"), "y").notes
    assert "Warning: the 2 rows sampled have only one class, 'no'." in notes


def test_a_name_that_ends_in_number_is_an_id_unless_it_measures(tmp_path):
    rows = "".join(f"{k % 2}{f',{k % 9}' * 4}\n" for k in range(40))
    schema = infer_schema(
        write(tmp_path / "rows", f"y,FlightNumber,store_nbr,number_of_legs,total_number\n{rows}"), "y"
    ).schema
    assert (schema.sparse, schema.dense) == (["FlightNumber", "store_nbr"], ["number_of_legs", "total_number"])


def test_a_libsvm_key_that_only_looks_like_a_number_is_left_to_the_reader(tmp_path):
    path = write(tmp_path / "rows", "1 3:1\n0 4:1\n1 ²:1\n")
    with pytest.raises(DataError, match=r"line 3.*expected an id"):
        list(QueueDataset(path, infer_schema(path, "y").schema))


@pytest.mark.parametrize("name", ["rows.csv", "rows.csv.gz", "rows.parquet", "rows.jsonl"])
def test_rows_from_all_through_a_file_are_judged(tmp_path, name, monkeypatch):
    monkeypatch.setattr(schemas, "_SAMPLE_BYTES", 200_000)
    row = np.arange(60_000)
    late = row > 50_000
    frame = pd.DataFrame({"y": np.where(late, "won", "lost"), "x": row / 7, "coupon": np.where(late, "A", None)})
    frame["size"] = np.where(late, "XL", (row % 9).astype(str))
    if name.endswith("jsonl"):
        frame.to_json(tmp_path / name, orient="records", lines=True)
    else:
        (frame.to_csv if "csv" in name else frame.to_parquet)(tmp_path / name, index=False)
    schema = infer_schema(tmp_path / name, "y").schema
    assert (schema.positive, schema.dense, schema.sparse) == (["won"], ["x"], ["coupon", "size"])


def test_the_last_of_many_files_is_judged(tmp_path):
    for day in range(200):
        write(tmp_path / f"{day:03}.csv", "y,x,coupon\n1,2.5,A\n" if day == 199 else "y,x\n0,1.5\n")
    assert infer_schema(tmp_path, "y").schema.sparse == ["coupon"]


def test_the_end_of_a_row_group_is_judged_when_every_file_is_sorted_alike(tmp_path):
    rows = pd.DataFrame({"y": np.arange(30_000) % 2, "x": np.arange(30_000) / 7, "coupon": None})
    rows.loc[25_000:, "coupon"] = "A"
    for day in range(16):
        rows.to_parquet(tmp_path / f"{day}.parquet")
    assert infer_schema(tmp_path, "y").schema.sparse == ["coupon"]


def test_a_row_index_is_no_feature(tmp_path):
    """Where the rows were once sorted by the label, it gives that away."""
    rng = np.random.default_rng(0)
    rows = pd.DataFrame({"y": np.arange(9000) < 3000, "x": rng.lognormal(13, 0.5, 9000).round()})
    stacked = pd.concat([rows[:100], rows[-900:].reset_index(drop=True)])
    stacked.to_parquet(tmp_path / "stacked.parquet")
    stacked.to_csv(tmp_path / "stacked.csv")
    shuffled = rows.sample(1000, random_state=0).reset_index()
    for table in (tmp_path / "stacked.parquet", pd.read_csv(tmp_path / "stacked.csv"), shuffled):
        assert infer_schema(table, "y").schema.feature_names == ("x",)


def test_numbers_that_pandas_has_as_categories_are_ids(tmp_path):
    rows = pd.DataFrame({"y": [0, 1] * 15, "x": [1, 2, 3] * 10})
    rows = rows.assign(codes=rows.x.astype("category"), digits=rows.x.astype(str).astype("category"))
    rows.to_parquet(tmp_path / "rows")
    for table in (rows, tmp_path / "rows"):
        assert infer_schema(table, "y").schema.sparse == ["codes", "digits"]


def test_a_json_list_of_objects_may_be_empty(tmp_path):
    items = [[{"id": "a"}, {"id": "b"}], [], None]
    path = write(tmp_path / "rows", "".join(json.dumps({"y": k % 2, "items": items[k % 3]}) + "\n" for k in range(9)))
    schema = infer_schema(path, "y").schema
    assert schema.sparse == ["items.id"]
    assert QueueDataset(path, schema).head(3).sparse["items.id"].lengths.tolist() == [2, 0, 0]


def test_libsvm_may_begin_with_rows_of_zeros(tmp_path):
    assert infer_schema(write(tmp_path / "rows", "0 \n" * 99 + "1 3:1\n"), "label").format == "libsvm"


def test_a_late_byte_that_does_not_decode_is_placed(tmp_path):
    (tmp_path / "rows").write_text("y,city\n" + "0,Oslo\n" * 30_000 + "1,Málaga\n", encoding="cp1252")
    with pytest.raises(DataError, match=r"rows, line 30002: expected UTF-8 text.*--encoding"):
        infer_schema(tmp_path / "rows", "y")


DENIALS = (
    "是/否,已点击/未点击,正样本/负样本,clicked/not clicked,Clicked/NotClicked,like/dislike,pos/neg,success/failure"
)


@pytest.mark.parametrize(("one", "zero"), [pair.split("/") for pair in DENIALS.split(",")])
def test_chinese_names_and_words_of_denial(tmp_path, one, zero):
    rows = "".join(f"{one if k % 3 else zero}{f',{k % 9}' * 6}\n" for k in range(30))
    path = write(tmp_path / "rows", f"是否点击,用户编号,商品ID,类目,年龄,用户点击次数,商品id数\n{rows}")
    schema = infer_schema(path, "是否点击").schema
    assert (schema.sparse, schema.dense) == (["用户编号", "商品ID", "类目"], ["年龄", "用户点击次数", "商品id数"])
    assert [row[0] for row in rows_of(QueueDataset(path, schema))] == [0, 1, 1] * 10


@pytest.mark.parametrize(("name", "unit"), [("when", 1), ("when", 1000), ("created_at", 10**9), ("点击时间", 1)])
def test_unix_times_are_quantities_and_keep_their_precision(name, unit):
    seconds = 1_767_000_000 + np.arange(300)
    table = {"y": seconds % 2, name: seconds * unit}
    [batch] = QueueDataset(table, infer_schema(table, "y").schema)
    np.testing.assert_allclose(batch.dense[:, 0].diff() / unit, 1, rtol=1e-4)
    with pytest.raises(DataError, match=f"row 1, column '{name}'.*write all times in one unit"):
        list(
            QueueDataset(
                table | {name: seconds * (1000 if unit == 1 else unit // 1000)}, infer_schema(table, "y").schema
            )
        )


@pytest.mark.parametrize("written", ["${:.2f}", "{:.1f} %", "{:.1f}kg"])
def test_amounts_with_a_unit_are_not_dropped_as_unique_text(written):
    table = {"y": [0, 1] * 20, "x": range(40), "price": [written.format(k / 3) for k in range(40)]}
    with pytest.raises(DataError, match=r"column 'price': expected plain numbers, found .*which has a unit"):
        infer_schema(table, "y")
    assert infer_schema(table, "y", sparse=["price"]).schema.sparse == ["price"]


def test_numbers_without_names_are_ids_if_they_are_spread_as_ids_are(tmp_path):
    rng = np.random.default_rng(0)
    popularity = rng.pareto(1.5, 500) / np.arange(10, 510)
    user = rng.integers(1, 300, 20_000)
    columns = [rng.random(20_000) < user / 300, user, rng.choice(500, 20_000, p=popularity / popularity.sum())]
    columns += [rng.geometric(0.01, 20_000), rng.normal(500, 60, 20_000), rng.integers(1, 200, 20_000) * 5]
    np.savetxt(tmp_path / "rows", np.transpose(columns), "%d", "\t")
    schema = infer_schema(tmp_path / "rows", "1").schema
    assert (schema.sparse, schema.dense) == (["column2", "column3"], ["column4..column6"])


LISTS = {
    "bars": "|".join,
    "commas": ",".join,
    "spaces": " ".join,
    "semicolons": "; ".join,
    "hive": "\x02".join,
    "json": json.dumps,
    "python": repr,
    "numpy": lambda items: str(np.array(items)),
}


@pytest.mark.parametrize("given", [[], ["tags"]])
@pytest.mark.parametrize("style", LISTS)
def test_list_cells_are_divided_and_other_cells_are_not(tmp_path, style, given):
    rng = random.Random(0)
    tags = [[str(rng.randrange(1000)) for _ in range(rng.randrange(5))] for _ in range(200)]
    whole = {
        "place": ["Portland, OR", "Portland, ME", "New York, NY", "Oslo"],
        "phone": ["iPhone 15 Pro", "Pixel 8", "S24"],
        "when": ["2025-01-22 09:30:00", "2025-01-23 10:00:00"],
        "spot": ["59.9,10.7", "46.9,7.4"],
    }
    columns = {name: rng.choices(values, k=200) for name, values in whole.items()}
    frame = pd.DataFrame({"y": [0, 1] * 100, "tags": list(map(LISTS[style], tags))} | columns)
    frame.to_csv(tmp_path / "rows.csv", index=False)
    schema = infer_schema(tmp_path / "rows.csv", "y", sparse=given).schema
    assert [row[2] for row in rows_of(QueueDataset(tmp_path / "rows.csv", schema))] == [
        [[hashed("tags", tag) for tag in tags[k]], *([hashed(name, columns[name][k])] for name in whole)]
        for k in range(200)
    ]


def test_a_list_of_fractions_is_a_vector(tmp_path):
    pd.DataFrame({"y": [0, 1], "v": [[0.5, 1.0], [2.0, 3.0]]}).to_csv(tmp_path / "rows", index=False)
    [batch] = QueueDataset(tmp_path / "rows", infer_schema(tmp_path / "rows", "y").schema)
    assert batch.dense.tolist() == [[0.5, 1], [2, 3]]


@pytest.mark.parametrize("name", ["user_id", "who"])
def test_ids_that_were_saved_as_floats_are_refused(tmp_path, name):
    pd.DataFrame({"y": [0, 1] * 20, name: [1.0667715319862006e17, 1.0387372568347104e17] * 20}).to_csv(
        tmp_path / "rows"
    )
    with pytest.raises(DataError, match=f"column '{name}'.*a float that has lost its last digits"):
        list(QueueDataset(tmp_path / "rows", infer_schema(tmp_path / "rows", "y").schema))
