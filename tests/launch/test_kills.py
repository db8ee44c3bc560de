"""Real kills at chosen steps, under the launcher."""

import collections
import json
import shutil

import async_scenarios
import pytest
import resumable
import scenarios
import torch
from processes import oarlock, plant, stored_bytes

from oarlock import fleet


@pytest.fixture
def launch(tmp_path):
    scenarios.write_all(tmp_path)

    def launch(folder, workers, servers, kind="sync", check=True):
        layout = ["--workers", workers, "--servers", servers]
        return oarlock("launch", *layout, resumable.__file__, folder, kind, cwd=tmp_path, check=check)

    return launch


@pytest.mark.slow
def test_every_kind_of_kill_ends_bit_for_bit_where_an_unbroken_run_ends(tmp_path, launch):
    launch("unbroken", 3, 1)
    plant(tmp_path, "worker-7", "server-13", "save-25", "job-28", "term-32")

    killed = launch("broken", 3, 1, check=False)
    assert killed.returncode == -9
    assert [
        line.split(" (")[0] for line in killed.stderr.splitlines() if "restarting" in line or "resuming" in line
    ] == [
        "worker 2 was killed by SIGKILL",
        "resuming broken from step 5",
        "server 0 was killed by SIGKILL",
        "resuming broken from step 10",
        "worker 0 was killed by SIGKILL",
        "resuming broken from step 20",
    ]
    stopped = launch("broken", 3, 1, check=False)
    assert stopped.returncode == 143 and "resuming broken from step 25" in stopped.stderr
    status = json.loads((tmp_path / "broken/status.json").read_text())
    assert 32 <= status["step"] < 40 and f"stopped at step {status['step']} with a checkpoint" in stopped.stderr
    assert sorted(status["pids"]) == ["server-0", "worker-0", "worker-1", "worker-2"]
    assert f"resuming broken from step {status['step']}" in launch("broken", 3, 1).stderr

    for part in ("model", "checkpoints/step-000000040"):
        unbroken = stored_bytes(tmp_path / "unbroken" / part)
        assert len(unbroken) >= 3 and stored_bytes(tmp_path / "broken" / part) == unbroken
    assert json.loads((tmp_path / "broken/status.json").read_text())["restarts"] == 5
    assert not list((tmp_path / "broken/checkpoints").glob(".*"))


@pytest.mark.slow
def test_so_do_kills_with_the_shards_in_shared_memory_and_on_disk(tmp_path, launch, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path / "spill"))
    (tmp_path / "spill").mkdir()
    launch("unbroken", 2, 0)
    plant(tmp_path, "worker-7", "save-25")
    said = launch("broken", 2, 0, "disk").stderr
    assert said.count("was killed by SIGKILL") == 2 and "of lookups needed no disk" in said
    assert not [path for path in (tmp_path / "spill").rglob("*") if path.is_file()]
    for part in ("model", "checkpoints/step-000000040"):
        unbroken = stored_bytes(tmp_path / "unbroken" / part)
        assert len(unbroken) >= 3 and stored_bytes(tmp_path / "broken" / part) == unbroken


@pytest.mark.slow
def test_a_checkpoint_goes_on_alike_on_other_layouts(tmp_path, launch, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def predictions(folder):
        return scenarios.predictions(
            fleet.load(tmp_path / folder / "checkpoints/step-000000035", scenarios.EveryOption())
        )

    launch("first", 2, 2, "plain")
    for workers, servers in ((3, 1), (1, 0)):
        name = "checkpoints/step-000000015"
        shutil.copytree(tmp_path / "first" / name, tmp_path / f"on-{workers}" / name)
        assert "from step 15" in launch(f"on-{workers}", workers, servers, "plain").stderr
        torch.testing.assert_close(predictions(f"on-{workers}"), predictions("first"), rtol=0, atol=1e-5)


@pytest.mark.parametrize(("mode", "faults"), [("async", ["worker-8", "term-27"]), ("geo", ["server-13"])])
def test_in_the_async_modes_every_row_is_trained_exactly_once(tmp_path, launch, mode, faults):
    plant(tmp_path, *faults)
    result = launch("run", 2, 1, mode, check=False)
    assert "restarting" in result.stderr
    if mode == "async":
        assert result.returncode == 143 and "stopped at step" in result.stderr
        launch("run", 1, 2, mode)
    model = fleet.load(tmp_path / "run/model", async_scenarios.Counter())
    ids, counts = model.embed.all_rows()
    expected = collections.Counter(id for _, _, cells in scenarios.rows(609) for cell in cells * 2 for id in cell)
    assert dict(zip((id % 2**64 for id in ids.tolist()), counts.flatten().tolist(), strict=True)) == expected
