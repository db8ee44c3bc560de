"""The manual's scripts, commands, job files and quoted messages. Other scripts are run beside what they show."""

import functools
import json
import re
import runpy
import shlex
import shutil
import sys
from pathlib import Path

import numpy as np
import pages
import torch
import typer
from processes import oarlock, run

from oarlock import Predictor, fleet
from oarlock.cli import app
from oarlock.jobs import jobfile, training
from oarlock.serving import scoring

ROOT = Path(__file__).parents[2]
EXAMPLES = ROOT / "examples"


def blocks(language):
    found = [block for page in pages.english(ROOT) for block in pages.BLOCK.finditer(pages.read(page))]
    return [block["code"] for block in found if block["language"] == language]


def test_every_command_parses():
    lines = "".join(blocks("sh")).replace("\\\n", "").splitlines()
    commands = [
        shlex.split(re.split(r" [|>] | &$", line)[0], comments=True) for line in lines if line[:8] == "oarlock "
    ]
    assert len(commands) > 20
    for _, name, *arguments in commands:
        typer.main.get_command(app).commands[name].make_context(name, arguments)  # It raises on an unknown option.


def test_the_request_that_the_manual_shows_fits_the_model_that_it_trains(tmp_path):
    shown = [block.splitlines() for block in blocks("sh") if "curl localhost:8000/predict --retry" in block]
    [(train, request)] = {(lines[0].partition(" --out")[0], shlex.split(lines[-1])[-1]) for lines in shown}
    oarlock(*shlex.split(train)[1:], "--out", tmp_path / "run", cwd=ROOT)
    assert Predictor(tmp_path / "run").predict(json.loads(request)).shape == (2,)


def test_every_job_file_is_valid(tmp_path):
    texts = blocks("toml")
    assert len(texts) >= 2
    for text in texts:
        (tmp_path / "job.toml").write_text(text)
        assert jobfile.read(tmp_path / "job.toml", []).data.label


def test_troubleshooting_quotes_real_messages():
    page = pages.read(ROOT / "docs/troubleshooting.md")
    cells = re.findall(r"^\| (?:The doctor says )?(`[^|]*)\|", page, re.MULTILINE)
    quoted = re.findall("`([^`]+)`", "".join(cells))
    source = "".join(path.read_text() for path in (ROOT / "src").rglob("*.py"))
    assert len(quoted) > 20
    assert [text for text in quoted if text not in source] == []


def test_ten_rows_on_three_workers():
    assert oarlock("launch", "--workers", 3, EXAMPLES / "ten_rows.py").stdout == (EXAMPLES / "ten_rows.txt").read_text()


def test_the_tour_learns(tmp_path, monkeypatch, capsys, lone_worker):
    monkeypatch.chdir(tmp_path)
    (data := tmp_path / "runs/demo/data").mkdir(parents=True)
    rows = "".join(f"{'UA' if k % 2 else 'DL'},EWR,SFO,h{k % 7},{2565 if k % 5 else ''},{k % 2}\n" for k in range(8192))
    for name in ("train.csv", "test.csv"):
        (data / name).write_text(f"carrier,origin,dest,time_hour,distance,late\n{rows}")
    monkeypatch.syspath_prepend(EXAMPLES)
    runpy.run_path(str(EXAMPLES / "tour.py"))["run"].close()
    assert float(capsys.readouterr().out.removeprefix("AUC")) > 0.99

    [(serve, request)] = [block.splitlines() for block in blocks("sh") if block.startswith("oarlock serve runs/tour")]
    _, _, model, _, module, _ = serve.split()
    [late] = Predictor(model, module=str(ROOT / module)).predict(json.loads(shlex.split(request)[-1]))
    assert late > 0.7


def test_the_paddlerec_job_learns(tmp_path):
    rng = np.random.default_rng(0)
    (data := tmp_path / "data/sample_data/train").mkdir(parents=True)
    with (data / "sample_train.txt").open("w") as file:
        for click in rng.integers(2, size=80):
            dense = [f"dense_feature:{value:.3f}" for value in rng.random(13)]
            print(f"click:{click}", *dense, *(f"{k}:{k * 1000 + click}" for k in range(1, 27)), file=file)
    shutil.copy(EXAMPLES / "paddlerec_dnn.toml", tmp_path)
    oarlock("train", "paddlerec_dnn.toml", "--servers", 1, "--out", "out", cwd=tmp_path)
    metrics = json.loads((tmp_path / "out/metrics.json").read_text())
    assert (metrics["rows"], metrics["table_rows"]) == (3 * 80, 2 * 26)
    assert metrics["test"]["auc"] > 0.95


def test_the_generator_writes_multislot(tmp_path):
    (tmp_path / "events").write_text('{"clicked": true, "price": 2.5, "item_ids": [7, 9]}\n')
    command = f"{shlex.join([sys.executable, str(EXAMPLES / 'generator.py')])} < events"
    assert run(["sh", "-c", command], cwd=tmp_path).stdout == "1 1 1 2.5 2 7 9\n"


def test_a_job_trains_the_module(tmp_path, lone_worker):
    keys = ["model.name=net.py:Net", "model.arguments.width=128", "train.epochs=20", "train.lr=0.01"]
    training.train(jobfile.read(EXAMPLES / "ten_rows.toml", keys), tmp_path)
    found = scoring.evaluate(tmp_path, [str(EXAMPLES / "ten_rows.csv")], module=f"{EXAMPLES}/net.py:Net")
    assert found["logloss"] < 0.2


def test_both_loops_of_the_comparison_train_one_model(tmp_path, monkeypatch, lone_worker):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    alone = {"store": torch.distributed.HashStore(), "rank": 0, "world_size": 1}
    start = functools.partial(torch.distributed.init_process_group, **alone)
    monkeypatch.setattr(torch.distributed, "init_process_group", start)
    net = functools.partial(torch.nn.Linear, 3, 2)
    data = torch.utils.data.TensorDataset(torch.randn(40, 3), torch.arange(40) % 2)
    for name in ("with_oarlock", "with_ddp"):
        torch.manual_seed(0)
        runpy.run_path(str(EXAMPLES / "beside_ddp.py"))[name](net, data)
    torch.testing.assert_close(fleet.load("model", net()).state_dict(), torch.load("model.pt"))


def test_a_table_learns_with_no_wrappers():
    assert runpy.run_path(str(EXAMPLES / "plain.py"))["loss"] < 0.05
