import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import torch
import xxhash
from torch import nn

import oarlock
from oarlock import ConfigError, StoreError, fleet
from oarlock.checkpoint import Reader
from oarlock.checkpoint.chain import Chain
from oarlock.cli import stored
from oarlock.runtime import comm
from oarlock.table import columns


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch, lone_worker):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(columns, "PIECE_BYTES", 3000)


def build(dim=3):
    embed = oarlock.SparseEmbedding(dim, optimizer=oarlock.Adam(0.1), entry=oarlock.ShowClickEntry())
    return nn.ModuleDict({"embed": embed, "idle": oarlock.SparseEmbedding(1), "head": nn.Linear(dim, 1)})


class Trainer:
    def __init__(self, dim=3):
        self.model = fleet.distributed_model(build(dim))
        self.optimizer = fleet.distributed_optimizer(torch.optim.SGD(self.model.parameters(), 0.1), self.model)

    def touch(self, ids, clicks=None):
        self.optimizer.zero_grad()
        self.model["head"](self.model["embed"](torch.as_tensor(ids), clicks=clicks)).tanh().mean().backward()
        self.optimizer.step()


def rows(model):
    ids, weights = model["embed"].all_rows()
    return dict(zip(ids.tolist(), map(bytes, weights.numpy()), strict=True))


def manifest(path):
    return json.loads(Path(path, "manifest.json").read_bytes())


def arrays(path, key):
    return [safetensors.numpy.load_file(Path(path, part["file"])) for part in manifest(path)["tables"]["embed"][key]]


def ids_in(path, key):
    return sorted(id for piece in arrays(path, key) for id in piece["ids"].view(np.int64).tolist())


@pytest.fixture
def chain():
    trainer = Trainer()
    for number in range(3):
        trainer.touch(torch.arange(200) + 100 * number)
        fleet.save(f"out/{number}", trainer.model, parent=f"out/{number - 1}" if number else None, meta={number: 1})
    return trainer


def test_each_delta_holds_exactly_the_difference_and_the_chain_is_the_full_model():
    trainer, rng, before, gone = Trainer(), np.random.default_rng(0), {}, set()
    embed, returned = trainer.model["embed"], 0
    # An empty base, growth, churn, no change at all, a table that empties, and one that fills again.
    for number, (count, max_idle) in enumerate([(0, 9), (900, 9), (500, 2), (300, 2), (0, 9), (0, 0), (700, 1)]):
        if count:
            trainer.touch(rng.integers(-600, 600, count) * 0x1234_5678_9ABC_DE)
        embed.shrink(decay=1, max_idle=max_idle or None, min_score=0 if max_idle else 1e9)
        fleet.save(str(number), trainer.model, parent=str(number - 1) if number else None)
        fleet.save("full", trainer.model)
        now, loaded = rows(trainer.model), fleet.load(str(number), build())
        assert rows(loaded) == now and torch.equal(loaded["head"].weight, trainer.model["head"].weight)
        assert ids_in(str(number), "parts") == sorted(id for id in now if now[id] != before.get(id))
        assert ids_in(str(number), "removed_parts") == sorted(before.keys() - now.keys())
        assert all(piece.keys() == {"ids", "weight"} for piece in arrays(str(number), "parts"))
        assert manifest(str(number))["id"] == manifest("full")["id"]
        returned, gone, before = returned + len(gone & now.keys()), before.keys() - now.keys(), now
    assert returned > 100 and len({manifest(str(number))["id"] for number in range(7)}) == 6


def test_touching_1_percent_of_the_rows_gives_a_delta_under_2_percent(monkeypatch):
    monkeypatch.setattr(columns, "PIECE_BYTES", 1 << 20)
    trainer = Trainer(16)
    trainer.touch(torch.arange(100_000))
    fleet.save("base", trainer.model)
    trainer.touch(torch.arange(1000) * 100)
    trainer.model["embed"].shrink()  # It changes every row's counts, and no weight.
    fleet.save("delta", trainer.model, parent="base")
    base, delta = (sum(file.stat().st_size for file in Path(name).glob("table*")) for name in ("base", "delta"))
    assert 0.01 <= delta / base < 0.0102


def test_a_chain_is_read_one_small_part_of_each_delta_at_a_time(chain, monkeypatch):
    read, original = [], Reader.read_part
    monkeypatch.setattr(Reader, "read_part", lambda self, part: read.append(self.path.name) or original(self, part))
    next(Chain("out/2").rows("embed"))
    assert (read.count("1"), read.count("2")) == (1, 1)
    assert [len(piece["ids"]) for piece in arrays("out/2", "parts")] == [3000 // 8 // 20] * 11 + [2]


def test_verifying_a_chain_keeps_the_other_workers_waiting(chain, monkeypatch):
    reports = []
    monkeypatch.setattr(comm, "still_leading", lambda: reports.append(1))
    Path("out/2/table0-00011.safetensors").write_bytes(b"")
    with pytest.raises(StoreError, match="damaged"):
        fleet.load("out/2", build())
    assert len(reports) > 20


def test_min_score_brings_rows_in_and_out_without_their_being_touched():
    trainer = Trainer()
    trainer.touch([1, 2, 2, 2, 3], clicks=torch.tensor([0, 0, 0, 0, 1]))  # Scores 0.1, 0.3 and 1.
    fleet.save("0", trainer.model, min_score=0.25)
    trainer.model["embed"].shrink(decay=0.5, min_score=0)
    fleet.save("1", trainer.model, parent="0", min_score=0.25)
    fleet.save("2", trainer.model, parent="1", min_score=99)
    fleet.save("3", trainer.model, parent="2")
    assert [list(rows(fleet.load(name, build()))) for name in "0123"] == [[2, 3], [3], [], [1, 2, 3]]
    with pytest.raises(ConfigError, match="min_score is -1"):
        fleet.save("4", trainer.model, min_score=-1)


def test_a_zero_that_changes_its_sign_is_a_change():
    model = build()
    for name, parent, zero in (("0", None, 0.0), ("1", "0", -0.0)):
        model["embed"].write_rows(torch.tensor([5]), torch.full((1, 3), zero))
        fleet.save(name, model, parent=parent)
    assert rows(fleet.load("1", build())) == rows(model)


@pytest.mark.parametrize("fault", ["missing", "replaced", "damaged"])
@pytest.mark.parametrize("link", ["out/0", "out/1"])
def test_a_gap_is_refused_and_costs_no_rows(chain, fault, link):
    if fault == "missing":
        shutil.rmtree(link)
    elif fault == "replaced":
        fleet.save(link, chain.model)
    else:
        Path(link, "table0-00000.safetensors").write_bytes(b"")
    before = rows(chain.model)
    for attempt in (lambda: fleet.load("out/2", chain.model), lambda: fleet.save("out/3", chain.model, parent="out/2")):
        with pytest.raises(StoreError, match=f"{link}.*damaged" if fault == "damaged" else f"has a gap.*{link}"):
            attempt()
    assert rows(chain.model) == before and not list(Path("out").glob("*3*"))


def test_a_chain_can_move_and_a_link_can_become_a_base(chain, capsys):
    shutil.move("out", "elsewhere")
    Path("latest").symlink_to("elsewhere/2")
    stored.inspect(Path("latest"))
    found = json.loads(capsys.readouterr().out)
    assert (found["kind"], len(found["chain"]), found["meta"]) == ("delta", 3, {"0": 1, "1": 1, "2": 1})
    assert [found["tables"]["embed"][key] for key in ("rows", "changed", "removed")] == [400, 200, 0]
    fleet.save("elsewhere/1", fleet.load("elsewhere/1", build()))
    shutil.rmtree("elsewhere/0")
    assert rows(fleet.load("latest", build())) == rows(chain.model)


def test_what_cannot_be_a_parent_is_refused(chain):
    for path in ("out/0", "out/2"):
        with pytest.raises(ConfigError, match="which it rests on"):
            fleet.save(path, chain.model, parent="out/2")
    with pytest.raises(ConfigError, match="holds a different model"):
        fleet.save("out/3", build(dim=4), parent="out/2")
    run = fleet.Run("run", chain.model, chain.optimizer)
    list(run.batches([1]))
    run.close()
    with pytest.raises(ConfigError, match="cannot be a parent"):
        fleet.save("out/3", chain.model, parent="run/checkpoints/step-000000001")
    assert rows(fleet.load("out/2", build())) == rows(chain.model)


def test_a_chain_that_loops_is_refused(chain):
    fields = manifest("out/1")
    text = json.dumps(fields | {"parent": {"path": "2", "id": manifest("out/2")["id"]}}).encode()
    Path("out/1/manifest.json").write_bytes(text)
    Path("out/1/manifest.xxh128").write_text(xxhash.xxh3_128_hexdigest(text))
    with pytest.raises(StoreError, match="has a gap"):
        fleet.load("out/2", build())
