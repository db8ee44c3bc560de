"""DIN, ESMM, two towers and the metrics, on one worker and on three."""

import json
import math

import numpy as np
import production_scenarios as scenarios
import pyarrow.parquet
import pytest
import torch
from processes import oarlock as command
from sklearn.metrics import log_loss, roc_auc_score
from torch.nn.functional import binary_cross_entropy_with_logits

import oarlock
from oarlock import ConfigError, fleet


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("architectures")


@pytest.fixture(scope="module")
def one(folder):
    return scenarios.main(folder / "one")


def test_din_learns_what_a_model_without_the_history_cannot(one, tmp_path):
    din = scenarios.example("din")

    class Forgetful(din.DIN):
        def interest(self, batch, item):
            return torch.zeros_like(item)

    assert one["din"]["auc"] > 0.9
    assert din.main(tmp_path, Forgetful)["auc"] < 0.53


def test_esmm_learns_what_a_model_without_the_second_task_cannot(one, tmp_path):
    esmm = scenarios.example("esmm")

    class OneTower(esmm.ESMM):
        def forward(self, batch):
            return super().forward(batch)[:, [0, 0]]

    alone = esmm.main(
        tmp_path, OneTower, lambda logits, labels: binary_cross_entropy_with_logits(logits[:, 0], labels[:, 0])
    )
    assert one["esmm"]["click_auc"] > 0.85 < alone["click_auc"]
    assert one["esmm"]["conversion_auc"] > 0.82 and alone["conversion_auc"] < 0.56
    assert one["esmm"]["purchase_calibration"] == pytest.approx(1, abs=0.1)


def test_two_towers_learn_what_a_model_without_the_users_tower_cannot_and_export_their_items(one, folder, tmp_path):
    towers = scenarios.example("two_towers")

    class Popularity(towers.TwoTowers):
        def forward(self, batch):
            users, items = super().forward(batch)
            return torch.ones_like(users), items

    assert one["two_towers"]["recall_at_10"] > 0.85
    assert towers.main(tmp_path, Popularity)["recall_at_10"] < 0.08
    exported = pyarrow.parquet.read_table(folder / "one/two_towers/items.parquet").to_pydict()
    model = fleet.load(folder / "one/two_towers/model", towers.TwoTowers()).eval()
    vectors = torch.tensor(exported["vector"])
    torch.testing.assert_close(vectors, model.item(oarlock.hash_ids("item", exported["item"])))
    neighbours = (vectors @ vectors.T).topk(10).indices
    assert (neighbours % 20 == torch.arange(200).unsqueeze(1) % 20).float().mean() > 0.95


def test_three_workers_agree_with_one(one, folder):
    three = json.loads(command("launch", "--workers", 3, scenarios.__file__, folder / "three").stdout)
    assert three["metrics"] == pytest.approx(one["metrics"], rel=1e-12)
    for name, net in zip(scenarios.MODELS, ("DIN", "ESMM", "TwoTowers"), strict=True):
        assert three[name] == pytest.approx(one[name], abs=1e-3)
        example = scenarios.example(name)
        batch = oarlock.QueueDataset(folder / "one" / name / "log.parquet", example.SCHEMA).head(500)
        models = (fleet.load(folder / run / name / "model", getattr(example, net)()) for run in ("one", "three"))
        torch.testing.assert_close(*(model.eval()(batch) for model in models), rtol=0, atol=2e-3)


def test_weighted_metrics_match_scikit_learn():
    scores, labels, weights, groups = scenarios.scored_rows()
    each = [groups == group for group in np.unique(groups)]
    mixed = [rows for rows in each if len(set(labels[rows & (weights > 0)])) == 2]
    assert 20 < len(mixed) < len(each)
    aucs = [roc_auc_score(labels[rows], scores[rows], sample_weight=weights[rows]) for rows in mixed]
    expected = {
        "auc": roc_auc_score(labels, scores, sample_weight=weights),
        "logloss": log_loss(labels, scores, sample_weight=weights),
        "calibration": scores @ weights / (labels @ weights),
        "grouped_auc": np.average(aucs, weights=[weights[rows].sum() for rows in mixed]),
    }
    assert scenarios.metrics() == pytest.approx(expected, rel=1e-12)


def test_metrics_that_are_undefined_are_nan_and_mistakes_are_named():
    grouped, calibration = fleet.GroupedAUC(), fleet.Calibration()
    assert math.isnan(grouped.compute())
    grouped.update([0.2, 0.9], [0, 1], group=[1, 2])
    calibration.update([0.2], [0])
    assert math.isnan(grouped.compute()) and math.isnan(calibration.compute())
    with pytest.raises(ConfigError, match="2 scores and 1 groups"):
        grouped.update([0.2, 0.9], [0, 1], group=[1])
    with pytest.raises(ConfigError, match="got no groups"):
        grouped.update([0.2], [0], group=None)
    with pytest.raises(ConfigError, match="apply a sigmoid"):
        calibration.update([1.5], [1])
