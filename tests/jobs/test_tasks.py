"""Regression, several tasks at once, and the keys that choose rows and read features."""

import json
import tomllib

import numpy as np
import pandas as pd
import pytest
import torch
from jobs.clicks import scores
from jobs.shop import RANKING, TASKS, job_of, make_log, train
from sklearn.metrics import mean_absolute_error, roc_auc_score, root_mean_squared_error
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import oarlock
from oarlock import ConfigError, DataError, Predictor, QueueDataset, Schema, fleet
from oarlock.jobs import building
from oarlock.jobs.folder import RunFolder
from oarlock.jobs.report import page
from oarlock.serving import scoring

pytestmark = pytest.mark.usefixtures("lone_worker")
TEST = make_log(400, 1)


@pytest.mark.parametrize("name", ["mmoe", "ple"])
def test_each_task_is_learnt_and_measured_on_its_own_rows(shop, tmp_path, name):
    settings = [f"model.name={name}", "model.hidden=[16, 16, 8]", "data.valid=0.1", "train.tensorboard=true"]
    found = train(shop, tmp_path, RANKING, *settings, tasks=TASKS)["test"]["labels"]
    predicted = scores(tmp_path, shop / "test.csv")
    np.testing.assert_array_equal(Predictor(tmp_path).predict(TEST), predicted)
    rows = TEST.assign(expected=predicted[:, 1], chance=predicted[:, 2]).query("click == 1")
    errors = {"rmse": root_mean_squared_error, "mae": mean_absolute_error}
    expected = {key: error(rows.seconds, rows.expected) for key, error in errors.items()}
    assert found["seconds"] == pytest.approx({"rows": len(rows), **expected}, rel=1e-5)
    assert expected["rmse"] < 0.3 * rows.seconds.std()
    rows = rows.query("buy != ''")
    assert found["buy"]["rows"] == len(rows)
    assert found["buy"]["auc"] == pytest.approx(roc_auc_score(rows.buy == "yes", rows.chance))
    # Had the rows without a click counted, the chance would be under a half.
    assert rows.query("device == 'd1'").chance.mean() > 0.8
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert len(events.Scalars("validation/rmse/seconds")) == len(events.Scalars("validation/auc/buy")) == 3
    assert "Validation RMSE of seconds" in page.render(RunFolder(tmp_path))


def test_din_finds_its_history_and_the_match_in_it(shop, tmp_path):
    data = {"label": "click", "sparse": ["device", "item", "history"]}
    metrics = train(shop, tmp_path, data, "model.name=din", "train.epochs=5")
    job = tomllib.loads((tmp_path / "job.toml").read_text())
    assert (job["data"]["shared"], job["model"]["history"]) == ([["item", "history"]], ["history"])
    assert metrics["test"]["auc"] > 0.7  # No single column says anything.


def test_a_regression_infers_its_columns_stops_early_and_gives_each_features_worth(shop, tmp_path):
    tasks = {"seconds": {"loss": "mse"}}
    metrics = train(shop, tmp_path, {"ignore": ["history", "liked", "buy", "click"]}, tasks=tasks, train={"lr": 0.02})
    assert metrics["epochs"] == metrics["best_epoch"] + 3
    found = scoring.evaluate(tmp_path, [str(shop / "test.csv")], by="device", importance=True)
    rows = TEST.assign(expected=Predictor(tmp_path).predict(TEST)).dropna()
    by_device = {key: root_mean_squared_error(own.seconds, own.expected) for key, own in rows.groupby("device")}
    assert {key: own["rmse"] for key, own in found["by"].items()} == pytest.approx(by_device, rel=1e-5)
    first, *others = found["importance"].items()
    assert first[0] == "hour" and first[1] > 600 and all(abs(worth) < 60 for _, worth in others)


def test_the_loss_is_the_mean_of_the_weighted_tasks(shop):
    job = job_of(shop, RANKING | {"weight": "price"}, tasks=TASKS)
    batch = QueueDataset(shop / "test.csv", job.to_schema()).head(400)
    outputs = torch.randn(400, 3, generator=torch.Generator().manual_seed(0))
    loss = building.objective(job, {"seconds": [3000, 700]}, None).loss(lambda _: outputs, batch)
    click, seconds, buy = outputs.double().numpy().T
    each = [np.logaddexp(0, click) - click * TEST.click, (seconds - (TEST.seconds.fillna(0) - 3000) / 700) ** 2]
    each.append(np.logaddexp(0, buy) - buy * (TEST.buy == "yes"))
    weights = [TEST.price, TEST.price * TEST.click, TEST.price * TEST.click * (TEST.buy != "")]
    means = [np.average(losses, weights=weight) for losses, weight in zip(each, weights, strict=True)]
    assert float(loss) == pytest.approx(np.dot(means, [1, 0.5, 1]) / 3, rel=1e-5)


def test_a_module_may_bring_its_own_loss(tmp_path):
    (tmp_path / "net.py").write_text(
        "import torch\n"
        "class Median(torch.nn.Module):\n"
        "    def __init__(self):\n"
        "        super().__init__()\n"
        "        self.value = torch.nn.Parameter(torch.zeros(()))\n"
        "    def forward(self, batch):\n"
        "        return self.value.expand(len(batch))\n"
        "    def loss(self, output, batch):\n"
        "        return (output - batch.label).abs().mean()\n"
    )
    (tmp_path / "train.csv").write_text("y,x\n" + "1,a\n2,a\n90,a\n" * 300)
    data = {"sparse": ["x"], "test": None}
    train(
        tmp_path, tmp_path / "run", data, "train.lr=0.1", tasks={"y": {"loss": "mse"}}, model={"name": "net.py:Median"}
    )
    assert Predictor(tmp_path / "run", f"{tmp_path}/net.py:Median").predict({"x": ["a"]}) == pytest.approx(2, abs=0.3)


@pytest.mark.parametrize("weighing", [{"weight": "w"}, {"negative_rate": 0.5}])
def test_a_loss_of_ones_own_gets_the_rows_weights_or_is_refused(tmp_path, weighing):
    (tmp_path / "net.py").write_text(
        "import torch\n"
        "from oarlock import fleet\n"
        "class Plain(torch.nn.Module):\n"
        "    def __init__(self):\n"
        "        super().__init__()\n"
        "        self.logit = torch.nn.Parameter(torch.zeros(()))\n"
        "    def forward(self, batch):\n"
        "        return self.logit.expand(len(batch))\n"
        "    def loss(self, output, batch):\n"
        "        return (output.sigmoid() - batch.label).square().mean()\n"
        "class Weighted(Plain):\n"
        "    def loss(self, output, batch, weight):\n"
        "        return fleet.mean((output.sigmoid() - batch.label).square(), weight)\n"
    )
    (tmp_path / "train.csv").write_text("y,x,w\n" + "1,a,1\n0,a,3\n" * 2000)
    data = {"label": "y", "sparse": ["x"], "test": None} | weighing
    with pytest.raises(ConfigError, match="would not reach the loss of Plain"):
        train(tmp_path, tmp_path / "plain", data, model={"name": "net.py:Plain"})
    train(tmp_path, tmp_path / "run", data, model={"name": "net.py:Weighted"})
    found = Predictor(tmp_path / "run", f"{tmp_path}/net.py:Weighted").predict({"x": ["a"]})
    assert found == pytest.approx(0.25 if "weight" in weighing else 0.5, abs=0.05)


@pytest.mark.parametrize(
    "text",
    ["y,z,x\n-1.5,1,a\n,,b\n2e3,no,c\n", "y;z;x\n-1,5;1;a\nNA;NA;b\n2000;no;c\n", "-1.5,1,a\nnull,?,b\n2000,0,c\n"],
)
def test_a_schema_reads_continuous_and_missing_labels(tmp_path, text):
    (tmp_path / "rows.csv").write_text(text)
    schema = Schema(["y", "z"], sparse=["x"], continuous=["y"], nullable=["y", "z"])
    expected = [[-1.5, 1], [np.nan, np.nan], [2000, 0]]
    frame = pd.DataFrame(expected, columns=["y", "z"]).assign(x="a")
    for source in (tmp_path / "rows.csv", frame):
        np.testing.assert_array_equal(QueueDataset(source, schema).head(3).label, expected)
        with pytest.raises(DataError, match="column 'y': expected a number, found none"):
            QueueDataset(source, schema.replace(nullable=["z"])).head(3)
    for wrong, words in ((frame.assign(y="many"), "'y': expected a finite"), (frame.assign(z=7), "'z': expected 0 or")):
        with pytest.raises(DataError, match=words):
            QueueDataset(wrong, schema).head(3)


def test_a_script_with_a_continuous_label_is_scored_without_a_sigmoid(shop, tmp_path):
    class Net(torch.nn.Linear):
        def forward(self, batch):
            return super().forward(batch.dense) + 1000

    model = fleet.distributed_model(Net(1, 1))
    batch = next(iter(QueueDataset(shop / "test.csv", Schema("price", ["hour"], continuous=["price"]))))
    expected = model(batch).detach().flatten()
    fleet.save(tmp_path / "model", model)
    np.testing.assert_allclose(Predictor(tmp_path / "model", Net(1, 1)).predict(TEST), expected, rtol=1e-6)


@pytest.mark.parametrize("shuffle", [True, False])
def test_dropping_negatives_leaves_the_scores_calibrated(tmp_path, shuffle):
    rng = np.random.default_rng(0)
    group = rng.integers(2, size=20_000)
    rows = pd.DataFrame({"x": group, "y": (rng.random(20_000) < np.where(group, 0.1, 0.02)).astype(int)})
    rows.to_csv(tmp_path / "train.csv", index=False)
    data = {"label": "y", "sparse": ["x"], "test": 0.1, "negative_rate": 0.1, "shuffle": shuffle}
    metrics = train(tmp_path, tmp_path / "run", data, train={"epochs": 10, "lr": 0.002})
    assert metrics["rows"] == pytest.approx(10 * 18_000 * (0.06 + 0.094), rel=0.08)
    assert metrics["test"]["rows"] == pytest.approx(2000, rel=0.08)
    assert Predictor(tmp_path / "run").predict({"x": [0, 1]}) == pytest.approx([0.02, 0.1], rel=0.25)


@pytest.mark.parametrize(
    "write",
    [
        lambda days: days,
        lambda days: 1.7e9 + days,
        lambda days: pd.Timestamp("2025-01-01") + pd.to_timedelta(days, "D"),
    ],
)
@pytest.mark.parametrize("format", ["csv", "parquet"])
def test_a_split_by_time_holds_out_the_latest_rows(tmp_path, write, format):
    days = np.random.default_rng(0).permutation(100)
    rows = pd.DataFrame({"time": write(days), "day": days})
    for k, part in enumerate((rows[:30], rows[30:])):
        getattr(part, f"to_{format}")(tmp_path / f"{k}.{format}", index=False)
    rest, test = oarlock.InMemoryDataset(tmp_path, Schema(dense=["day"])).split(0.2, "time")
    rest, valid = rest.split(0.25, "time")
    found = [sorted(next(iter(part)).dense.flatten().tolist()) for part in (rest, valid, test)]
    assert found == [list(range(60)), list(range(60, 80)), list(range(80, 100))]


def test_a_job_orders_by_time_and_refuses_dates_that_could_mean_two_things(shop, tmp_path):
    data = {"label": "click", "sparse": ["hour"], "test": 0.25, "order_by": "hour"}
    assert train(shop, tmp_path / "run", data, "train.epochs=1")["test"]["unknown_ids"]["hour"] > 0.8
    (tmp_path / "train.csv").write_text("click,hour\n1,2025-01-11\n0,1/11/2025\n")
    with pytest.raises(DataError, match=r"line 3, column 'hour': to order the rows.*1/11/2025"):
        train(tmp_path, tmp_path / "other", data)


def test_a_feature_has_its_own_pooling_and_length(shop, tmp_path):
    data = {"label": "click", "sparse": ["device", "history", "item"], "list_separator": "|"}
    train(
        shop,
        tmp_path,
        data,
        "model.name=deepfm",
        "table.pooling=sum",
        features={"history": {"pooling": "mean", "max_len": 2}},
    )
    histories = ["商品 1|商品 2", "商品 7|商品 9|商品 1|商品 2", "商品 1", "商品 1|商品 1", "商品 1"]
    found = Predictor(tmp_path).predict(
        {"history": histories, "device": ["d1"] * 5, "item": ["商品 3"] * 4 + ["商品 3|商品 3"]}
    )
    assert found[0] == pytest.approx(found[1]) and found[2] == pytest.approx(found[3])
    assert found[0] != pytest.approx(found[2]) and found[2] != pytest.approx(found[4])


@pytest.mark.parametrize("name", ["adamw", "adagrad", "sgd"])
def test_each_dense_optimizer_learns_at_its_default_rate(clicks, tmp_path, name):
    data = {"label": "click", "dense": ["views", "age"], "sparse": []}
    assert train(clicks.folder, tmp_path, data, train={"optimizer": name, "epochs": 5})["test"]["auc"] > 0.75
    assert name in json.loads((tmp_path / "state/manifest.json").read_text())["meta"]["identity"]["optimizer"].lower()


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        (["tasks.second.loss=mse"], r"\[tasks.second\]: the labels are click, seconds, buy"),
        (["tasks.buy.los=mse"], "did you mean tasks.buy.loss"),
        (["tasks.buy.loss=l1"], "tasks.buy.loss is \"l1\"; it should be 'bce', 'mse' or 'softmax'"),
        (["tasks.buy.where=seconds"], "where must name a binary label"),
        (["model.name=sasrec"], "two_tower and sasrec, and no others"),
        (["features.hour.max_len=3"], "hour is dense"),
        (["features.histroy.max_len=3"], "the features are hour, item"),
        (["model.name=din", "data.sparse=item"], "din needs a column that lists earlier items"),
        (["model.name=mmoe", "model.hidden=[]"], "needs hidden layers"),
        (["data.order_by=hour"], "order_by would do nothing"),
    ],
)
def test_a_mistake_in_tasks_or_features_is_named(shop, tmp_path, settings, words):
    with pytest.raises(ConfigError, match=words):
        train(shop, tmp_path, RANKING, *settings, tasks=TASKS)
