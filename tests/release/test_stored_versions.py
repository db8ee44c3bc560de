"""Models, deltas and checkpoints of every stored version must open for ever.

Run this file as a script once for a new version, and commit what it writes. Never rewrite an earlier one.
"""

import json
import shutil
import tempfile
from pathlib import Path

import pytest
import torch

import oarlock
from oarlock import fleet
from oarlock.checkpoint import manifest
from oarlock.jobs import jobfile, training

STORED = Path(__file__).with_name("stored")
VERSIONS = range(1, manifest.VERSION + 1)
# Version 2 differs only in its tables' 16-bit weights, so it has no jobs of its own.
JOB_VERSIONS = [1]
IDS = (torch.arange(120).square() % 23 - 5) * 0x2545F4914F6CDD1D
REQUEST = {"user": ["u1", "u4", "nobody"], "city": ["北京", "Oslo", None], "price": [3.0, None, 1e6]}
MODELS = ["lr", "fm", "dnn", "wide_deep", "deepfm", "dcn"]
# Their checkpoints lie within the second epoch, so they pin the fingerprints, the held-out rows and each shuffle.
RESUMED = {"deepfm": ["data.shuffle=true"], "dcn": ["data.shuffle_buffer=32"]}


class Net(torch.nn.Module):
    def __init__(self, version):
        super().__init__()
        entry = [oarlock.CountFilterEntry(5), oarlock.ShowClickEntry()]
        dtype = "bfloat16" if version > 1 else "float32"
        self.embed = oarlock.SparseEmbedding(3, optimizer=oarlock.Adam(0.1), entry=entry, dtype=dtype)
        self.bias = oarlock.SparseEmbedding(1, dtype="float16") if version > 1 else lambda ids: 0
        self.head = torch.nn.Linear(3, 1)

    def forward(self, ids):
        return (self.head(self.embed(ids)) + self.bias(ids)).squeeze(1)


def predictions(model):
    with torch.no_grad():
        return model.eval()(IDS[:23]).tolist()


def train(version, folder, after_step=lambda step, model: None):
    """Twelve steps, with a checkpoint after the sixth. Returns the model and the steps that were taken."""
    model, steps = Net(version), []
    optimizer = fleet.distributed_optimizer(torch.optim.Adam(model.parameters(), 0.1), model)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    run = fleet.Run(folder, model, optimizer, checkpoint_every=6, state={"scheduler": scheduler})
    for ids in run.batches(IDS.split(10)):
        optimizer.zero_grad()
        (model(ids) - (ids > 0).float()).square().mean().backward()
        optimizer.step()
        scheduler.step()
        steps.append(run.step + 1)
        after_step(steps[-1], model)
    run.close()
    return model, steps


def train_job(stored, name, out, *settings):
    data = {"train": "rows.csv", "valid": 0.2, "label": "click", "dense": "price", "sparse": ["user", "city"]}
    values = {"data": data, "model": {"name": name, "dim": 2, "hidden": [3], "cross_layers": 1}}
    values["train"] = {"epochs": 2, "batch_size": 12, "lr": 0.05, "checkpoint_every": 6}
    training.train(jobfile.build(values, [*RESUMED.get(name, ()), *settings], folder=stored, source="test"), out)
    return scores(out)


def scores(path):
    return oarlock.Predictor(path).predict(REQUEST).tolist()


def expected(version, name):
    return pytest.approx(json.loads((STORED / str(version) / "predictions.json").read_text())[name], abs=1e-5)


@pytest.mark.parametrize("version", JOB_VERSIONS)
@pytest.mark.parametrize("name", MODELS)
def test_a_jobs_model_scores_as_it_did(version, name):
    assert scores(STORED / str(version) / name / "model") == expected(version, name)


@pytest.mark.parametrize("version", JOB_VERSIONS)
@pytest.mark.parametrize("name", RESUMED)
def test_a_jobs_checkpoint_trains_on_to_the_same_end(version, name, tmp_path, lone_worker, caplog):
    shutil.copytree(STORED / str(version) / name / "checkpoints", tmp_path / "checkpoints")
    assert train_job(STORED / str(version), name, tmp_path) == expected(version, name)
    assert "from step 6" in caplog.text


@pytest.mark.parametrize("version", JOB_VERSIONS)
def test_a_job_goes_on_from_an_earlier_ones_state(version, tmp_path, lone_worker):
    assert train_job(STORED / str(version), "lr", tmp_path, "train.init_from=lr/state") == expected(version, "next day")


@pytest.mark.parametrize("version", VERSIONS)
@pytest.mark.parametrize("name", ["base", "delta"])
def test_an_export_loads(version, name):
    assert predictions(fleet.load(STORED / str(version) / name, Net(version))) == expected(version, name)


@pytest.mark.parametrize("version", VERSIONS)
def test_a_checkpoint_trains_on_to_the_same_end(version, tmp_path, lone_worker):
    shutil.copytree(STORED / str(version) / "checkpoint", tmp_path / "checkpoints/step-000000006")
    model, steps = train(version, tmp_path)
    assert steps == [7, 8, 9, 10, 11, 12]
    assert predictions(model) == expected(version, "delta") != expected(version, "base").expected


def write_jobs(out, scratch):
    rows = [f"{k % 3 == 0:d},u{k % 6},{['北京', 'Oslo'][k % 2]},{k if k % 7 else ''}" for k in range(60)]
    (out / "rows.csv").write_text("\n".join(["click,user,city,price", *rows]), encoding="utf-8")
    found = {}
    for name in MODELS:
        found[name] = train_job(out, name, scratch / name)
        for part in ["model", *["checkpoints/step-000000006"] * (name in RESUMED), *["state"] * (name == "lr")]:
            shutil.copytree(scratch / name / part, out / name / part)
    found["next day"] = train_job(out, "lr", scratch / "next", "train.init_from=lr/state")
    return found


def write(out, scratch):
    out.mkdir(parents=True)
    found = write_jobs(out, scratch) if manifest.VERSION in JOB_VERSIONS else {}

    def export(step, model):
        if step in (6, 12):
            fleet.save(out / ("base" if step == 6 else "delta"), model, parent=None if step == 6 else out / "base")
            found["base" if step == 6 else "delta"] = predictions(model)
            model.train()

    train(manifest.VERSION, scratch / "run", export)
    shutil.copytree(scratch / "run/checkpoints/step-000000006", out / "checkpoint")
    (out / "predictions.json").write_text(json.dumps(found) + "\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        # Written elsewhere first, because a job's record has its data's path.
        write(Path(scratch, "stored"), Path(scratch))
        shutil.copytree(Path(scratch, "stored"), STORED / str(manifest.VERSION))
