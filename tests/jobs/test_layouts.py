"""Each kind of model and task, on several workers, after a kill, and from Python."""

import json
from pathlib import Path

import every_model
import numpy as np
import polars as pl
import pytest
from jobs.kills import Killed, kill_after
from jobs.shop import make_log, write_log
from processes import oarlock as run_command
from processes import stored_bytes

import oarlock
from oarlock import ConfigError, DataError, Predictor
from oarlock.jobs import training

TEST = make_log(400, 1)


@pytest.fixture(scope="module")
def small_shop(tmp_path_factory):
    return write_log(tmp_path_factory.mktemp("small"), rows=501)


def outputs(run):
    predictor = Predictor(run)
    return predictor.query_vectors(TEST) if run.name in ("two_tower", "sasrec") else predictor.predict(TEST)


def test_three_workers_train_what_one_does(small_shop, tmp_path, lone_worker):
    on_three = tmp_path / "three"
    run_command("launch", "--workers", 3, every_model.__file__, small_shop, on_three, *every_model.CASES)
    for name in every_model.CASES:
        training.train(every_model.job(small_shop, name), tmp_path / name)
        np.testing.assert_allclose(outputs(on_three / name), outputs(tmp_path / name), 1e-4, 1e-4, err_msg=name)
        one, three = (json.loads((run / name / "metrics.json").read_text()) for run in (tmp_path, on_three))
        assert one["rows"] == three["rows"]
        for key in {"rows", "logloss", "rmse", "recall@10"} & one["test"].keys():
            assert three["test"][key] == pytest.approx(one["test"][key], rel=1e-3), name


@pytest.mark.parametrize("name", every_model.CASES)
def test_a_job_that_is_cut_off_resumes_to_the_same_bits(small_shop, tmp_path, monkeypatch, lone_worker, name):
    job = every_model.job(small_shop, name, "train.checkpoint_every=2")
    training.train(job, tmp_path / "whole")
    kill_after(monkeypatch, 8)
    with pytest.raises(Killed):
        training.train(job, tmp_path / "cut")
    training.train(job, tmp_path / "cut")
    assert stored_bytes(tmp_path / "cut/model") == stored_bytes(tmp_path / "whole/model")


def test_python_trains_on_tables_with_workers_and_returns_a_predictor(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = make_log(600, 0)[["seconds", "click"]]
    keys = {"workers": 2, "model": "lr", "epochs": 4, "train": {"lr": 0.1}, "train.seed": 3}
    run = oarlock.train(rows, "click", pl.from_pandas(TEST[["click", "seconds"]]), **keys)
    assert run.metrics["test"]["auc"] > 0.95 and run.path.parent == Path("runs")
    assert run.predictor.predict({"seconds": [3000, None]}).round().tolist() == [1, 0]
    again = oarlock.train(rows, "click", pl.from_pandas(TEST[["click", "seconds"]]), **keys)
    assert (again.path, again.metrics) == (run.path, run.metrics)
    with pytest.raises(ConfigError, match=r'write table=\{"lr": ...\} or train='):
        oarlock.train(rows, "click", lr=0.1)
    with pytest.raises(ConfigError, match="unknown key epoch"):
        oarlock.train(rows, "click", epoch=1)
    with pytest.raises(ConfigError, match="looks like a URL"):
        oarlock.train(rows, "click", out="s3://bucket/run")
    with pytest.raises(DataError, match="is 1 in every training row"):
        oarlock.train(rows.assign(click=1), "click")
