"""Jobs and scoring on the files that users have, in this process."""

import gzip
import json
import shutil

import numpy as np
import pandas as pd
import pyarrow.csv
import pyarrow.parquet
import pytest
from jobs.clicks import make_clicks, predict, scores
from sklearn.metrics import roc_auc_score

from oarlock import ConfigError, DataError, Predictor
from oarlock.jobs import jobfile, training
from oarlock.jobs.data import datasets, inference
from oarlock.serving import scoring

pytestmark = pytest.mark.usefixtures("lone_worker")


def job_of(folder, *overrides, **data):
    return inference.name_columns(jobfile.build({"data": data}, overrides, folder=folder, source="test"))


def write_csv(path, table, header=True):
    pyarrow.csv.write_csv(table, path, pyarrow.csv.WriteOptions(include_header=header))
    return path


@pytest.fixture(scope="module")
def of_ids(tmp_path_factory):
    """A model of two text columns, which its schema lists in another order than its file does."""
    folder = tmp_path_factory.mktemp("ids")
    write_csv(folder / "rows.csv", make_clicks(200, 0).select(["item", "user", "click", "request"]))
    keys = {"train": "rows.csv", "label": "click", "sparse": ["user", "item"], "group": "request"}
    training.train(job_of(folder, "train.epochs=1", "model.name=lr", **keys), folder / "run")
    return folder / "run"


def test_a_file_without_a_header_has_the_order_of_the_training_header(clicks, of_ids, tmp_path):
    expected = Predictor(of_ids).predict(clicks.test.to_pydict())
    for columns in (["item", "user", "click", "request"], ["item", "user", "request"], ["item", "user"]):
        file = write_csv(tmp_path / "rows.csv", clicks.test.select(columns), header=False)
        np.testing.assert_array_equal(scores(of_ids, file), expected)


def test_a_renamed_header_is_not_scored(clicks, of_ids, tmp_path):
    file = write_csv(tmp_path / "rows.csv", clicks.test.select(["item", "user"]).rename_columns(["sku", "visitor"]))
    with pytest.raises(DataError, match="line 1: this looks like a header, but it has none of the columns user, item"):
        predict(of_ids, file)


@pytest.mark.parametrize("header", ["", "item,user,click\n"])
def test_every_row_gets_a_line(of_ids, tmp_path, header):
    (tmp_path / "rows.csv").write_text(f"{header}i1,,\n,,\ni2,u1,1\n,,\n")
    lines = predict(of_ids, tmp_path / "rows.csv", keep=["item"])
    assert [line[1] for line in lines] == ["i1", "", "i2", ""]


def test_files_are_scored_as_they_are_given(of_ids, tmp_path):
    for name in "ab":
        (tmp_path / name).write_text(f"user,item\n{name},i1\n")
    text = "".join(scoring.predict(of_ids, [str(tmp_path / name) for name in ("b", "a", "b", "")], ["user"]))
    assert text.split()[1::2] == ["b", "a", "b", "a", "b"]


@pytest.mark.parametrize("header", [True, False])
def test_evaluate_needs_no_group(clicks, of_ids, tmp_path, header):
    file = write_csv(tmp_path / "rows.csv", clicks.test.select(["item", "user", "click"]), header)
    grouped = scoring.evaluate(of_ids, [str(clicks.folder / "test.csv")])
    del grouped["grouped_auc"]
    assert scoring.evaluate(of_ids, [str(file)]) == grouped


def test_a_finished_run_refuses_other_data(clicks, tmp_path):
    parts, text = tmp_path / "parts", (clicks.folder / "train.csv").read_text()
    parts.mkdir()
    (parts / "a").write_text(text)
    settings = tmp_path / "run", f"data.train={parts}", "train.epochs=1"
    metrics = clicks.train(*settings)
    (parts / "a").write_text(text.replace('"r0-300"', '"r0-999"'))
    with pytest.raises(ConfigError, match=r"on different data:\n  data\.train: the content of a has changed"):
        clicks.train(*settings)
    (parts / "a").write_text(text + "\n")
    (parts / "b").write_text(text)
    with pytest.raises(ConfigError, match=rf"a had {len(text):,} bytes and has {len(text) + 1:,}\n.*: b is new"):
        clicks.train(*settings)
    (parts / "b").replace(parts / "a")
    assert clicks.train(*settings) == metrics


def test_an_unfinished_run_refuses_other_data_and_resumes_from_its_own_job_file(clicks, tmp_path):
    test = shutil.copy(clicks.folder / "test.csv", tmp_path)
    settings = tmp_path / "run", f"data.test={test}", "train.epochs=1", "data.pipe_command=cat"
    clicks.train(*settings)
    (tmp_path / "run" / "metrics.json").unlink()
    write_csv(test, clicks.test[:100])
    with pytest.raises(ConfigError, match=r"data\.test: test\.csv had [\d,]+ bytes"):
        clicks.train(*settings)
    shutil.copy(clicks.folder / "test.csv", tmp_path)
    resolved = jobfile.read(tmp_path / "run" / "job.toml")
    first, second = (datasets.open_all(job)[1].train for job in (resolved, jobfile.read(clicks.job, settings[1:])))
    assert first.fingerprint() == second.fingerprint()


def test_the_sample_depends_on_the_rows_and_not_on_their_bytes(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets, "SAMPLE_ROWS", 100)
    table = make_clicks(2000, 0).sort_by("views")
    text = write_csv(tmp_path / "plain", table).read_bytes()
    (tmp_path / "packed").write_bytes(gzip.compress(text))
    pyarrow.parquet.write_table(table, tmp_path / "parquet")
    jobs = [job_of(tmp_path, train=file.name, label="click", dense=["views"]) for file in tmp_path.iterdir()]
    first, *others = (datasets.open_all(job)[1].sample.dense.flatten().tolist() for job in jobs)
    assert others == [first, first]
    assert len(first) == 100
    assert table["views"][700].as_py() < np.median(first) < table["views"][1300].as_py()


@pytest.mark.parametrize(("shuffle", "training_runs"), [(True, 1), (False, 2)])
def test_a_filter_runs_once_for_each_file_and_pass(tmp_path, shuffle, training_runs):
    for name in ("a", "b", "c"):
        (tmp_path / name).write_text(f"y,id\n1,{name}\n0,z\n")
    keys = {"train": ["a", "b"], "test": "c", "label": "y", "sparse": ["id"], "shuffle": shuffle}
    training.train(job_of(tmp_path, "train.epochs=2", pipe_command="tee -a seen", **keys), tmp_path / "run")
    seen = (tmp_path / "seen").read_text()
    assert [seen.count(name) for name in "abc"] == [training_runs + 1, training_runs, 2]  # With a trial of each start.
    with pytest.raises(DataError, match=r"^pipe_command failed with exit status 3"):
        training.train(job_of(tmp_path, pipe_command="exit 3", **keys), tmp_path / "other")


@pytest.mark.parametrize("name", ["dnn", "fm"])
def test_raw_libsvm_values_need_no_preparation(tmp_path, name):
    rng, rows = np.random.default_rng(0), 2000
    income, year, rare, city = *rng.normal(size=(3, rows)), rng.integers(10, 20, rows)
    logit = 1.5 * income + 1.5 * year + np.sin(city * 7)
    labels = (rng.logistic(size=rows) < logit).astype(int)
    cells = [
        {1: 1e5 * np.exp(income[k]), 2: 2000 + 5 * year[k], int(city[k]): 1} | ({3: 1e7} if rare[k] > 1 else {})
        for k in range(rows)
    ]
    lines = [
        f"{label} {' '.join(f'{n}:{value}' for n, value in cell.items())}\n"
        for label, cell in zip(labels, cells, strict=True)
    ]
    (tmp_path / "train").write_text("".join(lines[:1500]))
    (tmp_path / "test").write_text("".join(lines[1500:]))
    job = job_of(tmp_path, f"model.name={name}", "train.epochs=2", train="train", test="test", label="y")
    training.train(job, tmp_path / "run")
    auc = json.loads((tmp_path / "run" / "metrics.json").read_text())["test"]["auc"]
    assert auc > roc_auc_score(labels[1500:], logit[1500:]) - 0.02
    assert roc_auc_score(labels[1500:], Predictor(tmp_path / "run").predict({"ids": cells[1500:]})) == pytest.approx(
        auc
    )


@pytest.mark.parametrize("columns", [{}, {"dense": ["time"], "sparse": ["tags", "coupon"]}])
def test_times_lists_and_late_columns_are_read_whether_or_not_the_job_names_them(tmp_path, columns):
    rng = np.random.default_rng(0)
    for day in (1, 2):
        frame = pd.DataFrame({"time": 1_767_000_000 + rng.integers(0, 100, 600)})
        tags = [rng.integers(0, 40, rng.integers(1, 5)).tolist() for _ in range(600)]
        frame = frame.assign(tags=tags, y=(frame.time % 1000 > 50) & (np.array(list(map(min, tags))) < 20))
        (tmp_path / f"day{day}").mkdir()
        frame[:300].to_csv(tmp_path / f"day{day}" / "a.csv", index=False)
        frame[300:].assign(coupon="A").to_csv(tmp_path / f"day{day}" / "b.csv", index=False)
    training.train(job_of(tmp_path, "train.epochs=8", train="day1", label="y", **columns), tmp_path / "first")
    training.train(
        job_of(tmp_path, "train.epochs=1", "train.init_from=first", train="day2", label="y", **columns),
        tmp_path / "second",
    )
    first, second = Predictor(tmp_path / "first"), Predictor(tmp_path / "second")
    assert first.schema == second.schema and roc_auc_score(frame.y, first.predict(frame)) > 0.97
    frame.to_json(tmp_path / "rows.jsonl", orient="records", lines=True)
    np.testing.assert_allclose(scores(tmp_path / "first", tmp_path / "rows.jsonl"), first.predict(frame), rtol=1e-5)
    with pytest.raises(ConfigError, match=r"time: .* from 5 here"):
        keys = {"train": "day2", "label": "y", "dense": ["time"], "origins": {"time": 5}}
        training.train(job_of(tmp_path, "train.init_from=first", **keys), tmp_path / "third")


def test_a_job_of_one_class_stops_but_a_rare_class_is_found(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets, "SAMPLE_ROWS", 5)
    (tmp_path / "rows.csv").write_text("rating,x\n" + "1,0.5\n2,1.5\n" * 500 + "5,0.5\n")
    keys = {"train": "rows.csv", "label": "rating", "dense": ["x"]}
    assert not datasets.open_all(job_of(tmp_path, "train.epochs=1", positive=[4, 5], **keys))[1].sample.label.any()
    with pytest.raises(DataError, match=r"'rating' is 0 in every training row, where '4,5' means 1"):
        datasets.open_all(job_of(tmp_path, positive="4,5", **keys))
