"""The folders under saves/ were written by Paddle 2.6.2, and their pulled.json holds what it then looked up."""

import gzip
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from typer.testing import CliRunner

import oarlock
from oarlock import ConfigError, DataError, fleet
from oarlock.cli import app
from oarlock.paddle import importer

SAVES = Path(__file__).parent / "saves"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def convert(*arguments, dim=4):
    arguments = ["import-paddle", *map(str, arguments), "--out", "table", "--dim", str(dim)]
    said = CliRunner().invoke(app, arguments, catch_exceptions=False).stdout
    state = fleet.load("table", oarlock.SparseEmbedding(dim)).state_dict()
    assert said.startswith(f"{len(state['ids']):,} rows") and not state["state"].any()
    rows = zip(*(state[key].tolist() for key in ("ids", "weight", "shows", "clicks")), strict=True)
    return {str(id % 2**64): {"weight": weight, "shows": shows, "clicks": clicks} for id, weight, shows, clicks in rows}


@pytest.mark.parametrize("save", sorted(path.parent.name for path in SAVES.glob("*/pulled.json")))
def test_rows_are_what_paddle_itself_looks_up(save):
    accessor, rule, mode = save.split("-")
    found = convert(SAVES / save, "--optimizer", rule, "--accessor", "double" if accessor == "double" else "common")
    pulled = json.loads((SAVES / save / "pulled.json").read_text())
    # A base or a delta leaves out the three ids that score least.
    expected = dict(list(pulled.items())[3:]) if mode in "12" else pulled
    assert found == {id: row | {"weight": pytest.approx(row["weight"], rel=1e-5)} for id, row in expected.items()}
    assert sum(all(row["weight"][1:]) for row in found.values()) == 5


def test_many_rows_in_small_reads_and_a_later_save_wins(monkeypatch):
    monkeypatch.setattr(importer, "_READ_BYTES", 5000)
    monkeypatch.setattr(importer, "PIECE_BYTES", 4000)
    rng, expected = np.random.default_rng(0), {}
    ids = rng.integers(2**64, size=1500, dtype=np.uint64)
    for name, chosen in (("base", ids[:1000]), ("delta", ids[800:])):
        weights = rng.integers(-99, 99, (len(chosen), 2)) / 64
        lines = [
            f"{id} -1 3 0 2.5 {len(name)} {w} 0 0 0.9 0.9 {v} 7\r\n" for id, (w, v) in zip(chosen, weights, strict=True)
        ]
        Path(name).write_bytes(gzip.compress("".join(lines).rstrip().encode()))
        expected |= {
            str(id): {"weight": w, "shows": 2.5, "clicks": len(name)}
            for id, w in zip(chosen, weights.tolist(), strict=True)
        }
    assert convert("base", "delta", "--optimizer", "adam", "--vector-optimizer", "adagrad", dim=2) == expected


GOOD = "7 0 0 1.1 2 1 0 0\n\n"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            GOOD + "8 0 0 1 2 1 0 0 1 2 3",
            "line 3: expected 8 values, or 12 with a vector, found 11.*--dim 4 --optimizer adam",
        ),
        (GOOD + "8 0 0 1 2 1 0 0 1 x 3 0", "line 3: expected a finite weight, found 'x'"),
        (GOOD + "8 0 0 1 2 1 nan 0", "line 3: expected a finite weight, found 'nan'"),
        (GOOD + f"{2**64} 0 0 1 2 1 0 0", "line 3: expected an id"),
        (GOOD + "1.8e19 0 0 1 2 1 0 0", "line 3: expected an id"),
        (GOOD + "8 0 0 1 -2 1 0 0", "line 3: expected shows of 0 or more"),
        (GOOD + GOOD, "id 7 occurs twice"),
        ("0.13808 0 0\n", "line 1: .*dense table"),
        ("\n", "no rows"),
    ],
)
def test_a_bad_line_is_named_and_nothing_is_written(text, message):
    Path("part").write_text(text)
    with pytest.raises(DataError, match=message):
        convert("part")
    assert [path.name for path in Path().iterdir()] == ["part"]


def test_wrong_options_and_incomplete_saves_are_refused():
    for save, options, dim, message in [
        ("double-adagrad-0", [], 4, "is it --accessor double"),
        ("sparse-adagrad-0", ["--accessor", "double"], 4, "is it --accessor common"),
        ("sparse-adagrad-0", [], 3, "--dim 4 --optimizer adagrad"),
        ("sparse-adam-0", [], 4, "--dim 4 --optimizer adam"),
        ("sparse-adam-0", ["--optimizer", "lion"], 4, "no optimizer 'lion'"),
        (".", [], 4, "holds 6 sparse tables"),
    ]:
        with pytest.raises(oarlock.OarlockError, match=message):
            convert(SAVES / save, *options, dim=dim)
    shutil.copytree(SAVES / "sparse-adagrad-0", "copy", ignore=lambda *_: ["part-000-00000.gz"])
    with pytest.raises(DataError, match="lacks shard 0"):
        convert("copy")


@pytest.mark.parametrize("kept", [1, 3, 5])
def test_a_save_whose_last_shards_are_missing_is_refused(kept):
    rest = (SAVES / "sparse-naive-2/000/part-000-00000").read_text().split(" ", 1)[1]
    ids = np.random.default_rng(0).integers(0, 2**64, 300, np.uint64).tolist()
    Path("save").mkdir()
    shards = [Path(f"save/part-{shard // 3:03}-{shard:05}") for shard in range(6)]
    for shard, path in enumerate(shards):
        path.write_text("".join(f"{id} {rest}" for id in ids if id % 6 == shard))
    assert len(convert("save", "--optimizer", "naive")) == 300
    for path in shards[kept:]:
        path.unlink()
    with pytest.raises(DataError, match=f"save has {kept} shards, but its ids are those of a table of 6"):
        convert("save", "--optimizer", "naive")
    assert len(convert("save/part-*", "--optimizer", "naive")) == sum(id % 6 < kept for id in ids)


def test_a_model_is_not_replaced(lone_worker):
    fleet.save("table", nn.Linear(1, 1))
    with pytest.raises(ConfigError, match="holds a model"):
        convert(SAVES / "sparse-adagrad-0")
    fleet.load("table", nn.Linear(1, 1))


def test_an_imported_table_goes_into_a_model_and_leaves_the_rest_alone():
    convert(SAVES / "sparse-adagrad-0", "--name", "goods")
    model = nn.ModuleDict({name: oarlock.SparseEmbedding(4) for name in ("users", "goods")} | {"head": nn.Linear(4, 1)})
    model["users"](torch.tensor([1]))
    head = model["head"].weight.clone()
    fleet.load("table", model)
    assert (len(model["users"]), len(model["goods"])) == (1, 8) and torch.equal(model["head"].weight, head)
    assert model["goods"].shrink(decay=1, min_score=2) == 3  # By Paddle's counts.
    with pytest.raises(ConfigError, match="4 wide, and the model's 5"):
        fleet.load("table", oarlock.SparseEmbedding(5))
    with pytest.raises(ConfigError, match="import with --name"):
        fleet.load("table", nn.ModuleList(oarlock.SparseEmbedding(4) for _ in "ab"))
