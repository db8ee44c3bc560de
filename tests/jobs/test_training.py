"""Whole jobs, in this process."""

import itertools
import json
import shutil
import tomllib

import numpy as np
import pyarrow.compute
import pyarrow.csv
import pyarrow.parquet
import pytest
from jobs.clicks import predict, scores
from jobs.kills import Killed
from sklearn.metrics import log_loss, roc_auc_score

from oarlock import ConfigError, DataError, Predictor, SparseEmbedding, StoreError, fleet
from oarlock.checkpoint import Reader
from oarlock.jobs import jobfile, training
from oarlock.jobs.data import datasets, inference
from oarlock.jobs.folder import RunFolder
from oarlock.serving import loading, scoring
from oarlock.tasks.objective import Objective

pytestmark = pytest.mark.usefixtures("lone_worker")


@pytest.fixture(scope="module")
def trained(clicks, tmp_path_factory):
    out = tmp_path_factory.mktemp("run")
    clicks.train(out, "train.epochs=2")
    return out


@pytest.mark.parametrize("name", ["lr", "fm", "dnn", "wide_deep", "deepfm", "dcn"])
def test_each_model_learns_from_raw_columns_and_reports_what_it_predicts(clicks, tmp_path, name):
    metrics = clicks.train(tmp_path, f"model.name={name}", "train.epochs=6", "train.checkpoint_every=0")
    predicted, labels = scores(tmp_path / "model", clicks.folder / "test.csv"), clicks.test["click"].to_numpy()
    expected = {"rows": 600, "auc": roc_auc_score(labels, predicted), "logloss": log_loss(labels, predicted)}
    expected["calibration"] = predicted.sum() / labels.sum()
    assert metrics["test"].pop("unknown_ids") == {"user": 0, "item": 0}
    assert metrics["test"] == pytest.approx(expected, abs=1e-9)
    assert expected["auc"] > 0.82
    assert (metrics["rows"], metrics["table_rows"], metrics["restarts"]) == (6 * 1281, 55, 0)


@pytest.mark.parametrize(("empty", "table_rows", "auc"), [("dense", 55, 0.6), ("sparse", 0, 0.75)])
def test_one_kind_of_column_is_enough(clicks, tmp_path, empty, table_rows, auc):
    metrics = clicks.train(tmp_path, f"data.{empty}=[]", "model.name=deepfm", "train.epochs=3")
    assert metrics["table_rows"] == table_rows
    assert metrics["test"]["auc"] > auc


def test_several_labels_with_weights(clicks, tmp_path):
    settings = ['data.label=["click", "buy"]', "data.weight=w", "data.group=user", "table.show_click=true"]
    metrics = clicks.train(tmp_path, *settings, "train.epochs=4")["test"]
    predicted = scores(tmp_path, clicks.folder / "test.csv")
    for column, name in zip(predicted.T, ("click", "buy"), strict=True):
        auc = roc_auc_score(clicks.test[name], column, sample_weight=clicks.test["w"])
        assert metrics["labels"][name]["auc"] == pytest.approx(auc)
        assert auc > 0.75


def test_weights_count_in_the_loss(tmp_path):
    (tmp_path / "rows.csv").write_text("y,w,id\n" + "1,3,a\n0,1,a\n" * 200)
    data = {"train": "rows.csv", "label": "y", "weight": "w", "sparse": ["id"], "shuffle": False}
    values = {"data": data, "model": {"name": "lr"}, "train": {"epochs": 5, "batch_size": 10}}
    training.train(jobfile.build(values, folder=tmp_path, source="test"), tmp_path / "run")
    assert Predictor(tmp_path / "run").predict({"id": ["a"]}) == pytest.approx([0.75], abs=0.01)


def test_early_stopping_keeps_the_best_epoch_and_lowers_every_rate(clicks, tmp_path, monkeypatch):
    rates, train_epoch = [], training.Trainer._train_epoch

    def watched(trainer):
        rates.append([group["lr"] for group in trainer.optimizer.param_groups])
        train_epoch(trainer)

    monkeypatch.setattr(training.Trainer, "_train_epoch", watched)
    # An id for each row lets the model overfit.
    settings = ['data.sparse=["user", "request"]', "data.valid=test.csv", "train.lr_decay=0.5"]
    stopped = clicks.train(tmp_path / "stopped", *settings)
    assert stopped["epochs"] == stopped["best_epoch"] + 2 == len(rates)
    assert rates[0] == [0.01, 0.02]
    assert rates[-1] == [rate / 2 for rate in rates[-2]]
    cut = clicks.train(tmp_path / "cut", *settings, f"train.epochs={stopped['best_epoch']}")
    assert cut["test"] == stopped["test"]


def test_without_validation_rows_the_last_epoch_is_kept(clicks, tmp_path):
    stopped = clicks.train(tmp_path / "stopped", "data.valid=1e-9")
    assert stopped["valid"]["rows"] == 0
    assert stopped["epochs"] == stopped["best_epoch"] == 3
    assert stopped["test"] == clicks.train(tmp_path / "fixed", "train.epochs=3")["test"]


# Six steps an epoch, with checkpoints among them, and all the state that a resumed job must restore.
FRAGILE = [
    "train.checkpoint_every=4",
    "model.dropout=0.2",
    "model.batch_norm=true",
    "train.lr=0.03",
    "train.batch_size=200",
]


@pytest.fixture(scope="module")
def unbroken(clicks, tmp_path_factory):
    out = tmp_path_factory.mktemp("unbroken")
    metrics = clicks.train(out, *FRAGILE)
    assert metrics["epochs"] > metrics["best_epoch"] > 1
    return metrics, predict(out, clicks.folder / "test.csv")


@pytest.mark.parametrize(
    ("owner", "name", "call"),
    [(Objective, "loss", 11), (fleet, "save", 1), (fleet, "save", 2), (fleet, "load", 1), (RunFolder, "write_job", 1)],
    ids=["within an epoch", "after the first best", "after a later best", "at the very end", "at the start"],
)
def test_a_job_that_is_cut_off_resumes_to_the_same_bits(clicks, unbroken, tmp_path, monkeypatch, owner, name, call):
    whole, lines = unbroken
    original, calls = getattr(owner, name), iter(range(1, 10**6))

    def fatal(*arguments, **named):
        result = original(*arguments, **named)
        if next(calls) == call:
            raise Killed
        return result

    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(owner, name, fatal)
        clicks.train(tmp_path / "cut", *FRAGILE)
    assert not (tmp_path / "cut" / "metrics.json").exists()
    resumed = clicks.train(tmp_path / "cut", *FRAGILE)
    for key in ("rows", "epochs", "best_epoch", "valid", "test"):
        assert resumed[key] == whole[key]
    assert resumed["restarts"] == 1
    assert predict(tmp_path / "cut", clicks.folder / "test.csv") == lines


def test_a_job_gets_past_a_bad_row_by_an_allowance_or_by_mended_data_that_has_moved(clicks, tmp_path, monkeypatch):
    monkeypatch.setattr(datasets, "SAMPLE_ROWS", 100)
    lines = (clicks.folder / "train.csv").read_text().splitlines(keepends=True)
    (tmp_path / "train.csv").write_text("".join([*lines[:1000], "spoilt\n", *lines[1001:]]))
    settings = ["data.shuffle=false", "train.epochs=1", "train.checkpoint_every=10"]
    spoilt = [*settings, f"data.train={tmp_path / 'train.csv'}"]
    with pytest.raises(DataError, match="line 1001"):
        clicks.train(tmp_path / "mended", *spoilt)
    shutil.copytree(tmp_path / "mended", tmp_path / "allowed")
    allowed = clicks.train(tmp_path / "allowed", *spoilt, "data.max_bad_rows=1")
    assert (allowed["rows"], allowed["restarts"]) == (1280, 1)
    with pytest.raises(ConfigError, match=r"(?s)data\.train: train\.csv had.*OARLOCK_ACCEPT_CHANGED_DATA=1"):
        clicks.train(tmp_path / "mended", *settings)
    monkeypatch.setenv("OARLOCK_ACCEPT_CHANGED_DATA", "1")
    assert clicks.train(tmp_path / "mended", *settings)["test"] == clicks.train(tmp_path / "whole", *settings)["test"]


def test_a_users_meta_cannot_clash_with_the_jobs(clicks, trained, tmp_path):
    model = fleet.load(trained / "model", loading.rebuild(Reader(trained / "model"), None).model)
    fleet.save(tmp_path / "delta", model, parent=trained / "model", meta={"job": "nightly", "hash": "3f2a"})
    assert predict(tmp_path / "delta", clicks.folder / "test.csv") == predict(trained, clicks.folder / "test.csv")
    fleet.save(shutil.copytree(trained, tmp_path / "run") / "model", model)
    with pytest.raises(ConfigError, match="has been replaced"):
        clicks.train(tmp_path / "run", "train.epochs=2")


def test_the_table_shrinks_on_schedule(clicks, tmp_path):
    settings = ['data.sparse=["request"]', "data.shuffle=false", "table.shrink_every=10", "table.shrink_max_idle=2"]
    # Steps 19 and 20 survive the shrink after step 20, and step 21 has one row.
    assert clicks.train(tmp_path, *settings, "train.epochs=1")["table_rows"] == 2 * 64 + 1


def test_the_resolved_job_trains_the_same_model(clicks, trained, tmp_path):
    resolved = tomllib.loads((trained / "job.toml").read_text())
    assert (resolved["data"]["format"], resolved["data"]["shuffle"], resolved["table"]["lr"]) == ("csv", True, 0.02)
    training.train(jobfile.read(trained / "job.toml"), tmp_path)
    assert predict(tmp_path, clicks.folder / "test.csv") == predict(trained, clicks.folder / "test.csv")


def test_a_finished_run_is_left_alone(clicks, trained):
    before = {path: path.stat().st_mtime_ns for path in trained.rglob("*")}
    clicks.train(trained, "train.epochs=2", "train.checkpoint_every=5")
    training.train(jobfile.read(trained / "job.toml"), trained)
    with pytest.raises(ConfigError, match=r"train\.epochs was 2 and is now 3"):
        clicks.train(trained, "train.epochs=3")
    without_batch_size = jobfile.read(clicks.job, ["train.epochs=2"])
    without_batch_size.train.batch_size = None
    with pytest.raises(ConfigError, match=r"train\.batch_size was 64 and is now left out"):
        training.train(without_batch_size, trained)
    assert before == {path: path.stat().st_mtime_ns for path in trained.rglob("*")}


def test_a_run_never_replaces_the_users_own_job_file(clicks):
    with pytest.raises(ConfigError, match=r"would overwrite .*job\.toml"):
        clicks.train(clicks.folder)


def test_a_wrong_test_file_is_found_before_training(clicks, tmp_path):
    pyarrow.csv.write_csv(clicks.test.drop_columns("item"), tmp_path / "test.csv")
    with pytest.raises(DataError, match="no column 'item'"):
        clicks.train(tmp_path / "run", f"data.test={tmp_path / 'test.csv'}")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(("rows", "ids", "batch_size", "rate"), [(50, 320, 32, 0.002), (30_000, 2, 256, 0.02)])
def test_defaults_follow_the_data(tmp_path, rows, ids, batch_size, rate):
    (tmp_path / "rows").write_text("".join(f"1 {row % 2} {ids}{' 7' * ids}\n" for row in range(rows)))
    values = {"data": {"train": "rows", "label": "y", "sparse": ["ids"]}, "model": {"name": "deepfm"}}
    job = datasets.open_all(jobfile.build(values, folder=tmp_path, source="test"))[0]
    assert (job.data.format, job.train.batch_size, job.table.lr) == ("multislot", batch_size, rate)


def test_inference_leaves_columns_that_have_another_role(clicks):
    data = {"train": "train.csv", "label": ["click", "buy"], "weight": "w", "keep": ["item"]}
    job = inference.name_columns(jobfile.build({"data": data}, folder=clicks.folder, source="test"))
    assert (job.data.dense, job.data.sparse, job.data.ignore) == (["views", "age"], ["user"], ["request"])


def test_scores_do_not_depend_on_the_label_the_column_order_or_the_format(clicks, trained, tmp_path):
    expected = scores(trained, clicks.folder / "test.csv")
    features = clicks.test.select(["item", "age", "user", "views"])
    pyarrow.csv.write_csv(features, tmp_path / "rows.csv")
    pyarrow.parquet.write_table(features, tmp_path / "rows.parquet")
    for file in tmp_path.iterdir():
        np.testing.assert_array_equal(scores(trained, file), expected)
    np.testing.assert_array_equal(Predictor(trained / "model").predict(features.to_pydict()), expected)
    with pytest.raises(ConfigError, match="would know none of the ids"):
        predict(trained, tmp_path / "rows.csv", format="slot")


def test_a_skipped_row_never_shifts_the_scores_silently(trained, tmp_path):
    file = tmp_path / "rows.csv"
    file.write_text('request,user,item,views,age\n"a\tb",u1,i1,5,30\nc,u2,i1,many,30\nd,u3,i1,5,30\n')
    with pytest.raises(DataError, match="line 3"):
        predict(trained, file)
    with pytest.raises(ConfigError, match="needs --keep"):
        predict(trained, file, max_bad_rows=1)
    lines = predict(trained, file, max_bad_rows=1, keep=["request", "user"])
    assert [line[1:] for line in lines] == [[r"a\tb", "u1"], ["d", "u3"]]


def test_kept_values_can_be_unescaped(trained, tmp_path):
    notes = ["".join(letters) for letters in itertools.product("\\\t\n\rtn", repeat=3)]
    rows = {"note": notes} | {name: [1] * len(notes) for name in ("user", "item", "views", "age")}
    pyarrow.parquet.write_table(pyarrow.table(rows), tmp_path / "rows.parquet")
    lines = predict(trained, tmp_path / "rows.parquet", keep=["note"])
    assert [note.encode().decode("unicode_escape") for _, note in lines] == notes


def test_one_class_gives_valid_json_and_a_warning(clicks, trained, tmp_path, caplog):
    pyarrow.csv.write_csv(clicks.test.filter(pyarrow.compute.field("click") == 1), tmp_path / "rows.csv")
    assert (
        json.loads(json.dumps(scoring.evaluate(trained, [str(tmp_path / "rows.csv")]), allow_nan=False))["auc"] is None
    )
    assert "only one class" in caplog.text


def test_a_filter_runs_beside_the_job_file_and_only_when_named(tmp_path):
    (tmp_path / "rows").write_text("yes a\nno b\n" * 50)
    (tmp_path / "convert.sed").write_text("s/yes a/1 1 1 7/\ns/no b/1 0 1 8/\n")
    data = {"train": "rows", "label": "y", "sparse": ["id"], "pipe_command": "sed -f convert.sed"}
    training.train(jobfile.build({"data": data}, ["train.epochs=5"], folder=tmp_path, source="test"), tmp_path / "run")
    files = [str(tmp_path / "rows")]
    with pytest.raises(DataError, match=r"trained through a pipe_command"):
        scoring.evaluate(tmp_path / "run", files)
    assert scoring.evaluate(tmp_path / "run", files, pipe_command=f"sed -f {tmp_path}/convert.sed")["auc"] == 1


def test_models_that_cannot_be_rebuilt_are_refused(trained, tmp_path):
    fleet.save(tmp_path / "own", SparseEmbedding(2))
    with pytest.raises(StoreError, match=r"fleet\.load"):
        Predictor(tmp_path / "own")
    record = Reader(trained / "model").meta["oarlock_job"] | {"hash": "sha9"}
    fleet.save(tmp_path / "later", SparseEmbedding(2), meta={"oarlock_job": record})
    with pytest.raises(StoreError, match="sha9"):
        Predictor(tmp_path / "later")
