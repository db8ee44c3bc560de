"""What keeps a job with default settings from a wrong score or a leak."""

import hashlib
import json
import os
import re
import shutil

import numpy as np
import pytest
from jobs.clicks import predict

from oarlock import ConfigError
from oarlock.jobs import jobfile, training
from oarlock.jobs.data import datasets, sources
from oarlock.jobs.folder import RunFolder
from oarlock.jobs.report.page import render
from oarlock.serving import scoring

pytestmark = pytest.mark.usefixtures("lone_worker")


def job_of(folder, *overrides, **data):
    return jobfile.build({"data": {"label": "y"} | data}, overrides, folder=folder, source="test")


def train(folder, *overrides, **data):
    training.train(job_of(folder, *overrides, **data), folder / "run")
    return json.loads((folder / "run" / "metrics.json").read_text())


def write_rows(path, rows, header="y,user,tags"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("\n".join([header, *(",".join(map(str, row)) for row in rows)]) + "\n")
    return path


def usual_rows(count):
    return [(k % 2, f"User{k % 10}", f"a{k % 3}|b{k % 4}") for k in range(count)]


@pytest.fixture(scope="module")
def tagged(tmp_path_factory):
    """A run whose test file has its users in lower case."""
    folder = tmp_path_factory.mktemp("tagged")
    write_rows(folder / "train.csv", usual_rows(200))
    write_rows(folder / "test.csv", [(y, user.lower(), tags) for y, user, tags in usual_rows(50)])
    # FTRL's L1 holds every row at zero, and such a row is still known.
    settings = ["train.epochs=1", "model.name=lr", "table.optimizer=ftrl", "table.l1=1000.0"]
    train(folder, *settings, train="train.csv", valid=0.2, test="test.csv", sparse=["user", "tags"], list_separator="|")
    return folder / "run"


def test_the_shares_of_unknown_ids_are_those_that_sets_give(tagged, tmp_path, caplog):
    caplog.set_level("INFO", "oarlock")
    rng = np.random.default_rng(0)
    users = [f"User{k}" for k in rng.integers(11, size=300)]
    tags = [[f"{rng.choice(['a', 'b'])}{rng.integers(4)}" for _ in range(rng.integers(4))] for _ in users]
    file = write_rows(tmp_path / "rows.csv", [(k % 2, users[k], "|".join(tags[k])) for k in range(300)])
    expected = {
        "user": users.count("User10") / 300,
        "tags": sum(each.count("a3") for each in tags) / sum(map(len, tags)),
    }
    assert scoring.evaluate(tagged, [str(file)])["unknown_ids"] == pytest.approx(expected)
    predict(tagged, file)
    assert f"user {expected['user']:.1%}" in caplog.text
    assert "unknown to the model" not in caplog.text


@pytest.mark.parametrize(
    ("user", "tags", "cause"),
    [
        ("USER1", "a1|b1", "ids in user are unknown.*letter case differs"),
        ("User1", "a1;b1", "ids in tags are unknown.*'a1;b1' is read as one id"),
        ("User1", "\"['a1', 'b1']\"", "ids in tags are unknown.*is read as one id"),
        ("1.5", "a1", "ids in user are unknown.*numbers or dates that a tool has written anew"),
        ("Other1", "a1", "100% of the ids in user are unknown to the model, against 0% in validation.*new ids"),
    ],
)
@pytest.mark.parametrize("score", [predict, lambda run, file: scoring.evaluate(run, [str(file)])])
def test_the_cause_of_many_unknown_ids_is_named(tagged, tmp_path, caplog, score, user, tags, cause):
    score(tagged, write_rows(tmp_path / "rows.csv", [(k % 2, user, tags) for k in range(30)]))
    (warning,) = [record.getMessage() for record in caplog.records if record.levelname == "WARNING"]
    assert re.search(cause, warning)


def test_the_report_has_the_shares_and_the_cause(tagged):
    page = render(RunFolder(tagged))
    assert "user 100.0%, tags 0.0%" in page
    assert "letter case differs" in page


@pytest.mark.parametrize("key", ["valid", "test"])
@pytest.mark.parametrize("link", [shutil.move, shutil.copy, os.link, os.symlink])
@pytest.mark.parametrize("pattern", ["data", "data/*.csv", "file://{}/data"])
def test_a_held_out_file_is_no_training_data_by_any_name(tmp_path, key, link, pattern):
    write_rows(tmp_path / "data/a.csv", usual_rows(5)[::-1])  # Other content of the same size.
    link(write_rows(tmp_path / "held.csv", usual_rows(5)), tmp_path / "data/b.csv")
    held_out = {key: "data/b.csv" if link is shutil.move else "held.csv"}
    (kept,) = sources.separate(
        job_of(tmp_path, train=pattern.format(tmp_path), **held_out), tmp_path / "run"
    ).data.train
    assert kept.endswith("data/a.csv")
    with pytest.raises(ConfigError, match=rf"every training file is also in data\.{key} .*b\.csv"):
        sources.separate(job_of(tmp_path, train="data/b.*", **held_out), tmp_path / "run")


def test_scores_that_were_asked_for_on_the_training_rows_say_so(tmp_path):
    write_rows(tmp_path / "a.csv", usual_rows(40))
    assert train(tmp_path, "train.epochs=1", train="a.csv", test="a.csv", sparse=["user"])["test"]["on_training_rows"]
    page = render(RunFolder(tmp_path / "run"))
    assert "40 training rows, not held out" in page and "ROC on training rows" in page


def test_runs_among_the_data_are_no_data(tmp_path):
    write_rows(tmp_path / "train.csv", usual_rows(40))
    write_rows(tmp_path / "test.csv", usual_rows(10))
    keys = {"train": ".", "test": "test.csv", "sparse": ["user"]}
    metrics = train(tmp_path, "train.epochs=1", **keys)
    assert metrics["rows"] == 40
    scores = write_rows(tmp_path / "run/scores.csv", usual_rows(10))
    assert train(tmp_path, "train.epochs=1", **keys) == metrics
    assert sources.separate(job_of(tmp_path, **keys), tmp_path / "next").data.train == [str(tmp_path / "train.csv")]
    by_url = job_of(tmp_path, **keys | {"train": f"file://{tmp_path}"})
    assert sources.separate(by_url, tmp_path / "next").data.train == [f"file://{tmp_path}/train.csv"]
    assert sources.separate(job_of(tmp_path, train="run"), tmp_path / "run").data.train == [str(scores)]


def lists_and_labels(rng, rows, informative):
    """Each item has an effect. The lists are 100 users' idle histories, or else words that have effects too."""
    effects = np.random.default_rng(0).normal(size=(2, 100))
    lists = [rng.integers(100, size=rng.integers(1, 80)) for _ in range(rows if informative else 100)]
    for row, item in enumerate(rng.integers(30, size=rows)):
        words = lists[row % len(lists)]
        logit = effects[0, item] + informative * effects[1, words].sum() / 4
        yield int(logit + rng.normal() > 0), item, "|".join(map(str, words))


@pytest.mark.parametrize("name", ["lr", "fm"])
def test_a_long_history_does_no_harm(tmp_path, name):
    rng = np.random.default_rng(1)
    for file in ("train.csv", "test.csv"):
        write_rows(tmp_path / file, lists_and_labels(rng, 3000, informative=False), "y,item,history")
    keys = {"train": "../train.csv", "test": "../test.csv", "list_separator": "|"}
    settings = [f"model.name={name}", "train.epochs=4", "train.batch_size=64", "train.checkpoint_every=0"]
    without = train(tmp_path / "without", *settings, sparse=["item"], **keys)["test"]["logloss"]
    assert train(tmp_path / "with", *settings, sparse=["item", "history"], **keys)["test"]["logloss"] < without + 0.01


def test_words_that_each_count_are_still_summed(tmp_path):
    write_rows(tmp_path / "train.csv", lists_and_labels(np.random.default_rng(1), 3000, informative=True))
    job = job_of(tmp_path, "model.name=lr", train="train.csv", sparse=["user", "tags"], list_separator="|")
    assert datasets.open_all(job)[0].table.pooling == "sum"


def test_an_unfinished_run_keeps_the_pooling_that_it_began_with(tmp_path):
    write_rows(tmp_path / "train.csv", lists_and_labels(np.random.default_rng(1), 100, informative=False))
    keys = {"train": "train.csv", "sparse": ["user", "tags"], "list_separator": "|"}
    train(tmp_path, "model.name=fm", "train.epochs=1", "table.pooling=sum", **keys)
    (tmp_path / "run/metrics.json").unlink()
    train(tmp_path, "model.name=fm", "train.epochs=1", **keys)
    assert jobfile.read(tmp_path / "run/job.toml").table.pooling == "sum"


def test_only_the_owners_job_file_holds_a_password(tmp_path):
    command = "PASSWORD=made-up cat"
    write_rows(tmp_path / "train.csv", usual_rows(100))
    settings = ["train.epochs=1", "train.checkpoint_every=2"]
    keys = {"train": "train.csv", "sparse": ["user"], "pipe_command": command}
    train(tmp_path, *settings, **keys)
    folder = RunFolder(tmp_path / "run")
    folder.metrics.unlink()
    shutil.rmtree(folder.path / "checkpoints/step-000000004")
    with pytest.raises(ConfigError, match="pipe_command was") as changed:
        train(tmp_path, *settings, **keys | {"pipe_command": f"{command} -"})
    assert "made-up" not in str(changed.value)
    assert train(tmp_path, *settings, **keys)["rows"] == 100
    (folder.path / "logs/launcher.log").write_text(f"`{command}` failed on ftp://me:made-up@host/a?key=made-up")
    page = render(folder)
    (folder.path / "logs/launcher.log").write_text(page)
    assert hashlib.sha256(command.encode()).hexdigest() in page
    assert [file for file in folder.path.rglob("*.*") if b"made-up" in file.read_bytes()] == [folder.job]
    assert folder.job.stat().st_mode & 0o077 == 0
    assert job_of(tmp_path, train="ftp://me:made-up@host/a?key=made-up").redacted().data.train == ["ftp://host/a"]


def test_a_streamed_job_samples_all_through_its_data(tmp_path):
    write_rows(tmp_path / "train.csv", [(k % 2, k) for k in range(60_000)], header="y,x")
    _, data = datasets.open_all(job_of(tmp_path, train="train.csv", dense=["x"], shuffle=False))
    assert data.sample.dense.mean().item() == pytest.approx(30_000, rel=0.02)


def test_a_model_reads_its_training_encoding_unless_given_another(tmp_path):
    text = "y,city\n" + "1,北京\n0,上海\n" * 50
    (tmp_path / "gbk.csv").write_text(text, encoding="gbk")
    (tmp_path / "utf8.csv").write_text(text, encoding="utf-8")
    train(tmp_path, "train.epochs=1", "model.name=lr", train="gbk.csv", sparse=["city"], encoding="gbk")
    same = scoring.evaluate(tmp_path / "run", [str(tmp_path / "gbk.csv")])
    assert same["unknown_ids"] == {"city": 0}
    assert scoring.evaluate(tmp_path / "run", [str(tmp_path / "utf8.csv")], encoding="utf-8") == same
