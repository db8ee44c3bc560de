import collections
import json
import math
import os

import numpy as np
import pytest
import safetensors.numpy
import torch
import xxhash
from processes import oarlock as command
from torch import nn

import oarlock
from oarlock import ConfigError, StoreError, fleet
from oarlock.checkpoint import disk, tree
from oarlock.table import columns


def build(dim=3, rows=0):
    model = nn.ModuleDict({"embed": oarlock.SparseEmbedding(dim), "a": nn.Linear(2, 2), "b": nn.Linear(2, 2)})
    model["b"].weight = model["a"].weight
    model["norm"] = nn.BatchNorm1d(2).bfloat16()
    model["embed"].write_rows(torch.arange(rows) * -7, torch.randn(rows, dim))
    return model


def contents(model):
    return model["embed"].all_rows(), [*model.parameters(), *model.buffers()]


@pytest.fixture
def saved(tmp_path, monkeypatch):
    monkeypatch.setattr(columns, "PIECE_BYTES", 4000)
    model = build(rows=1000)
    fleet.save(tmp_path / "model", model, meta={"note": "<first>"})
    return tmp_path / "model", model


def test_a_model_comes_back_whole_and_replaces_the_rows_that_were_there(saved):
    path, model = saved
    torch.testing.assert_close(contents(fleet.load(path, build(rows=2000))), contents(model), rtol=0, atol=0)


def test_the_files_can_be_read_by_the_specification_alone(saved):
    path, model = saved
    text = (path / "manifest.json").read_bytes()
    assert xxhash.xxh3_128_hexdigest(text) == (path / "manifest.xxh128").read_text().strip()
    parts = json.loads(text)["tables"]["embed"]["parts"]
    assert len(parts) == 5
    assert all(xxhash.xxh3_128_hexdigest((path / part["file"]).read_bytes()) == part["xxh128"] for part in parts)
    pieces = [safetensors.numpy.load_file(path / part["file"]) for part in parts]
    ids, weight = (np.concatenate([piece[name] for piece in pieces]) for name in ("ids", "weight"))
    assert len(ids) == 1000
    assert np.array_equal(weight, model["embed"].read_rows(torch.from_numpy(ids.view(np.int64))))


@pytest.mark.parametrize("damage", ["flip", "cut", "delete"])
def test_damage_to_any_file_is_named_and_costs_no_rows(saved, damage):
    path, _ = saved
    model = build(rows=5)
    for file in sorted(path.iterdir()):
        whole = file.read_bytes()
        file.unlink()
        if damage != "delete":
            file.write_bytes(whole[:-9] if damage == "cut" else whole[:-9] + bytes([whole[-9] ^ 1]) + whole[-8:])
        with pytest.raises(StoreError, match=file.name):
            fleet.load(path, model)
        assert len(model["embed"]) == 5
        file.write_bytes(whole)


def test_another_model_or_a_later_version_is_refused(saved):
    path, _ = saved
    with pytest.raises(ConfigError, match=r"table 'embed' is \[3\] there and \[4\] here"):
        fleet.load(path, build(dim=4))
    text = (path / "manifest.json").read_bytes().replace(b'"version": 1', b'"version": 99')
    (path / "manifest.json").write_bytes(text)
    (path / "manifest.xxh128").write_text(xxhash.xxh3_128_hexdigest(text))
    with pytest.raises(StoreError, match="upgrade Oarlock"):
        fleet.load(path, build())


@pytest.mark.parametrize("call", [fleet.save, fleet.load])
def test_arguments_in_the_order_of_torch_save_are_explained(saved, call):
    path, model = saved
    for first in (model, {"weight": torch.ones(1)}):
        with pytest.raises(ConfigError, match=rf"fleet.{call.__name__}\(path, model\)"):
            call(first, path)


def test_saving_never_deletes_other_peoples_files(saved, tmp_path):
    path, model = saved
    (path / "notes.txt").write_text("mine")
    for target in (path, tmp_path, path / "notes.txt"):
        with pytest.raises(StoreError, match="would delete"):
            fleet.save(target, model)
    (path / "notes.txt").rename(path / "adapter.safetensors")
    with pytest.raises(StoreError, match="would delete adapter"):
        fleet.save(path, model)
    assert (path / "adapter.safetensors").read_text() == "mine"


def test_a_manifest_is_strict_json(saved):
    path, model = saved
    fleet.save(path, model, meta={"auc": math.nan})
    assert json.loads((path / "manifest.json").read_text())["meta"] == {"auc": None}
    for wrong in ({"path": path}, "a note"):
        with pytest.raises(ConfigError, match="JSON values"):
            fleet.save(path, model, meta=wrong)


class Crash(BaseException):
    pass


@pytest.mark.parametrize("can_exchange", [True, False])
def test_a_crash_at_any_point_of_a_save_leaves_the_old_model_or_the_new(saved, monkeypatch, can_exchange):
    path, old = saved
    if not can_exchange:
        monkeypatch.setattr(disk, "_exchange", lambda *_: False)
    new, seen = build(rows=3), []
    for crash_at in range(1, 100):
        fleet.save(path, old)
        calls = []

        def counted(function, calls=calls, crash_at=crash_at):
            def call(*args, **kwargs):
                calls.append(function)
                if len(calls) == crash_at:
                    raise Crash
                return function(*args, **kwargs)

            return call

        with monkeypatch.context() as patch:
            patch.setattr(os, "fsync", counted(os.fsync))
            patch.setattr(os, "rename", counted(os.rename))
            try:
                fleet.save(path, new)
                break
            except Crash:
                seen.append(len(fleet.load(path, build())["embed"]))
    assert seen == sorted(seen, reverse=True) and set(seen) == {1000, 3}
    assert list(path.parent.iterdir()) == [path]


def test_inspect_describes_and_verifies(saved):
    path, _ = saved
    found = json.loads(command("inspect", path).stdout)
    assert (found["kind"], found["tables"]["embed"]["rows"], found["meta"]) == ("model", 1000, {"note": "<first>"})
    (path / "table0-00002.safetensors").write_bytes(b"")
    result = command("inspect", path, check=False)
    assert result.returncode == 1
    assert result.stderr.startswith(f"error: {path}/table0-00002.safetensors is damaged")


def test_state_survives_without_pickle():
    plain = {0: (1, "x", None, b"\0"), "0": {2}, "best": -math.inf, "milestones": collections.Counter([3, 3])}
    tensors = [torch.arange(6).view(2, 3).t(), torch.tensor(1.5), torch.empty(0), np.arange(3)]
    back, tensors_back = tree.unpack(tree.pack([plain, tensors], "state"))
    assert back == plain and type(back["milestones"]) is collections.Counter
    torch.testing.assert_close(tensors_back, tensors)
    with pytest.raises(ConfigError, match="state/f is a builtin_function_or_method"):
        tree.pack({"f": print}, "state")
