"""The commands, in processes of their own."""

import json
import sys
import tomllib

import numpy as np
import pyarrow.csv
import pytest
from processes import OARLOCK, finish, free_port, oarlock, run, started
from sklearn.metrics import roc_auc_score

from oarlock import Predictor


def test_the_demo_reaches_its_auc_and_predict_reproduces_it(tmp_path):
    said = oarlock("demo", cwd=tmp_path).stdout
    out = tmp_path / "runs" / "demo"
    test = json.loads((out / "metrics.json").read_text())["test"]
    assert test["rows"] == 327_346 // 4
    assert test["auc"] >= 0.805
    assert json.loads((out / "status.json").read_text())["pids"].keys() == {"worker-0", "worker-1", "server-0"}
    suggested = said.splitlines()[-1].split()[1:]
    scores = np.array(oarlock(*suggested, cwd=tmp_path).stdout.split(), float)
    labels = pyarrow.csv.read_csv(out / "data" / "test.csv")["late"]
    assert roc_auc_score(labels, scores) == pytest.approx(test["auc"], abs=1e-6)


def test_three_workers_and_two_servers_train_what_one_process_does(clicks, tmp_path, lone_worker):
    # 1,281 rows leave a last batch of one row, so two workers get none.
    settings = ["train.epochs=1", "model.name=deepfm", "data.weight=w", 'data.label=["click", "buy"]']
    alone = clicks.train(tmp_path / "alone", *settings)
    flags = [f"--set={setting}" for setting in settings]
    oarlock("train", clicks.job, "--out", tmp_path / "many", "--workers", 3, "--servers", 2, *flags)
    many = json.loads((tmp_path / "many" / "metrics.json").read_text())
    assert (many["rows"], many["table_rows"], many["test"]["rows"]) == (1281, 55, 600)
    for key in ("auc", "logloss"):
        assert many["test"][key] == pytest.approx(alone["test"][key], abs=1e-4)
    one, other = (Predictor(tmp_path / name).predict(clicks.test.to_pydict()) for name in ("alone", "many"))
    np.testing.assert_allclose(one, other, atol=1e-5)


def test_hosts_with_different_jobs_are_refused(clicks, tmp_path):
    host = [*OARLOCK, "train", clicks.job, "--out", tmp_path, "--nnodes", 2, "--master", f"127.0.0.1:{free_port()}"]
    with started(host) as first, started([*host, "--node-rank", 1, "--set", "train.epochs=1"]) as second:
        for result in (finish(first, check=False), finish(second, check=False)):
            assert result.returncode == 1
            assert "workers 0 and 1 differ in" in result.stderr
            assert "train.epochs" in result.stderr


def test_training_needs_no_job_file_and_the_launcher_no_torch(clicks, tmp_path):
    arguments = ["train", clicks.folder / "train.csv", "--label", "click", "--ignore", "w,buy", "--sparse", "age"]
    script = "import sys, oarlock.cli; oarlock.cli.app(standalone_mode=False); assert 'torch' not in sys.modules"
    first = run([sys.executable, "-c", script, *arguments], cwd=tmp_path)
    out = tmp_path / "runs" / "train"
    data = tomllib.loads((out / "job.toml").read_text())["data"]
    assert (data["dense"], data["sparse"], data["ignore"]) == (
        ["views"],
        ["user", "item", "age"],
        ["request", "w", "buy"],
    )
    test = json.loads((out / "metrics.json").read_text())["test"]
    assert 100 < test["rows"] < 160
    assert f"AUC {test['auc']:.4f}" in first.stdout

    again = oarlock(*arguments, cwd=tmp_path)
    assert "already finished" in again.stderr
    assert "Sparse (as asked): age" in again.stderr
    assert again.stdout == first.stdout
    scores = json.loads(oarlock("evaluate", out / "model", clicks.folder / "test.csv").stdout)
    assert scores.keys() == {"rows", "auc", "logloss"}
    assert scores["auc"] > 0.7


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["train", "train.csv"], "--label NAME"),
        (["train", "train.csv", "--label", "clik"], "Did you mean 'click'?"),
        (["train", "absent.toml"], "cannot read the job file absent.toml"),
        (["train", "job.toml", "--sparse", "age"], "--set data.sparse="),
        (["train", "job.toml", "--set", "data.train=absent.csv"], "absent.csv: there is no such file"),
    ],
)
def test_a_mistake_gives_a_message_and_no_traceback(clicks, tmp_path, arguments, words):
    result = oarlock(*arguments, "--out", tmp_path / "run", cwd=clicks.folder, check=False)
    assert result.returncode == 1
    assert result.stderr.count(words) == 1
    assert "Traceback" not in result.stderr
    assert not (tmp_path / "run").exists()
