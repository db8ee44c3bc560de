"""onnxruntime, fed by nothing but what `inputs.json` says, against `Predictor`."""

import json
from pathlib import Path

import every_model
import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from exports import Net
from jobs import shop
from xxhash import xxh64_intdigest

from oarlock import ConfigError, Predictor, fleet
from oarlock.jobs import jobfile, training
from oarlock.serving.export import files
from oarlock.serving.export.network import FrozenNetwork
from oarlock.serving.version import Version

pytestmark = pytest.mark.usefixtures("lone_worker")


def make_rows(count, seed):
    """Ragged lists, empty cells, a long tail, a column far from zero, and with another seed unknown ids."""
    rng = np.random.default_rng(seed)
    rows = pd.DataFrame({"user": [f"u{k}" if k else "" for k in rng.integers(20 + seed, size=count)]})
    rows["tags"] = ["|".join(f"t{k}" for k in rng.integers(30 + seed, size=rng.integers(4))) for _ in range(count)]
    rows["views"] = np.where(rng.random(count) < 0.2, np.nan, np.exp(3 * rng.normal(size=count)) - 1)
    rows["year"] = 2000.0 + rng.integers(20, size=count)
    rows["time"] = 1_750_000_000 + rng.integers(300, size=count)
    rows["y"] = (rng.logistic(size=count) < (rows.year - 2010) / 3 + rows.tags.str.contains("t1") * 2).astype(int)
    rows["z"] = rows.user.str.endswith("1").astype(int)
    return rows


def train(folder, *settings, **data):
    values = {"data": {"train": "rows", "label": "y"} | data, "model": {"dim": 3, "hidden": [8]}}
    values["train"] = {"epochs": 2, "lr": 0.03, "checkpoint_every": 0}
    training.train(jobfile.build(values, settings, folder=folder, source="test"), folder / "run")
    return folder / "run"


def train_on_rows(folder, *settings, **data):
    make_rows(400, 0).to_csv(folder / "rows", index=False)
    columns = {"dense": ["views", "year", "time"], "sparse": ["user", "tags"], "list_separator": "|"}
    return train(folder, "table.lr=0.2", *settings, **columns | data)


def hashed(space, text):
    return int(np.uint64(xxh64_intdigest(text.encode(), xxh64_intdigest(space.encode()))).view(np.int64))


def texts_of(cell, separator):
    return cell.split(separator) if separator else [cell]


def feed(folder, rows):
    about = json.loads((folder / "inputs.json").read_text(encoding="utf-8"))
    cells = [
        [hashed(slot["space"], text) for text in texts_of(row[slot["name"]], slot["list_separator"]) if text]
        for _, row in rows.iterrows()
        for slot in about["slots"]
    ]
    inputs = {
        "dense": rows[about["dense"]].to_numpy(np.float64),
        "ids": np.array([id for cell in cells for id in cell], np.int64),
        "lengths": np.array(list(map(len, cells)), np.int64).reshape(len(rows), len(about["slots"])),
    }
    if "embeddings" in about["inputs"]:
        store = pd.read_parquet(folder / "table.parquet").set_index("id").embedding
        zeros = np.zeros_like(store.iloc[0])
        inputs["embeddings"] = np.array([store.get(id, zeros) for id in inputs["ids"]], np.float32).reshape(
            -1, len(zeros)
        )
    return {name: inputs[name] for name in about["inputs"]}


def session(folder):
    return onnxruntime.InferenceSession(folder / "model.onnx", providers=["CPUExecutionProvider"])


@pytest.mark.parametrize(
    ("settings", "table"),
    [
        (["model.name=deepfm", 'data.label=["y", "z"]', "model.batch_norm=true", "model.dropout=0.1"], True),
        (["model.name=wide_deep", "table.pooling=max", "model.pieces=64", "features.year.buckets=8"], False),
        *(
            pytest.param(settings, True, marks=pytest.mark.slow)
            for settings in (
                ["model.name=lr", "data.dense=[]"],
                ["model.name=fm", "table.pooling=mean"],
                ["model.name=dnn"],
                ["model.name=dcn"],
                ["model.name=deepfm", "data.sparse=[]"],
            )
        ),
    ],
    ids=str,
)
def test_onnxruntime_gives_the_models_scores(tmp_path, settings, table):
    run = train_on_rows(tmp_path, *settings)
    files.export(run, tmp_path / "out", table=table)
    predictor = Predictor(run)
    runtime = session(tmp_path / "out")
    rows = make_rows(200, 5)
    assert predictor.predict(rows).std() > 0.05
    for some in (rows, rows[:1], rows[:2].assign(user="", tags="")):
        (found,) = runtime.run(["predictions"], feed(tmp_path / "out", some))
        np.testing.assert_allclose(found, predictor.predict(some), atol=1e-5, rtol=0)
    assert b"site-packages" not in (tmp_path / "out/model.onnx").read_bytes()
    if (hash := json.loads((tmp_path / "out/inputs.json").read_text(encoding="utf-8"))["hash"]) is not None:
        vectors = {each["text"]: int(each["id"]) for each in hash["test_vectors"]}
        assert (vectors["7.0"], vectors["北京"]) == (hashed("user", "7"), hashed("user", "北京"))


@pytest.mark.parametrize("pooling", ["sum", pytest.param("mean", marks=pytest.mark.slow)])
def test_weighted_ids_of_any_size_pass_torch_export_and_onnx(tmp_path, pooling):
    rng = np.random.default_rng(0)
    cells = [{k % 7 + 10: 0.5, 2**64 - 1 - k % 3: 1e4 * rng.exponential()} for k in range(300)]
    lines = [
        f"{k % 7 < 3:d} {' '.join(f'{id}:{value}' for id, value in cell.items())}\n" for k, cell in enumerate(cells)
    ]
    (tmp_path / "rows").write_text("".join(lines))
    run = train(tmp_path, "model.name=fm", f"table.pooling={pooling}", format="libsvm", sparse=["ids"])
    cells = [*cells[:20], {}, {99: 7, 11: -30}]
    inputs = {
        "ids": np.array([id for cell in cells for id in cell], np.uint64).view(np.int64),
        "lengths": np.array([[len(cell)] for cell in cells]),
        "weights": np.array([value for cell in cells for value in cell.values()], np.float32),
    }
    expected = Predictor(run).predict({"ids": cells})
    (tmp_path / "out").mkdir()
    (tmp_path / "out/inputs.json").write_text('{"model_id": "an earlier export"}')
    files.export(run, tmp_path / "out")
    np.testing.assert_allclose(session(tmp_path / "out").run(None, inputs)[0], expected, atol=1e-5, rtol=0)
    tensors = {name: torch.from_numpy(array) for name, array in inputs.items()}
    program = files.to_program(FrozenNetwork(Version.load(run, None, "cpu"), table=True).eval(), tensors)
    np.testing.assert_allclose(program.module()(**tensors).detach(), expected, atol=1e-5, rtol=0)


def test_other_models_and_other_folders_are_refused(tmp_path):
    fleet.save(tmp_path / "own", Net())
    with pytest.raises(ConfigError, match="no built-in model"):
        files.export(tmp_path / "own", tmp_path / "out")
    run = train_on_rows(tmp_path, "model.name=lr")
    with pytest.raises(ConfigError, match="holds other things"):
        files.export(run, run)
    (tmp_path / "data").mkdir()
    for name in ("items.parquet", "inputs.json"):  # The user's own, with the names of an export's.
        (tmp_path / "data" / name).write_text("{}")
        with pytest.raises(ConfigError, match="holds other things"):
            files.export(run, tmp_path / "data")
    with pytest.raises(ConfigError, match="looks like a URL"):
        files.export(run, Path("s3://bucket/model"))


@pytest.mark.slow
@pytest.mark.parametrize("name", every_model.CASES)
def test_models_of_several_tasks_histories_and_retrieval(tmp_path, name):
    training.train(every_model.job(shop.write_log(tmp_path, 300), name), tmp_path / "run")
    files.export(tmp_path / "run", tmp_path / "onnx")
    predictor = Predictor(tmp_path / "run")
    runtime = session(tmp_path / "onnx")
    for count in (1, 40):
        rows = shop.make_log(count, 5)
        [found] = runtime.run(None, feed(tmp_path / "onnx", rows))
        if name in ("two_tower", "sasrec"):
            items = pd.read_parquet(tmp_path / "onnx/items.parquet")
            texts, vectors = predictor.item_vectors()
            assert list(items["item"]) == texts
            found = found @ np.stack(items.vector).T
            expected = predictor.query_vectors(rows) @ vectors.T
        else:
            expected = predictor.predict(rows)
        np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-5)
