"""The programs, commands and job files of each release's manual, taken from git, must work with today's code."""

import ast
import doctest
import io
import re
import runpy
import shlex
import shutil
import subprocess
import tarfile
from pathlib import Path

import pages
import pytest
import torch
import typer
from processes import oarlock as command

import oarlock
from oarlock import fleet, kernels, profiler
from oarlock.cli import app
from oarlock.jobs import jobfile, training

RELEASES = ["405486d"]
NAMES = {"torch": torch, "oarlock": oarlock, "fleet": fleet, "kernels": kernels, "profiler": profiler}


@pytest.fixture(scope="module", params=RELEASES)
def release(request, tmp_path_factory):
    """A folder with the release's files."""
    folder = tmp_path_factory.mktemp(request.param)
    archive = subprocess.check_output(["git", "archive", request.param], cwd=Path(__file__).parents[2], timeout=60)
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(folder, filter="data")
    return folder


def blocks(release, language):
    found = [block for page in pages.english(release) for block in pages.BLOCK.finditer(pages.read(page))]
    return [block["code"] for block in found if block["language"] == language]


def docstring_examples(release):
    """The manual's API page shows these, and its other pages quote them."""
    for path in sorted((release / "src").rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef):
                text = ast.get_docstring(node) or ""
                if ">>>" in text:
                    yield f"{path.name}:{getattr(node, 'name', '')}", text


def test_its_commands_parse(release):
    lines = "".join(blocks(release, "sh")).replace("\\\n", "").splitlines()
    commands = [re.split(r" [|>] | &$", line)[0] for line in lines if line.startswith("oarlock ")]
    assert len(commands) > 20
    for line in commands:
        _, name, *arguments = shlex.split(line, comments=True)
        typer.main.get_command(app).commands[name].make_context(name, arguments)  # It raises on an unknown option.


def test_its_job_files_are_valid(release, tmp_path):
    texts = blocks(release, "toml")
    assert len(texts) >= 2
    for text in texts:
        (tmp_path / "job.toml").write_text(text)
        assert jobfile.read(tmp_path / "job.toml", []).data.label


def test_its_examples_print_what_it_showed(release, tmp_path, monkeypatch, lone_worker):
    examples = list(docstring_examples(release))
    assert len(examples) > 20
    failed = []
    for number, (name, text) in enumerate(examples):
        folder = tmp_path / str(number)
        folder.mkdir()
        monkeypatch.chdir(folder)
        shutil.copy(release / "examples/ten_rows.csv", folder)
        fleet.init()
        if "runs/ten_rows" in text:
            training.train(jobfile.read(release / "examples/ten_rows.toml", []), folder / "runs/ten_rows")
        example = doctest.DocTestParser().get_doctest(text, dict(NAMES), name, None, 0)
        if doctest.DocTestRunner().run(example).failed:
            failed.append(name)
    assert failed == []


def test_its_tour_learns(release, tmp_path, monkeypatch, capsys, lone_worker):
    monkeypatch.chdir(tmp_path)
    data = tmp_path / "runs/demo/data"
    data.mkdir(parents=True)
    rows = "".join(f"{'UA' if k % 2 else 'DL'},EWR,SFO,h{k % 7},{k % 2}\n" for k in range(8192))
    for name in ("train.csv", "test.csv"):
        (data / name).write_text(f"carrier,origin,dest,time_hour,late\n{rows}")
    runpy.run_path(str(release / "examples/tour.py"))
    assert float(re.search(r"AUC ([\d.]+);", capsys.readouterr().out)[1]) > 0.99


@pytest.mark.slow
@pytest.mark.parametrize(
    ("script", "metric", "least"),
    [("din", "auc", 0.9), ("esmm", "conversion_auc", 0.82), ("two_towers", "recall_at_10", 0.85)],
)
def test_its_models_learn_on_two_workers(release, script, metric, least, tmp_path):
    result = command("launch", "--workers", 2, release / f"examples/{script}.py", cwd=tmp_path)
    assert ast.literal_eval(result.stdout)[metric] > least


@pytest.mark.slow
def test_its_rows_are_split_as_it_showed(release):
    result = command("launch", "--workers", 3, release / "examples/ten_rows.py")
    assert result.stdout == (release / "examples/ten_rows.txt").read_text()
