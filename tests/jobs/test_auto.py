"""Jobs that name no model, and the keys that are chosen for them."""

import json

import numpy as np
import pandas as pd
import pytest
import torch
from jobs.kills import Killed, kill_after
from jobs.shop import job_of
from processes import oarlock as run_command
from processes import stored_bytes
from sklearn.metrics import log_loss, roc_auc_score

from oarlock import Adam, ConfigError, Predictor
from oarlock.checkpoint import Reader, tree
from oarlock.jobs import jobfile, training
from oarlock.jobs.averaging import Average
from oarlock.jobs.data import auto

pytestmark = pytest.mark.usefixtures("lone_worker")
DATA = {"label": "click", "dense": ["smooth", "code"], "sparse": ["user", "site"]}


def make_rows(rows, seed):
    """`code` is a number that acts like an id, and `user` a rare id that says nothing."""
    rng = np.random.default_rng(seed)
    smooth = rng.normal(size=rows)
    code = rng.integers(30, size=rows)
    site = rng.integers(10, size=rows)
    truth = 1 / (1 + np.exp(2.5 - np.abs(smooth) - 1.5 * np.sin(code * 2.5) - site / 10))
    columns = {"smooth": smooth.round(3), "code": code, "user": rng.integers(rows, size=rows), "site": site}
    return pd.DataFrame(columns | {"truth": truth, "click": (rng.random(rows) < truth).astype(int)})


TEST = make_rows(3000, 1)


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    folder = tmp_path_factory.mktemp("log")
    make_rows(4000, 0).to_csv(folder / "train.csv", index=False)
    TEST.to_csv(folder / "test.csv", index=False)
    return folder


def job(log, *settings, data=DATA):
    return job_of(log, data, *settings, model={}, train={})


def resolved(out):
    return jobfile.read(out / "job.toml")


def test_the_defaults_come_near_the_truth_and_their_job_file_trains_the_same_model(log, tmp_path, caplog):
    training.train(job(log), tmp_path / "auto")
    test = json.loads((tmp_path / "auto/metrics.json").read_text())["test"]
    assert test["auc"] > roc_auc_score(TEST.click, TEST.truth) - 0.025
    assert test["logloss"] < 1.06 * log_loss(TEST.click, TEST.truth)
    assert test["logloss"] == pytest.approx(log_loss(TEST.click, Predictor(tmp_path / "auto").predict(TEST)))
    assert test["calibration"] == pytest.approx(1, abs=0.06)
    assert "The model is wide_deep, as many ids are rare" in caplog.text
    concrete = resolved(tmp_path / "auto")
    assert list(concrete.features) == ["code"]
    training.train(concrete, tmp_path / "again")
    assert stored_bytes(tmp_path / "again/model") == stored_bytes(tmp_path / "auto/model")


def test_a_job_keeps_its_own_keys_and_a_named_model_gets_none(log, tmp_path):
    own = ["train.epochs=1", "model.hidden=[8]", "table.l2=0", "features.code.buckets=0", "train.batch_size=500"]
    training.train(job(log, *own, data=DATA | {"sparse": ["site"]}), tmp_path / "own")
    found = resolved(tmp_path / "own")
    assert (found.model.name, found.model.hidden, found.model.batch_norm) == ("dnn", [8], True)
    assert (found.table.l2, found.feature("code").buckets, found.train.batch_size) == (0, 0, 500)
    training.train(job(log, "model.name=dnn", "train.epochs=1", "train.batch_size=500"), tmp_path / "named")
    found = resolved(tmp_path / "named")
    assert not any([found.table.l2, found.features, found.model.pieces, found.model.batch_norm, found.model.init])
    with pytest.raises(ConfigError, match=r'model.name was "dnn" and is now "auto"'):
        training.train(job(log, "train.epochs=1", "train.batch_size=500"), tmp_path / "named")


@pytest.mark.parametrize("value", [3.0, np.nan])
def test_a_number_that_never_varied_in_training_does_not_shift_the_scores(tmp_path, value):
    make_rows(500, 0).assign(code=value).to_csv(tmp_path / "train.csv", index=False)
    TEST.to_csv(tmp_path / "test.csv", index=False)
    training.train(job(tmp_path, "train.epochs=1", data=DATA | {"dense": ["code"]}), tmp_path / "run")
    predictor = Predictor(tmp_path / "run")
    np.testing.assert_allclose(predictor.predict(TEST), predictor.predict(TEST.assign(code=value)), rtol=0.05)


def test_the_written_job_can_take_another_table_optimizer(log, tmp_path):
    training.train(job(log, "train.epochs=1", "train.batch_size=500"), tmp_path)
    with pytest.raises(ConfigError, match="set it to 0"):
        jobfile.read(tmp_path / "job.toml", ["table.optimizer=adam"])
    table = jobfile.read(tmp_path / "job.toml", ["table.optimizer=adam", "table.l2=0", "table.lr=0.5"]).table
    assert table.arguments()["optimizer"] == Adam(0.5)


def test_many_rows_get_no_regularisation(log, tmp_path, monkeypatch):
    monkeypatch.setattr(auto, "MANY_ROWS", 1000)
    training.train(job(log, "train.epochs=1", "train.batch_size=500"), tmp_path)
    found = resolved(tmp_path)
    assert (found.model.name, found.model.pieces, found.model.batch_norm, found.table.l2) == ("dnn", 32, False, None)


def test_it_resumes_to_the_same_bits_is_left_alone_when_finished_and_notices_other_keys(log, tmp_path, monkeypatch):
    request = job(log, "train.epochs=2", "train.checkpoint_every=7")
    training.train(request, tmp_path / "whole")
    kill_after(monkeypatch, 40)
    with pytest.raises(Killed):
        training.train(request, tmp_path / "cut")
    with pytest.raises(ConfigError, match=r"model\.dropout"):
        training.train(job(log, "train.epochs=2", "model.dropout=0.5"), tmp_path / "cut")
    training.train(request, tmp_path / "cut")
    assert stored_bytes(tmp_path / "cut/model") == stored_bytes(tmp_path / "whole/model")
    monkeypatch.delattr(training.Trainer, "fit")
    training.train(request, tmp_path / "cut")
    with pytest.raises(ConfigError, match=r"model\.dropout was 0\.2 and is now 0\.5"):
        training.train(job(log, "train.epochs=2", "model.dropout=0.5"), tmp_path / "cut")


def test_workers_and_servers_train_what_one_process_does(log, tmp_path):
    request = job(log, "train.epochs=1")
    (tmp_path / "job.toml").write_text(jobfile.dumps(request))
    run_command("train", tmp_path / "job.toml", "--workers", 2, "--servers", 2, "--out", tmp_path / "four")
    training.train(request, tmp_path / "one")
    np.testing.assert_allclose(*(Predictor(tmp_path / run).predict(TEST) for run in ("one", "four")), atol=1e-4)


def test_a_warm_start_keeps_the_model_and_its_scores_as_numbers_are_added(log, tmp_path, monkeypatch):
    training.train(job(log, "train.epochs=2", data=DATA | {"dense": ["code"]}), tmp_path / "old")
    make_rows(4000, 2).to_csv(tmp_path / "day.csv", index=False)
    next_day = ["train.epochs=1", f"train.init_from={tmp_path / 'old'}", f"data.train={tmp_path / 'day.csv'}"]
    training.train(job(log, *next_day, data=DATA | {"dense": ["code"]}), tmp_path / "without")
    settings = [*next_day, "features.smooth.buckets=5"]
    with pytest.raises(ConfigError, match="in 128 buckets there"):
        training.train(job(log, *settings, "features.code.buckets=4"), tmp_path / "other")
    training.train(job(log, *settings), tmp_path / "learnt")
    monkeypatch.setattr(training.Trainer, "_train_epoch", lambda trainer: None)
    training.train(job(log, *settings), tmp_path / "start")
    scores = {run: Predictor(tmp_path / run).predict(TEST) for run in ("old", "start", "without", "learnt")}
    np.testing.assert_allclose(scores["old"], scores["start"], atol=1e-6)
    assert roc_auc_score(TEST.click, scores["learnt"]) > roc_auc_score(TEST.click, scores["without"]) + 0.01


def test_buckets_let_a_linear_model_follow_a_number_that_acts_like_an_id(log, tmp_path):
    scores = []
    for buckets in (0, 32):
        out = tmp_path / str(buckets)
        training.train(job(log, "model.name=lr", "train.epochs=2", f"features.code.buckets={buckets}"), out)
        scores.append(roc_auc_score(TEST.click, Predictor(out).predict(TEST)))
    assert scores[0] < 0.6 < 0.7 < scores[1]


def test_the_average_follows_the_weights_and_leaves_training_as_it_was():
    layer = torch.nn.Linear(1, 1)
    average = Average(layer, steps=4)
    for step in range(100):
        torch.nn.init.constant_(layer.weight, step)
        average.update()
    with average.in_model():
        assert layer.weight.item() == pytest.approx(99 - 3)
    assert layer.weight.item() == 99


def test_the_written_job_trains_in_another_mode(log, tmp_path):
    training.train(job(log, "train.epochs=1"), tmp_path / "sync")
    options = ["--servers", 1, "--set", "strategy.mode=async", "--out", tmp_path / "async"]
    run_command("train", tmp_path / "sync/job.toml", *options)
    scores = [roc_auc_score(TEST.click, Predictor(tmp_path / run).predict(TEST)) for run in ("sync", "async")]
    assert scores[1] == pytest.approx(scores[0], abs=0.02)


def test_a_file_that_is_sorted_and_not_shuffled_gets_no_batch_norm(tmp_path):
    make_rows(4000, 0).sort_values("code").to_csv(tmp_path / "train.csv", index=False)
    TEST.to_csv(tmp_path / "test.csv", index=False)
    training.train(
        job(tmp_path, "data.shuffle=false", "train.epochs=1", data=DATA | {"sparse": ["site"]}), tmp_path / "run"
    )
    model = resolved(tmp_path / "run").model
    assert (model.name, model.batch_norm) == ("dnn", False)


def test_a_warm_start_on_a_few_rows_keeps_the_scores_calibrated(log, tmp_path):
    training.train(job(log, "train.epochs=2"), tmp_path / "old")
    make_rows(40, 2).sort_values("smooth").tail(4).assign(click=[0, 1, 0, 0]).to_csv(tmp_path / "day.csv", index=False)
    next_day = ["train.epochs=1", f"train.init_from={tmp_path / 'old'}", f"data.train={tmp_path / 'day.csv'}"]
    training.train(job(log, *next_day), tmp_path / "new")
    old, new = (Predictor(tmp_path / run).predict(TEST) for run in ("old", "new"))
    assert new.mean() == pytest.approx(old.mean(), rel=0.15)


def test_weight_decay_leaves_no_weight_on_its_way_to_the_denormal_floats(tmp_path):
    make_rows(4000, 0).assign(code=3.0).to_csv(tmp_path / "train.csv", index=False)
    TEST.to_csv(tmp_path / "test.csv", index=False)
    settings = ["model.name=dnn", "model.hidden=[]", "train.epochs=1", "train.batch_size=4", "train.lr=0.05"]
    numbers = {"label": "click", "dense": ["smooth", "code"], "sparse": []}
    training.train(job(tmp_path, *settings, "train.weight_decay=0.1", data=numbers), tmp_path / "run")
    used, unused = tree.read(Reader(tmp_path / "run/model"), "dense")["deep.dense_weight"][0]
    assert used != 0 and unused == 0
