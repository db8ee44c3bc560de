"""`oarlock predict --out`, against what it prints."""

import numpy as np
import pandas as pd
import pytest
from jobs.clicks import predict

from oarlock import ConfigError, DataError, fleet
from oarlock.jobs.data import datasets
from oarlock.serving import scoring

HEADER = "request,user,item,views,age\n"


@pytest.fixture(scope="module")
def run(clicks, tmp_path_factory):
    fleet.init()
    clicks.train(out := tmp_path_factory.mktemp("run"), "train.epochs=1", 'data.label=["click", "buy"]')
    return out


@pytest.mark.parametrize(("name", "workers"), [("a.parquet", 1), ("new/a.CSV", 3)])
def test_a_file_has_the_printed_scores_in_order(clicks, run, tmp_path, monkeypatch, caplog, name, workers):
    monkeypatch.setattr(datasets, "_SCORING_BATCH", 32)
    caplog.set_level("INFO", "oarlock")
    file = clicks.folder / "test.csv"
    assert scoring.predict_to_file(run, [str(file)], tmp_path / name, ["request"], workers=workers) == 600
    assert "user 0.0%, item 0.0%" in caplog.text
    found = (pd.read_parquet if name.endswith("parquet") else pd.read_csv)(tmp_path / name)
    assert found.columns.tolist() == ["prediction_click", "prediction_buy", "request"]
    assert found.request.tolist() == clicks.test["request"].to_pylist()
    np.testing.assert_allclose(found.iloc[:, :2], np.array(predict(run, file), float), rtol=1e-12)


def test_kept_text_comes_back_as_it_was_and_no_rows_give_a_header(run, tmp_path):
    for rows, notes in (('"a,""b""\\\t",u1,i1,5,30\n', ['a,"b"\\\t']), ("", [])):
        (tmp_path / "rows").write_text(HEADER + rows)
        scoring.predict_to_file(run, [str(tmp_path / "rows")], tmp_path / "out.csv", ["request"])
        assert pd.read_csv(tmp_path / "out.csv").request.tolist() == notes


@pytest.mark.parametrize("workers", [1, 2])
def test_a_failure_loses_no_file(run, tmp_path, workers):
    rows = tmp_path / "rows.csv"
    rows.write_text(HEADER + "a,u1,i1,many,30\n")
    (tmp_path / "old.csv").write_text("old")
    for name, error, words in (
        ("old.csv", DataError, "line 2"),
        ("rows.csv", ConfigError, "among the files"),
        ("a.txt", ConfigError, r"\.parquet or \.csv"),
    ):
        with pytest.raises(error, match=words):
            scoring.predict_to_file(run, [str(rows)], tmp_path / name, workers=workers)
    assert sorted(file.name for file in tmp_path.iterdir()) == ["old.csv", "rows.csv"]
    assert (tmp_path / "old.csv").read_text() == "old" and "many" in rows.read_text()
