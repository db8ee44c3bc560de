"""`oarlock predict --out`, against what it prints."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from jobs.clicks import predict, scores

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


def test_a_url_is_not_taken_for_a_folder(clicks, run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ConfigError, match="looks like a URL"):
        scoring.predict_to_file(run, [str(clicks.folder / "test.csv")], Path("s3://bucket/scores.csv"))
    with pytest.raises(ConfigError, match="looks like a URL"):
        fleet.save("gs://bucket/model", torch.nn.Linear(1, 1))
    assert not list(tmp_path.iterdir())


def test_a_table_that_memory_cannot_hold_is_scored_from_disk(clicks, run, tmp_path, monkeypatch):
    files = [str(clicks.folder / "test.csv")]
    in_memory = scores(run, *files), scoring.evaluate(run, files)
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr("oarlock.table.shard._LEAST_WATCHED_BYTES", 1)
    monkeypatch.setattr("oarlock.runtime.headroom.available", lambda: 100)
    np.testing.assert_allclose(scores(run, *files), in_memory[0], atol=1e-6)
    found = scoring.evaluate(run, files, importance=True)
    assert found["logloss"] == pytest.approx(in_memory[1]["logloss"]) and found["rows"] == 600


def test_scoring_needs_no_folder_of_the_host_that_trained(clicks, tmp_path, lone_worker):
    clicks.train(tmp_path / "run", "train.epochs=1", "table.memory=1kB", f"table.folder={tmp_path}/spill")
    (tmp_path / "spill").rmdir()
    assert scores(tmp_path / "run", clicks.folder / "test.csv").std() > 0.01
    assert not (tmp_path / "spill").exists()
