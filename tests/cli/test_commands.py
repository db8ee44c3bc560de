"""The commands: in processes of their own where that matters, since a worker takes seconds to start."""

import json
import sys
import tomllib

import numpy as np
import pyarrow.csv
import pytest
from processes import OARLOCK, finish, free_port, oarlock, run, started
from sklearn.metrics import roc_auc_score
from traces import Trace

from oarlock import Predictor, cli, launch
from oarlock.parallel.job import roles
from oarlock.runtime import environment


@pytest.fixture
def command(lone_worker, tmp_path, monkeypatch, capsys):
    """Runs `oarlock ARGUMENTS` in this process, as the one worker of a job that torchrun might have started."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(environment, "described", lambda: True)
    monkeypatch.setattr(roles, "fail", lambda error: None)  # This process has more jobs to run.

    def call(*arguments, status=0):
        monkeypatch.setattr(sys, "argv", ["oarlock", *map(str, arguments)])
        with pytest.raises(SystemExit) as ended:
            cli.main()
        said = capsys.readouterr()
        assert ended.value.code == status, said.err
        return said

    return call


@pytest.mark.slow
def test_the_demo_reaches_its_auc_and_predict_reproduces_it(tmp_path):
    said = oarlock("demo", "--profile", cwd=tmp_path).stdout
    out = tmp_path / "runs" / "demo"
    test = json.loads((out / "metrics.json").read_text())["test"]
    assert test["rows"] == 327_346 // 4
    assert test["auc"] >= 0.805
    assert json.loads((out / "status.json").read_text())["pids"].keys() == {"worker-0", "worker-1", "server-0"}
    assert Trace(out / "trace.json").processes == {"worker 0", "worker 1", "server 0"}
    report = (out / "report.html").read_text()
    assert all(words in report for words in (">worker 0<", ">worker 1<", "ROC on test rows", "A step takes"))
    suggested = said.splitlines()[-1].split()[1:]
    scores = np.array(oarlock(*suggested, cwd=tmp_path).stdout.split(), float)
    labels = pyarrow.csv.read_csv(out / "data" / "test.csv")["late"]
    assert roc_auc_score(labels, scores) == pytest.approx(test["auc"], abs=1e-6)


def test_three_workers_and_two_servers_train_what_one_process_does(clicks, command, tmp_path):
    # 1,281 rows leave a last batch of one row, so two workers get none.
    settings = ["train.epochs=1", "train.batch_size=64", "model.name=deepfm", "model.hidden=[16]", "data.weight=w"]
    settings.append("data.group=item")
    arguments = ["train", clicks.folder / "train.csv", "--label", "click", "--test", clicks.folder / "test.csv"]
    arguments += [f"--set={setting}" for setting in (*settings, 'data.label=["click", "buy"]')]
    command(*arguments, "--out", "alone")
    script = "import sys, oarlock.cli; oarlock.cli.app(standalone_mode=False); assert 'torch' not in sys.modules"
    arguments += ["--out", "many", "--workers", 3, "--servers", 2]
    first, again = run([sys.executable, "-c", script, *arguments], cwd=tmp_path), oarlock(*arguments, cwd=tmp_path)
    assert "already finished" in again.stderr
    assert again.stdout == first.stdout
    alone, many = (json.loads((tmp_path / name / "metrics.json").read_text()) for name in ("alone", "many"))
    assert (many["rows"], many["table_rows"], many["test"]["rows"]) == (1281, 55, 600)
    for key in ("auc", "logloss", "calibration", "grouped_auc"):
        assert many["test"][key] == pytest.approx(alone["test"][key], abs=1e-4)
    assert many["test"]["unknown_ids"] == alone["test"]["unknown_ids"]
    one, other = (Predictor(tmp_path / name).predict(clicks.test.to_pydict()) for name in ("alone", "many"))
    np.testing.assert_allclose(one, other, atol=1e-5)


def test_hosts_with_different_jobs_are_refused_once_and_without_a_traceback(clicks, tmp_path):
    host = [*OARLOCK, "train", clicks.job, "--out", tmp_path, "--nnodes", 2, "--master", f"127.0.0.1:{free_port()}"]
    with started(host) as first, started([*host, "--node-rank", 1, "--set", "train.epochs=1"]) as second:
        for result in (finish(first, check=False), finish(second, check=False)):
            assert result.returncode == 1
            assert result.stderr.count("workers 0 and 1 differ in") == 1
            assert "train.epochs" in result.stderr
            assert "Traceback" not in result.stderr


def test_training_needs_no_job_file(clicks, command, tmp_path, caplog):
    said = command("train", clicks.folder / "train.csv", "--label", "click", "--ignore", "w,buy", "--sparse", "age")
    out = tmp_path / "runs" / "train"
    data = tomllib.loads((out / "job.toml").read_text())["data"]
    assert (data["dense"], data["sparse"]) == (["views"], ["user", "item", "age"])
    assert data["ignore"] == ["request", "w", "buy"]
    assert "Sparse (as asked): age" in caplog.text
    test = json.loads((out / "metrics.json").read_text())["test"]
    assert 100 < test["rows"] < 160
    assert f"AUC {test['auc']:.4f}" in said.out
    scores = json.loads(command("evaluate", out / "model", clicks.folder / "test.csv").out)
    assert scores.keys() == {"rows", "auc", "logloss", "calibration", "unknown_ids"}
    assert scores["auc"] > 0.7


def test_under_a_scheduler_a_layout_is_never_dropped_in_silence(clicks, command, monkeypatch, caplog):
    monkeypatch.setattr(launch, "supervise", lambda command, layout, folder: 40 + layout.workers)
    command("train", clicks.job, "--workers", 3, "--nnodes", 2, "--node-rank", 1, "--master", "127.0.0.1:1", status=43)
    command("train", clicks.job, "--workers", 3, "--set", "data.label=absent", status=1)
    assert "--workers and --servers are ignored" in caplog.text


def test_the_separator_and_quoting_are_stored_and_can_be_replaced(command, tmp_path):
    (tmp_path / "rows").write_text("y::size\n" + '1::"big\n0::5"\n' * 20)
    (tmp_path / "tabs").write_text('size\tid\n"""big"\t1\n')
    command("train", "rows", "--label", "y", "--separator", "::", "--no-quoting", "--set", "train.epochs=1")
    lines = command("predict", "runs/rows", "rows").out.split()
    assert len(lines) == 40
    other = command("predict", "runs/rows", "tabs", "--separator", r"\t", "--quoting").out
    assert float(other) == pytest.approx(float(lines[0]), abs=1e-6) != float(lines[1])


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
def test_a_mistake_gives_a_message_and_no_traceback(clicks, command, tmp_path, monkeypatch, arguments, words):
    monkeypatch.chdir(clicks.folder)
    assert command(*arguments, "--out", tmp_path / "run", status=1).err.count(words) == 1
    assert not (tmp_path / "run").exists()
