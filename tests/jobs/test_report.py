import json
import re
from html.parser import HTMLParser

import numpy as np
import pyarrow.csv
import pytest
from jobs.clicks import make_clicks
from sklearn.metrics import auc, roc_auc_score
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from oarlock.jobs import jobfile, training
from oarlock.jobs.folder import RunFolder
from oarlock.jobs.report.charts import Charts
from oarlock.jobs.report.page import render
from oarlock.metrics.curves import Curves

ODD = "<script>alert(1)</script> $x_{$ 点击"


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.links, self.texts = [], [], []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name in ("src", "href", "xlink:href")]

    def handle_data(self, data):
        self.texts.append(data)


def test_the_report_shows_a_run_keeps_names_as_text_and_needs_no_network(lone_worker, tmp_path):
    rows = make_clicks(900, 0).select(["user", "views", "click", "buy"]).rename_columns(["user", "views", ODD, "_buy"])
    pyarrow.csv.write_csv(rows, tmp_path / "<img src=x>.csv")
    data = {"train": "<img src=x>.csv", "test": 0.3, "label": [ODD, "_buy"], "sparse": "user", "dense": "views"}
    values = {"data": data, "train": {"epochs": 2, "batch_size": 64, "tensorboard": True}}
    folder = RunFolder(tmp_path / "<b>run")
    training.train(jobfile.build(values, (), folder=tmp_path, source="the test"), folder.path)
    with (folder.path / "logs" / "history.jsonl").open("a") as history:
        history.write('\n{"step": 9, "seco\n' + json.dumps({"step": 7, "seconds": 1.5, "restarts": 1}))
    (folder.path / "logs" / "launcher.log").write_text("worker 0 was killed by <SIGKILL>")

    page = Page(render(folder))
    assert not {"script", "img", "b", "link", "sigkill"} & set(page.tags)
    assert all(link.startswith("#") for link in page.links)
    assert page.tags.count("svg") == 6
    assert page.texts.count(ODD) == page.texts.count("_buy") == 2  # The legends of ROC and calibration.
    text = " ".join(page.texts)
    wanted = ["<b>run", "<img src=x>.csv", "Try:", "from step 7", "<SIGKILL>", "Table rows", "backward"]
    assert [words for words in [*wanted, f"AUC {folder.read_metrics()['test']['auc']:.4f}"] if words not in text] == []

    board = EventAccumulator(str(folder.path / "tensorboard")).Reload()
    assert board.Scalars("table_rows")[-1].value == 40
    assert 0 < board.Scalars("loss")[-1].value < 1


@pytest.mark.parametrize(("rows", "titles"), [([40], []), ([30, 10], ["Rows by shard (largest 1.50 times the mean)"])])
def test_shards_are_compared_where_there_are_several(rows, titles):
    charts = Charts()
    charts.shards(rows)
    assert list(charts.drawn) == titles


def test_work_that_a_restart_undid_is_drawn_apart():
    history = [{"seconds": seconds} for seconds in (1, 2, 3, 4, 2, 3)]
    history[4]["restarts"] = 1
    charts = Charts()
    charts.over_time("loss", history, [9, 8, 7, 6, None, 7])
    lines = re.findall(r'<path d="([^"]*)"[^>]*stroke: (#b9c0c9|#1f77b4); stroke-width: 1.2', charts.drawn["loss"])
    grey, blue = (re.findall(r"[ML] (\S+ \S+)", points) for points, _ in lines)
    assert len(grey) == len(blue) == 3 and grey[:2] == blue[1:]


def test_curves_agree_with_scikit_learn_and_show_miscalibration(lone_worker):
    rng = np.random.default_rng(0)
    truth, weight = rng.beta(1, 6, 40_000), rng.exponential(size=40_000)
    labels = (rng.random(40_000) < truth).astype(np.float32)
    curves = Curves()
    curves.update(truth / 2, labels, weight)
    points = curves.compute()
    assert auc(*points["roc"]) == pytest.approx(roc_auc_score(labels, truth, sample_weight=weight), abs=1e-3)
    predicted, actual = np.array(points["calibration"])
    np.testing.assert_allclose(actual, 2 * predicted, atol=0.04)
