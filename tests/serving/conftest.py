import shutil

import production_scenarios as scenarios
import pytest
import torch
from exports import HOURS, REQUEST, Net, endless

import oarlock
from oarlock import fleet
from oarlock.data import from_columns


@pytest.fixture(scope="session")
def exports(tmp_path_factory):
    """A base and five deltas, and what the model in training gave for REQUEST at each."""
    fleet.init()
    folder, expected = tmp_path_factory.mktemp("served"), []
    model = fleet.distributed_model(Net())
    optimizer = fleet.distributed_optimizer(torch.optim.Adam(model.parameters(), 0.05), model)
    for hour in range(HOURS):
        scenarios.write_hour(folder / "logs", hour)
        for batch in oarlock.QueueDataset(folder / f"logs/{hour:02}", endless.SCHEMA, batch_size=256):
            optimizer.zero_grad()
            torch.nn.functional.binary_cross_entropy_with_logits(model.train()(batch), batch.label).backward()
            optimizer.step()
        model.embed.shrink(max_idle=5)
        fleet.save(folder / f"out/{hour}", model, parent=folder / f"out/{hour - 1}" if hour else None)
        expected.append(model.eval()(from_columns(endless.SCHEMA, REQUEST, "csv")).detach().double().sigmoid().numpy())
    fleet.save(folder / "last", model)
    return folder, expected


@pytest.fixture
def expected(exports, tmp_path, monkeypatch):
    shutil.copytree(exports[0], tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("oarlock.table.stores.frozen._PIECE_BYTES", 1000)
    return exports[1]
