import collections
import gc
import itertools
import json
import shutil
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import production_scenarios as scenarios
import pyarrow as pa
import pytest
import safetensors.numpy
import torch
import xxhash
from exports import HOURS, REQUEST, Net
from jobs.clicks import scores
from processes import DEADLINE, wait_for

import oarlock
from oarlock import ConfigError, DataError, Predictor, StoreError, fleet
from oarlock.checkpoint import Reader
from oarlock.data import from_columns
from oarlock.serving import scoring
from oarlock.serving.tables import ServedRows


def version(predictor, expected):
    found = predictor.predict(REQUEST)
    (index,) = [index for index, each in enumerate(expected) if np.array_equal(found, each)]
    return index


def test_dicts_pandas_and_arrow_match_the_command(clicks, tmp_path, lone_worker):
    clicks.train(tmp_path / "run", "train.epochs=1", "model.name=deepfm", 'data.label=["click", "buy"]')
    printed, predictor, table = (
        scores(tmp_path / "run", clicks.folder / "test.csv"),
        Predictor(tmp_path / "run"),
        clicks.test,
    )
    frame = table.to_pandas()
    forms = [table, table.to_batches()[0], table.to_pydict(), dict(frame.items()), frame, frame.convert_dtypes()]
    forms += [
        frame.astype({"user": "category"}).set_axis(frame.index[::-1]),
        table.to_pandas(types_mapper=pd.ArrowDtype),
    ]
    for columns in forms:
        np.testing.assert_array_equal(predictor.predict(columns), printed)
    np.testing.assert_allclose(predictor.predict(frame.iloc[[7]].drop(columns="click")), printed[[7]], atol=1e-6)
    assert predictor.predict(frame[:0]).shape == predictor.predict(table[:0]).shape == (0, 2)
    with pytest.raises(DataError, match=r"row 1 .*'views'"):
        predictor.predict(table[:2].to_pydict() | {"views": [1, "many"]})
    with pytest.raises(DataError, match="no column 'age'"):
        predictor.predict(frame.drop(columns="age"))
    with pytest.raises(ConfigError, match="takes no module"):
        Predictor(tmp_path / "run", Net)

    clicks.train(tmp_path / "other", "train.epochs=1", 'data.sparse=["item"]')
    predictor.update(tmp_path / "other")
    np.testing.assert_array_equal(predictor.predict(frame), scores(tmp_path / "other", clicks.folder / "test.csv"))


def test_a_scripts_model_takes_its_module_in_any_form_and_leaves_it_alone(expected):
    own, name = Net(), f"{scenarios.EXAMPLES}/endless.py:Net"
    own.embed(torch.tensor([5]))
    before, random = own.head[0].weight.clone(), torch.get_rng_state()
    assert [version(Predictor("out/3", module), expected) for module in (own, Net, name)] == [3, 3, 3]
    assert own.training and len(own.embed) == 1 and torch.equal(own.head[0].weight, before)
    assert torch.equal(torch.get_rng_state(), random)
    pa.csv.write_csv(pa.table(REQUEST), "request.csv")
    printed = "".join(scoring.predict(Path("out/3"), ["request.csv"], module=name)).split()
    np.testing.assert_array_equal(np.array(printed, float), expected[3])
    with pytest.raises(ConfigError, match=r"--module FILE\.py:CLASS"):
        Predictor("out/3")
    own.head = torch.nn.Linear(1, 1)
    with pytest.raises(ConfigError, match="holds a different model"):
        Predictor("out/3", own)


def test_updates_need_no_parent_on_disk_and_free_the_old_table_at_once(expected):
    predictor = Predictor("out/0", Net)
    gc.disable()
    try:
        for hour in range(1, HOURS):
            shutil.rmtree(f"out/{hour - 1}")
            old = weakref.ref(predictor._version.tables["embed"])
            predictor.update(f"out/{hour}")
            assert old() is None
            predictor.update(f"out/{hour}")  # As a caller who is not sure of the first would.
            assert version(predictor, expected) == hour
    finally:
        gc.enable()
    assert json.loads(Path("out/5/manifest.json").read_text())["tables"]["embed"]["removed"] > 0
    assert predictor.id == Predictor("last", Net).id
    torch.testing.assert_close(predictor._version.model.embed.all_rows(), fleet.load("last", Net()).embed.all_rows())


@pytest.mark.parametrize(("pooling", "imported"), [("sum", False), ("sum", True), ("mean", False), ("max", True)])
def test_served_tables_read_as_the_modules_own_do(tmp_path, lone_worker, pooling, imported):
    class Lists(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.embed = oarlock.SparseEmbedding(3, pooling=pooling, padding_id=0, init_range=1)
            self.empty = oarlock.SparseEmbedding(2)

        def forward(self, batch):
            slot, unseen = batch.sparse["ids"], self.empty.eval()(batch.sparse).view(len(batch), -1)
            history = self.embed.sequence(slot, 2)[0].flatten(1)
            first = self.embed(slot.ids[:1]).expand(len(batch), 3)
            return torch.cat([self.embed(slot), history, first, unseen], 1).sum(1)

    (tmp_path / "rows").write_text(f"1 1:1 2:1 3:1 {2**64 - 1}:1\n")
    model = fleet.distributed_model(Lists())
    if imported:  # It brings a row for the padding id.
        other = oarlock.SparseEmbedding(3)
        other.write_rows(torch.tensor([0]), torch.ones(1, 3))
        model.embed.load_state_dict(other.state_dict())
    model(next(iter(oarlock.QueueDataset(tmp_path / "rows", schema := oarlock.Schema("y"), format="libsvm"))))
    fleet.save(tmp_path / "model", model)
    request = {"ids": [{1: 0.3, 2: -2, 3: 0.7}, {}, {0: 1, 2**64 - 1: 2}, {99: 1, 3: 1}, [2, 2]]}
    logits = model.eval()(from_columns(schema, request, "libsvm")).double()
    predictor = Predictor(tmp_path / "model", model)
    assert len(logits.unique()) == 5 and predictor.predict({"ids": []}).shape == (0,)
    np.testing.assert_array_equal(predictor.predict(request), logits.sigmoid())


def rewrite(folder, change):
    """Change a table's first part as another program might, with the right checksums."""
    fields = json.loads(Path(folder, "manifest.json").read_text())
    part = fields["tables"]["embed"]["parts"][0]
    arrays = safetensors.numpy.load_file(Path(folder, part["file"]))
    data = safetensors.numpy.save({name: change(array).copy() for name, array in arrays.items()})
    part.update(bytes=len(data), xxh128=xxhash.xxh3_128_hexdigest(data))
    Path(folder, part["file"]).write_bytes(data)
    Path(folder, "manifest.json").write_text(text := json.dumps(fields))
    Path(folder, "manifest.xxh128").write_text(xxhash.xxh3_128_hexdigest(text.encode()))


def test_a_table_that_memory_cannot_hold_is_scored_from_disk(expected, tmp_path, monkeypatch):
    monkeypatch.setattr("oarlock.runtime.headroom.available", lambda: 100)
    monkeypatch.setenv("TMPDIR", str(tmp_path / "spill"))
    with pytest.raises(StoreError, match="the table needs the disk"):
        Predictor("out/3", Net)
    (tmp_path / "spill").mkdir()
    predictor = Predictor("out/3", Net)
    assert version(predictor, expected) == 3
    assert str(tmp_path / "spill") in Path("/proc/self/maps").read_text()
    assert not list((tmp_path / "spill").iterdir())


def test_a_refused_update_leaves_the_old_model(expected):
    predictor = Predictor("out/2", Net)
    Path("out/3/table0-removed-00000.safetensors").write_bytes(b"")
    rewrite("last", lambda array: array[::-1])
    rewrite("out/0", lambda array: array[1:])
    for path, words in [
        ("out/4", "has a gap: out/4 is a delta from out/3"),
        ("out/1", "has a gap"),
        ("out/3", "removed-00000.safetensors is damaged"),
        ("last", "rows in order"),
        ("out/0", "does not come to"),
        ("out/9", "not a folder"),
    ]:
        with pytest.raises(StoreError, match=words):
            predictor.update(path)
        assert version(predictor, expected) == 2


def test_a_request_that_an_update_overtakes_ends_on_the_old_model(expected):
    updates = []

    class Overtaken(Net):
        def forward(self, batch):
            while updates:
                predictor.update(updates.pop(0))
            return super().forward(batch)

    predictor = Predictor("out/0", Overtaken)
    updates += ["out/1", "out/2"]
    assert [version(predictor, expected) for _ in "12"] == [0, 2]


def test_threads_see_whole_models_during_updates(expected):
    predictor, seen, done = Predictor("out/0", Net), collections.Counter(), threading.Event()

    def ask():
        while not done.is_set():
            seen[version(predictor, expected)] += 1

    with ThreadPoolExecutor(4) as pool:
        askers = [pool.submit(ask) for _ in range(4)]
        try:
            for hour in itertools.islice(itertools.cycle(range(HOURS)), 1, 14):
                predictor.update(f"out/{hour}")
                wait_for(lambda hour=hour: seen[hour] or any(asker.done() for asker in askers), "a request")
        finally:
            done.set()
        assert [asker.result(DEADLINE) for asker in askers] == [None] * 4
    assert len(seen) == HOURS


def test_any_run_of_deltas_gives_the_rows_that_a_dict_holds(tmp_path, lone_worker):
    rng = np.random.default_rng(0)
    every = np.arange(300, dtype=np.uint64)
    rows = {}
    served = None
    for number in range(25):
        ids = rng.choice(300, rng.choice([0, 2, 10, 60]) if number else 200, replace=False).tolist()
        rows |= dict(zip(ids, rng.integers(9, size=(len(ids), 2)).tolist(), strict=True))
        rows = {id: row for id, row in rows.items() if number % 3 or rng.random() > 0.05}
        embed = oarlock.SparseEmbedding(2)
        embed.write_rows(torch.tensor(list(rows)), torch.tensor(list(rows.values())).float())
        fleet.save(tmp_path / str(number), embed, parent=tmp_path / str(number - 1) if number else None)
        reader = Reader(tmp_path / str(number))
        (name,) = reader.manifest.tables
        served = served.after(reader, name) if number else ServedRows.load(reader, name, shared_folder=tmp_path)
        weight, found = served.look_up(every)
        assert weight.tolist() == [rows.get(id, [0, 0]) for id in range(300)]
        assert found.tolist() == [id in rows for id in range(300)]
        exported = [
            pair for piece in served.pieces() for pair in zip(*map(np.ndarray.tolist, piece.values()), strict=True)
        ]
        assert dict(exported) == rows and len(exported) == len(served)
        assert len(served._layers) <= 8


def test_ids_that_deltas_brought_and_took_away_are_forgotten(tmp_path, lone_worker):
    served = None
    for number in range(20):
        embed = oarlock.SparseEmbedding(2)
        embed.write_rows(torch.arange(10) + 10 * number, torch.ones(10, 2))
        fleet.save(tmp_path / str(number), embed, parent=tmp_path / str(number - 1) if number else None)
        reader = Reader(tmp_path / str(number))
        (name,) = reader.manifest.tables
        served = served.after(reader, name) if number else ServedRows.load(reader, name, None)
        _, found = served.look_up(np.arange(200, dtype=np.uint64))
        assert np.flatnonzero(found).tolist() == [*range(10 * number, 10 * number + 10)]
    # The rows that are live, and those of the base that are not.
    assert sum(len(layer.live) for layer in served._layers) == 20
