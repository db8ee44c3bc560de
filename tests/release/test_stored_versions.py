"""Models, deltas and checkpoints of every stored version must open for ever.

Run this file as a script once for a new version, and commit what it writes. Never rewrite an earlier one.
"""

import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import torch

import oarlock
from oarlock import fleet
from oarlock.store import manifest

STORED = Path(__file__).with_name("stored")
VERSIONS = range(1, manifest.VERSION + 1)
IDS = (torch.arange(120).square() % 23 - 5) * 0x2545F4914F6CDD1D
REQUEST = {"user": ["u1", "u4", "nobody"], "city": ["北京", "Oslo", None], "price": [3.0, None, 1e6]}


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        entry = [oarlock.CountFilterEntry(5), oarlock.ShowClickEntry()]
        self.embed = oarlock.SparseEmbedding(3, optimizer=oarlock.Adam(0.1), entry=entry)
        self.head = torch.nn.Linear(3, 1)

    def forward(self, ids):
        return self.head(self.embed(ids)).squeeze(1)


def predictions(model):
    with torch.no_grad():
        return model.eval()(IDS[:23]).tolist()


def train(folder, after_step=lambda step, model: None):
    """Twelve steps, with a checkpoint after the sixth. Returns the model and the steps that were taken."""
    model, steps = Net(), []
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


def expected(version, name):
    return pytest.approx(json.loads((STORED / str(version) / "predictions.json").read_text())[name], abs=1e-5)


@pytest.mark.parametrize("version", VERSIONS)
def test_a_jobs_model_scores_as_it_did(version):
    assert oarlock.Predictor(STORED / str(version) / "model").predict(REQUEST).tolist() == expected(version, "model")


@pytest.mark.parametrize("version", VERSIONS)
@pytest.mark.parametrize("name", ["base", "delta"])
def test_an_export_loads(version, name):
    assert predictions(fleet.load(STORED / str(version) / name, Net())) == expected(version, name)


@pytest.mark.parametrize("version", VERSIONS)
def test_a_checkpoint_trains_on_to_the_same_end(version, tmp_path, lone_worker):
    shutil.copytree(STORED / str(version) / "checkpoint", tmp_path / "checkpoints/step-000000006")
    model, steps = train(tmp_path)
    assert steps == [7, 8, 9, 10, 11, 12]
    assert predictions(model) == expected(version, "delta") != expected(version, "base").expected


def write(out, scratch):
    out.mkdir(parents=True)
    rows = [f"{k % 3 == 0:d},u{k % 6},{['北京', 'Oslo'][k % 2]},{k if k % 7 else ''}" for k in range(60)]
    (scratch / "rows.csv").write_text("\n".join(["click,user,city,price", *rows]))
    job = ["--label=click", "--sparse=user,city", "--dense=price", '--set=model.name="deepfm"', "--set=model.dim=2"]
    job += ["--set=model.hidden=[3]", "--set=train.epochs=9", "--set=train.lr=0.05", "--out=job"]
    subprocess.run([sys.executable, "-m", "oarlock", "train", "rows.csv", *job], cwd=scratch, check=True)
    shutil.copytree(scratch / "job/model", out / "model")

    def export(step, model):
        if step in (6, 12):
            fleet.save(out / ("base" if step == 6 else "delta"), model, parent=None if step == 6 else out / "base")
            found["base" if step == 6 else "delta"] = predictions(model)
            model.train()

    found = {"model": oarlock.Predictor(out / "model").predict(REQUEST).tolist()}
    train(scratch / "run", export)
    shutil.copytree(scratch / "run/checkpoints/step-000000006", out / "checkpoint")
    (out / "predictions.json").write_text(json.dumps(found) + "\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        write(STORED / str(manifest.VERSION), Path(scratch))
