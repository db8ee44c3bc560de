"""Jobs with a class of the user's, jobs that go on from yesterday's, and the metrics that they report."""

import json
import shutil
import textwrap
import tomllib
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv
import pytest
import torch
from jobs.clicks import make_clicks
from jobs.kills import Killed, kill_after
from processes import oarlock as run_command
from processes import stored_bytes
from sklearn.metrics import roc_auc_score
from typer.testing import CliRunner

from oarlock import ConfigError, Predictor, QueueDataset, fleet
from oarlock.checkpoint import Reader
from oarlock.cli import app
from oarlock.jobs import modules, start
from oarlock.runtime import environment

JOB = """
[data]
train = "day1.csv"
label = "click"
dense = ["views", "age"]
sparse = ["user", "item", "request"]
shuffle = false
[train]
batch_size = 64
epochs = 1
lr = 0.01
checkpoint_every = 0
"""
NET = """
    import pathlib, torch, oarlock
    from beside import head
    pathlib.Path(__file__).with_name("ran").touch()

    class Net(torch.nn.Module):
        def __init__(self, schema, table, transform, dim=3, width=1):
            super().__init__()
            self.users, self.items, self.transform = table(dim), table(dim), transform
            self.head = head(2 * dim + transform.width, width)

        def forward(self, batch):
            fields = [self.users(batch.sparse["user"]), self.items(batch.sparse["item"])]
            return self.head(torch.cat([*fields, self.transform(batch.dense)], 1))

    class Plain(torch.nn.Module):
        def __init__(self, dim=1):
            super().__init__()
            self.embed = oarlock.SparseEmbedding(dim)

        def forward(self, batch):
            return self.embed(batch.sparse).sum(1)

    class Needy(Plain):
        def __init__(self, heads): ...

    def forgetful(transform):
        return Plain()
"""
BESIDE = "from torch import nn\nhead = lambda n, width: nn.Sequential(nn.Linear(n, width), nn.Linear(width, 1))\n"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch, lone_worker):
    """Commands run in this process, as the one worker of a job, and draw no report."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(environment, "described", lambda: True)
    monkeypatch.setattr(start, "_results", lambda folder: folder.read_metrics())
    for name, text in {"job.toml": JOB, "net.py": textwrap.dedent(NET), "beside.py": BESIDE}.items():
        Path(name).write_text(text)
    for day, rows in ((1, 640), (2, 500)):
        pyarrow.csv.write_csv(make_clicks(rows, day), f"day{day}.csv")


def command(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout


def train(out, *settings, after=None):
    extra = [f"--set={setting}" for setting in settings] + (["--init-from", after] if after else [])
    return command("train", "job.toml", "--out", out, *extra)


def test_a_users_class_trains_on_two_workers_and_runs_only_when_named():
    settings = ["model.name=net.py:Net", "model.arguments.width=5", "table.optimizer=adam", "train.epochs=4"]
    settings += ["data.test=day2.csv"]
    train("one", *settings)
    Path("elsewhere").mkdir()
    run_command("train", "../one/job.toml", "--out", "../two", "--workers", 2, cwd="elsewhere")
    one, two = (json.loads(Path(name, "metrics.json").read_text()) for name in ("one", "two"))
    assert one["test"]["unknown_ids"] == two["test"].pop("unknown_ids") == {"user": 0, "item": 0, "request": 1}
    assert one["test"]["auc"] > 0.8 and one["table_rows"] == 55
    assert two["test"] == pytest.approx(
        {key: one["test"][key] for key in ("rows", "auc", "logloss", "calibration")}, abs=1e-4
    )
    tables = Reader("two/model").describe()["tables"]
    assert [(table["dim"], table["optimizer"]["kind"]) for table in tables.values()] == [(3, "adam")] * 2

    Path("ran").unlink()
    for attempt in (
        lambda: command("evaluate", "one", "day2.csv"),
        lambda: command("predict", "one", "day2.csv"),
        lambda: Predictor("one"),
    ):
        with pytest.raises(ConfigError, match=r"--module /.*/net\.py:Net"):
            attempt()
    with pytest.raises(ConfigError, match=r"model\.name: Net there, dnn here"):
        train("built-in", after="one")
    assert command("inspect", "one/model") and not Path("ran").exists()

    Path("net.py").rename("moved.py")
    assert json.loads(command("evaluate", "one", "day2.csv", "--module", "moved.py:Net")) == one["test"]
    printed = np.array(command("predict", "one", "day2.csv", "--module", "moved.py:Net").split(), float)
    np.testing.assert_array_equal(Predictor("one", "moved.py:Net").predict(pd.read_csv("day2.csv")), printed)
    Path("net.py").write_text(Path("moved.py").read_text().replace("dim=3", "dim=4"))
    with pytest.raises(ConfigError, match="of different code"):
        train("one", *settings)


def test_a_plain_module_is_stored_as_a_script_would_store_it():
    train("run", "model.name=net.py:Plain", "table.shrink_every=10", "table.shrink_max_idle=1")
    assert "lr" not in tomllib.loads(Path("run/job.toml").read_text())["table"]
    assert 64 < len(fleet.load("run/model", modules.find("net.py:Plain")()).embed) <= 64 + 55


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        (["model.name=nett.py:Net"], "there is no file"),
        (["model.name=net.py:Nett"], "it defines Net, Plain, Needy"),
        (["model.name=net.py"], "or 'file.py:Class'"),
        (["model.name=net.py:Needy"], "cannot build Needy: missing a required argument: 'heads'"),
        (["model.name=net.py:Net", "model.arguments.depth=2"], "unexpected keyword argument 'depth'"),
        (["model.name=net.py:Plain", "table.lr=0.1"], "table.lr would do nothing"),
        (["model.name=net.py:Plain", "model.dim=2"], r"of shape \[64\]; it returned shape \[64, 2\]"),
        (["model.name=net.py:forgetful"], "must keep `transform`"),
    ],
)
def test_a_mistake_in_a_users_class_is_named(settings, words):
    with pytest.raises(ConfigError, match=words):
        train("run", *settings)


def test_two_days_equal_one_run_over_both_even_if_the_second_is_cut_off(monkeypatch):
    pyarrow.csv.write_csv(make_clicks(16_384, 1), "day1.csv")
    pyarrow.csv.write_csv(make_clicks(7000, 2).drop_null(), "day2.csv")
    settings = [
        "model.name=dnn",
        "train.batch_size=1024",
        "model.hidden=[8]",
        "model.dropout=0.2",
        "model.batch_norm=true",
    ]
    settings += ["table.optimizer=adam", "table.admit_count=400", "table.show_click=true", "table.shrink_every=7"]
    train("first", *settings)
    with monkeypatch.context() as patch:  # The run over both days gets the first day's transforms.
        patch.setattr(QueueDataset, "sample", QueueDataset.head)
        train("both", *settings, 'data.train=["day1.csv", "day2.csv"]')
    Path("day1.csv").unlink()
    before, settings = stored_bytes(Path("first/state")), [*settings, "data.train=day2.csv"]
    train("second", *settings, after="first")

    kill_after(monkeypatch, 3)
    with pytest.raises(Killed):
        train("cut", *settings, "train.checkpoint_every=2", after="first")
    with pytest.raises(ConfigError, match="has not finished"):
        train("third", *settings, after="cut")
    train("cut", *settings, "train.checkpoint_every=2", after="first")

    assert Reader("first/state").manifest.tables["embed"].waiting > 0 and stored_bytes(Path("first/state")) == before
    for run in ("second", "cut"):
        for part in ("model", "state"):
            assert stored_bytes(Path(run, part)) == stored_bytes(Path("both", part))


def test_a_day_takes_its_columns_and_defaults_from_the_best_epoch_before_and_its_rates_from_itself():
    options = ["--label", "click", "--ignore", "w,buy", "--sparse", "item", "--set", "model.hidden=[8]"]
    command("train", "day1.csv", *options, "--out", "first", "--set", "train.lr=0.1", "--set", "model.name=dnn")
    metrics = json.loads(Path("first/metrics.json").read_text())
    assert metrics["best_epoch"] < metrics["epochs"]
    # By itself this day would get larger batches, and `views` would be taken for ids.
    day = make_clicks(9000, 2)
    pyarrow.csv.write_csv(day.set_column(3, "views", pa.array(np.arange(9000) % 2 + 10**9)), "day2.csv")
    still = [f"--set={setting}" for setting in ("train.epochs=1", "train.lr=1e-30", "table.lr=1e-30", "data.test=0.9")]
    command("train", "day2.csv", *options, *still, "--out", "second", "--init-from", "first")
    first, second = (tomllib.loads(Path(name, "job.toml").read_text()) for name in ("first", "second"))
    assert second["data"]["dense"] == first["data"]["dense"] and second["train"]["batch_size"] == 32
    rows = pd.read_csv("day1.csv")
    np.testing.assert_allclose(Predictor("second").predict(rows), Predictor("first").predict(rows), atol=1e-7)
    with pytest.raises(ConfigError, match="age had another role"):
        command("train", "day2.csv", *options, "--sparse", "age", "--out", "third", "--init-from", "first")
    with pytest.raises(ConfigError, match=r"brings the columns of .* 'buy' is in both label and ignore"):
        command("train", "day2.csv", "--label", "buy", "--out", "third", "--init-from", "first")


def test_what_cannot_go_on_is_refused(caplog):
    train("first", "train.checkpoint_every=100")
    for settings, after, words in [
        (['data.sparse=["user", "age"]', "data.dense=views"], "first", r"age: 1 number.* there, ids here"),
        (['data.shared=[["user", "item"]]'], "first", "item: ids there, ids shared with user here"),
        (["tasks.click.loss=mse"], "first", "losses: bce there, mse here"),
        (["data.dense=views", "model.hidden=[8]"], "first", "holds a different model"),
        (["model.dim=8"], "first", "holds a different model"),
        ([], "first/checkpoints/step-000000010", "is a checkpoint"),
        ([], "day1.csv", "is not a folder"),
    ]:
        with pytest.raises(ConfigError, match=words):
            train("second", *settings, after=after)
    with pytest.raises(ConfigError, match="Give --out another folder"):
        train("first", after="first")
    shutil.rmtree("first/state")
    with pytest.raises(ConfigError, match=r"weights alone, give .*first/model"):
        train("second", after="first")
    train("second", "train.lr=1e-30", "table.lr=1e-30", after="first/model")
    assert "no optimizer state" in caplog.text
    rows = pd.read_csv("day2.csv")
    np.testing.assert_allclose(Predictor("second").predict(rows), Predictor("first").predict(rows), atol=1e-7)


def test_a_job_starts_from_paddles_table():
    save = Path(__file__).parents[1] / "paddle/saves/sparse-adagrad-0"
    command("import-paddle", save, "--out", "table", "--dim", 4)
    Path("rows").write_text("1 1 1 7\n1 0 1 99\n" * 20)
    settings = ["data.train=rows", "data.dense=[]", "data.sparse=id", "model.name=wide_deep", "model.dim=3"]
    train("run", *settings, "table.show_click=true", after="table")
    rows = next(Reader("run/state").rows("embed"))
    found = {id: index for index, id in enumerate(rows["ids"].tolist())}
    assert (len(found), rows["shows"][found[7]], rows["clicks"][found[7]]) == (9, 2 + 20, 1 + 20)
    untouched = json.loads((save / "pulled.json").read_text())["1001"]["weight"]
    torch.testing.assert_close(rows["weight"][found[1001]].tolist(), untouched, rtol=1e-5, atol=0)
    with pytest.raises(ConfigError, match="csv hashes its ids"):
        train("hashed", "model.name=wide_deep", "model.dim=3", after="table")


def test_a_job_and_evaluate_report_weighted_calibration_and_grouped_auc():
    rows = pd.read_csv("day2.csv")
    rows.loc[::9, "item"] = None
    rows.to_csv("day2.csv", index=False)
    said = train("run", "data.test=day2.csv", "data.weight=w", "data.group=item", "data.sparse=user")
    rows["score"] = np.array(command("predict", "run", "day2.csv").split(), float)
    groups = [(roc_auc_score(g.click, g.score, sample_weight=g.w), g.w.sum()) for _, g in rows.groupby("item")]
    expected = {
        "calibration": (rows.score @ rows.w) / (rows.click @ rows.w),
        "grouped_auc": np.average([auc for auc, _ in groups], weights=[weight for _, weight in groups]),
    }
    found = json.loads(command("evaluate", "run", "day2.csv"))
    assert {key: found[key] for key in expected} == pytest.approx(expected, rel=1e-6)
    assert found == json.loads(Path("run/metrics.json").read_text())["test"]
    assert f"grouped AUC {found['grouped_auc']:.4f}" in said
    rows.drop(columns="item").to_csv("day2.csv", index=False)
    assert json.loads(command("evaluate", "run", "day2.csv")).keys() == found.keys() - {"grouped_auc"}
