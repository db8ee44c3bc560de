"""Going on from a run that had other features."""

import numpy as np
import pytest
import torch
from jobs.shop import make_log, train

from oarlock import ConfigError, Predictor, SparseEmbedding, fleet
from oarlock.checkpoint import Reader, tree
from oarlock.jobs import jobfile, training
from oarlock.jobs.data import inference

pytestmark = pytest.mark.usefixtures("lone_worker")
TEST = make_log(400, 1)
BEFORE = {"label": "click", "dense": ["hour"], "sparse": ["item", "history"]}
# The new ones come first, and `seconds` has missing values.
AFTER = {"label": "click", "dense": ["seconds", "hour"], "sparse": ["device", "history", "item"]}


def start_only(shop, out, data, *settings):
    """Save the model as it is before its first step."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(training.Trainer, "_train_epoch", lambda trainer: None)
        train(shop, out, data, *settings, "train.epochs=1")


@pytest.mark.parametrize("name", ["lr", "fm", "dnn", "wide_deep", "deepfm", "dcn", "mmoe", "ple", "din"])
def test_added_features_start_with_no_effect_and_are_then_learnt(shop, tmp_path, caplog, name):
    train(shop, tmp_path / "old", BEFORE, f"model.name={name}", "train.epochs=1")
    settings = [f"model.name={name}", f"train.init_from={tmp_path / 'old'}"]
    start_only(shop, tmp_path / "start", AFTER, *settings)
    assert "Kept: hour, history, item. New, with no effect at first: seconds, device." in caplog.text
    np.testing.assert_allclose(*(Predictor(tmp_path / run).predict(TEST) for run in ("old", "start")), atol=1e-6)
    assert train(shop, tmp_path / "new", AFTER, *settings, "train.epochs=2")["test"]["auc"] > 0.95


def test_the_optimizers_state_follows_the_features_that_remain(shop, tmp_path):
    train(shop, tmp_path / "old", AFTER, "model.name=dnn", "train.epochs=1")
    start_only(shop, tmp_path / "new", BEFORE | {"sparse": ["item", "brand"]}, f"train.init_from={tmp_path / 'old'}")
    readers = [Reader(tmp_path / run / "state") for run in ("old", "new")]
    old, new = (tree.read(reader, "workers")[0]["optimizer"]["state"] for reader in readers)
    assert new[0]["step"] == old[0]["step"] == 40
    torch.testing.assert_close(new[0]["exp_avg_sq"], torch.cat([old[0]["exp_avg_sq"][:, 16:], torch.zeros(16, 8)], 1))
    torch.testing.assert_close(new[1]["exp_avg"], old[1]["exp_avg"][:, 1:2])
    old, new = (next(reader.rows("embed")) for reader in readers)
    np.testing.assert_array_equal(old["state"], new["state"])


def test_options_add_and_drop_columns_of_the_earlier_run_and_a_new_list_is_divided(shop, tmp_path):
    train(shop, tmp_path / "old", BEFORE | {"sparse": ["item", "device"], "ignore": ["history"]}, "train.epochs=1")
    values = {"data": {"train": "train.csv", "label": "click", "ignore": ["device"]}}
    settings = [f"train.init_from={tmp_path / 'old'}", "train.epochs=1", "model.dim=8", "model.hidden=[16, 8]"]
    job = jobfile.build(values, [*settings, "train.optimizer=sgd"], folder=shop, source="test")
    training.train(inference.name_columns(job, sparse=["history"]), tmp_path / "new")
    data = jobfile.read(tmp_path / "new/job.toml").data
    assert (data.sparse, data.list_separator) == (["item", "history"], {"history": "|"})


@pytest.mark.parametrize("name", ["two_tower", "sasrec"])
def test_a_catalogue_grows_and_keeps_its_scores(shop, tmp_path, name):
    data = {"label": "liked", "sparse": ["history", "brand"]}
    train(shop, tmp_path / "old", data, f"model.name={name}", "train.epochs=1")
    day = make_log(300, 2).query("liked != '商品 5' and ~history.str.contains('商品 5')")
    day.assign(liked=day.liked.replace("商品 7", "new")).to_csv(tmp_path / "day.csv", index=False)
    data |= {"train": str(tmp_path / "day.csv"), "dense": ["hour"]}
    start_only(shop, tmp_path / "new", data, f"model.name={name}", f"train.init_from={tmp_path / 'old'}")
    old, new = (Predictor(tmp_path / run) for run in ("old", "new"))
    np.testing.assert_allclose(old.query_vectors(TEST), new.query_vectors(TEST), atol=1e-5)
    before, after = (dict(zip(*predictor.item_vectors(), strict=True)) for predictor in (old, new))
    assert after.keys() - before.keys() == {"new"}
    np.testing.assert_allclose([after[item] for item in before], list(before.values()), atol=1e-6)


def test_a_label_alone_goes_on_from_a_retrieval_run(shop, tmp_path):
    train(shop, tmp_path / "old", {"label": "liked", "sparse": ["history"]}, "model.name=sasrec", "train.epochs=1")
    start_only(shop, tmp_path / "new", {"label": "liked"}, f"train.init_from={tmp_path / 'old'}")
    old, new = (Predictor(tmp_path / run).query_vectors(TEST) for run in ("old", "new"))
    np.testing.assert_allclose(old, new, atol=1e-5)
    assert jobfile.read(tmp_path / "new/job.toml").table.init_range == 0.02


def test_a_new_slot_whose_rows_would_count_at_once_is_refused(shop, tmp_path):
    train(shop, tmp_path / "old", BEFORE | {"sparse": ["item"]}, "model.name=lr", "train.epochs=1")
    shared = BEFORE | {"shared": [["item", "history"]]}
    with pytest.raises(ConfigError, match="history is new and has the rows of item"):
        train(shop, tmp_path / "new", shared, "model.name=lr", f"train.init_from={tmp_path / 'old'}")


def test_a_load_that_is_not_strict_takes_what_fits(tmp_path, caplog):
    def make(inputs):
        layers = {"ids": SparseEmbedding(2), "wide": SparseEmbedding(inputs), "layer": torch.nn.Linear(inputs, 3)}
        return torch.nn.ModuleDict(layers)

    old = make(4)
    old.ids.write_rows(torch.tensor([7]), torch.ones(1, 2))
    fleet.save(tmp_path / "model", old)
    new = make(5)
    weight = new.layer.weight.clone()
    with pytest.raises(ConfigError, match="holds a different model"):
        fleet.load(tmp_path / "model", new)
    fleet.load(tmp_path / "model", new, strict=False)
    assert len(new.ids) == 1 and torch.equal(new.layer.bias, old.layer.bias) and torch.equal(new.layer.weight, weight)
    assert "nothing that fits layer.weight, table 'wide'" in caplog.text
    with pytest.raises(ConfigError, match="holds a different model"):
        fleet.load(tmp_path / "model", torch.nn.Linear(1, 1), strict=False)
