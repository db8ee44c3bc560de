"""A value that a tool has retyped gets its text's id, or an error that names its column."""

import datetime
import decimal
import io
import random
import unicodedata

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from data.rows import hashed, read, rows_of, write

import oarlock
from oarlock import DataError, InMemoryDataset, QueueDataset, Schema, fleet, hash_ids
from oarlock.data import from_columns
from oarlock.data.parsing.spelling import Spelling
from oarlock.parallel import inputs

SCHEMA = Schema("y", sparse=["other", "c"])
TIMES = pd.date_range("2025-01-05", periods=30, freq="25h")


def csv_of(texts):
    return pd.DataFrame({"y": 1, "other": "x", "c": texts}).to_csv(index=False)


def trained_on(path, texts):
    """The ids of a file, and the spelling that a model stores after a pass over it."""
    data = QueueDataset(write(path, csv_of(texts)), SCHEMA)
    ids = [row[2][1] for row in rows_of(data)]
    return ids, Spelling.stored(SCHEMA, oarlock.data.HASH_NAMES[2], data._source.spelling.describe())


def ids_of(table, spelling=None):
    return [row[2][1] for row in rows_of([from_columns(SCHEMA, table, "csv", spelling)])]


@pytest.mark.parametrize(
    "format",
    [
        *("%Y-%m-%d", "%Y-%m-%d %H:%M:%S", "%Y-%m-%dT%H:%M:%S", "%Y-%m-%dT%H:%M:%S.%fZ", "%Y-%m-%d %H:%M"),
        *("%Y-%m-%dT%H:%M:%S+05:30", "%Y/%m/%d", "%m/%d/%Y", "%d/%m/%Y", "%d.%m.%Y %H:%M", "%Y%m%d", "%b %d, %Y"),
    ],
)
def test_a_parsed_date_is_its_text(tmp_path, format):
    texts = TIMES.strftime(format)
    ids, spelling = trained_on(tmp_path / "rows.csv", texts)
    parsed = pd.to_datetime(texts, format="ISO8601" if format.startswith("%Y-") else format)
    table = pd.DataFrame({"other": "x", "c": parsed})
    assert len({cell[0] for cell in ids}) == 30
    for column in (table.c, parsed.to_numpy("datetime64[ns]"), list(parsed.to_pydatetime()), pa.array(table.c)):
        assert ids_of({"other": table.other, "c": column}, spelling) == ids


@pytest.mark.parametrize("texts", [["01/02/2025", "03/04/2025"], ["the first of May", "Easter"]])
def test_a_date_whose_text_cannot_be_told_is_refused(tmp_path, texts):
    with pytest.raises(DataError, match=r"column 'c': found the date 2025-01-02.*dtype=str"):
        ids_of({"other": ["x"], "c": [datetime.date(2025, 1, 2)]}, trained_on(tmp_path / "rows.csv", texts)[1])


@pytest.mark.parametrize("formats", [("%m/%d/%Y", "%Y-%m-%d"), ("%Y-%m", "%Y-%m-%d"), ("%Y-%m-%d", "%-m/%-d/%Y")])
def test_dates_that_were_saved_again_in_another_way_are_refused(tmp_path, formats):
    before, now = (list(TIMES.strftime(format)) for format in formats)
    spelling = trained_on(tmp_path / "rows.csv", before)[1]
    with pytest.raises(DataError, match=f"column 'c': expected dates written as in the training data.*found {now[0]}"):
        ids_of({"other": now, "c": now}, spelling)
    assert ids_of({"other": before, "c": [now[0], *before[1:]]}, spelling)[0] == [hashed("c", now[0])]


def test_a_parsed_time_of_day_is_its_text(tmp_path):
    for texts in (["01:30", "10:00"], ["01:30:00", "10:00:00"]):
        ids, spelling = trained_on(tmp_path / "rows.csv", texts)
        assert ids_of({"other": texts, "c": [datetime.time(1, 30), datetime.time(10)]}, spelling) == ids


def test_one_instant_is_one_id_in_any_zone(tmp_path):
    times = TIMES.tz_localize("UTC") + pd.Timedelta(1500, "ns")
    expected = [[hashed("c", f"{time:%Y-%m-%d %H:%M:%S}.0000015")] for time in TIMES]
    for zone in ("UTC", "Asia/Kolkata", "America/New_York"):
        table = pd.DataFrame({"y": 1, "other": "x", "c": times.tz_convert(zone)})
        table.to_parquet(tmp_path / "rows")
        assert ids_of(table) == [row[2][1] for row in rows_of(QueueDataset(tmp_path / "rows", SCHEMA))] == expected


def test_every_unicode_form_has_the_id_of_nfc(tmp_path):
    rng = random.Random(0)
    texts = ["".join(rng.choices("aeé\u0301\u0323Å\u212b한ガ北ไม้😀x", k=rng.randint(1, 12))) for _ in range(1500)]
    expected = [[hashed("c", unicodedata.normalize("NFC", text))] for text in texts]
    for written in (texts, [unicodedata.normalize("NFD", text) for text in texts]):
        assert ids_of({"other": texts, "c": written}) == trained_on(tmp_path / "rows.csv", written)[0] == expected


@pytest.mark.parametrize(
    ("texts", "message"),
    [
        (["00501", "10001", "02134"], "leading zeros"),
        (["007", "7", "12"], "leading zeros"),
        (["+4930123", "+4940555"], "plus sign"),
        (["1.10", "1.1"], "zeros after it"),
        (["2e3", "7"], "may write in another way"),
        (["0.000021", "0.5"], "may write in another way"),
        (["0.466753140824853331"], "may write in another way"),
        (["1234567890123456789", ""], "lost its last digits"),
        (["NA", "null", "DE"], "keep_default_na=False"),
        (["NA", "", "DE"], "keep_default_na=False"),
    ],
)
def test_what_pandas_has_lost_is_refused(tmp_path, texts, message):
    ids, spelling = trained_on(tmp_path / "rows.csv", texts)
    with pytest.raises(DataError, match=f"column 'c'.*{message}"):
        ids_of(pd.read_csv(io.StringIO(csv_of(texts))), spelling)
    assert ids_of(pd.read_csv(io.StringIO(csv_of(texts)), dtype=str, keep_default_na=False), spelling) == ids


@pytest.mark.parametrize(
    "texts",
    [
        ["NA", "DE"],
        ["7", "", "12"],
        ["TRUE", "FALSE"],
        ["1.5", "2"],
        ["1e+05", "3"],
        ["0.00021", "2.1e-05", "-12.345678901234567"],
    ],
)
def test_what_pandas_has_only_retyped_is_its_text(tmp_path, texts):
    ids, spelling = trained_on(tmp_path / "rows.csv", texts)
    assert ids_of(pd.read_csv(io.StringIO(csv_of(texts))), spelling) == ids


@pytest.mark.parametrize(
    "text", ["1.2345678901234568e+18", "9007199254740992.0", "1.2345678901234568E18", "1.23457E+11"]
)
def test_training_refuses_an_id_that_was_saved_as_a_float(tmp_path, text):
    with pytest.raises(DataError, match=r"line 3, column 'c': .*lost its last digits"):
        read(tmp_path / "rows.csv", csv_of(["7", text]), SCHEMA)
    with pytest.raises(DataError, match=r"line 1, column 'c': expected an id"):
        read(tmp_path / "rows", f"1 1 1 7 1 {text}\n", SCHEMA)


@pytest.mark.parametrize("column", [np.array([7, 2.0**53]), np.float32([7, 2**24]), [[7.0], [1e18]]])
def test_training_refuses_floats_in_parquet(tmp_path, column):
    pq.write_table(pa.table({"y": [1, 0], "other": [1.0, 2.0], "c": column}), tmp_path / "rows")
    with pytest.raises(DataError, match=r"rows, column 'c': .*lost its last digits"):
        list(QueueDataset(tmp_path / "rows", SCHEMA))


def test_training_refuses_a_file_that_has_lost_its_zeros_but_not_a_stray_code(tmp_path):
    write(tmp_path / "day1.csv", csv_of(["00501", "10001", "02134"]))
    write(tmp_path / "day2.csv", csv_of(["0", "10001", "0"]))
    assert len(rows_of(QueueDataset(tmp_path, SCHEMA))) == 6
    write(tmp_path / "day2.csv", csv_of([501, 10001, 2134]))
    with pytest.raises(DataError, match=r"day2.csv, column 'c': expected codes with their leading zeros.*found 501"):
        list(QueueDataset(tmp_path, SCHEMA))


def test_binary_and_decimal_ids_are_the_same_from_a_file_and_from_python(tmp_path):
    keys = [bytes([k]) for k in range(256)] + [b" a", b"a ", b"a|\0", "Köln".encode()]
    numbers = [decimal.Decimal(text) for text in ("0", "1E+3", "12.5", "123456789012345678")]
    for values, kind in ((keys, pa.binary()), (keys[:256], pa.binary(1)), (numbers, pa.decimal128(38, 10))):
        table = {"y": [1] * len(values), "other": ["x"] * len(values), "c": values}
        pq.write_table(pa.table(table | {"c": pa.array(values, kind)}), tmp_path / "rows")
        ids = [row[2][1] for row in rows_of(QueueDataset(tmp_path / "rows", SCHEMA))]
        assert ids == ids_of(table) and len({cell[0] for cell in ids}) == len(values)
    assert ids == [[hashed("c", text)] for text in ("0", "1000", "12.5", "123456789012345678")]
    assert hash_ids("c", [b"\xff\0", "Köln".encode(), 7]).equal(hash_ids("c", ["0xff00", "Köln", "7"]))


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = oarlock.SparseEmbedding(1)

    def forward(self, batch):
        return self.embed(batch.sparse).sum((1, 2))


def train(folder, data, steps):
    model = Net()
    optimizer = fleet.distributed_optimizer(None, model)
    run = fleet.Run(folder / "run", model, optimizer, checkpoint_every=1)
    for batch in run.batches(data):
        model(batch).sum().backward()
        optimizer.step()
        if run.step == steps:
            break
    fleet.save(folder / "model", model)
    run.close()
    return model


def test_a_model_keeps_its_hash(tmp_path, lone_worker):
    decomposed = "Ma\u0301laga"
    path = write(tmp_path / "rows.csv", csv_of([decomposed] * 4))
    assert rows_of(QueueDataset(path, SCHEMA, hash_version=1))[0][2][1] == [hashed("c", decomposed)]
    train(tmp_path, QueueDataset(path, SCHEMA, batch_size=1, hash_version=1), 2)
    loaded = InMemoryDataset(path, SCHEMA, batch_size=1)
    loaded.load_into_memory()
    model = fleet.load(tmp_path / "model", Net()).eval()
    with pytest.raises(DataError, match=r"some values of c; give the dataset hash_version=1"):
        model(next(iter(loaded)))
    inputs.follow(model, loaded)
    expected = model(next(iter(loaded))).sigmoid().item()
    assert len(train(tmp_path, QueueDataset(path, SCHEMA, batch_size=1), 2).embed) == 2
    scores = oarlock.Predictor(tmp_path / "model", Net).predict({"other": ["x"] * 2, "c": [decomposed, "Málaga"]})
    assert scores[0] == pytest.approx(expected) != scores[1]
