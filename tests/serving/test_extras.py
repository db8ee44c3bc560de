"""Commands on a base install, which lacks the packages of the extras."""

import sys

import pytest
from processes import run

ABSENT = ["onnxscript", "prometheus_client", "starlette", "uvicorn"]
MAIN = f"import sys; sys.modules.update(dict.fromkeys({ABSENT})); from oarlock.cli import main; main()"


@pytest.mark.parametrize("arguments", [["serve", "model"], ["export", "model", "--out", "onnx"]])
def test_a_missing_extra_is_named(arguments, tmp_path):
    result = run([sys.executable, "-c", MAIN, *arguments], cwd=tmp_path, check=False)
    assert result.returncode == 1 and "Traceback" not in result.stderr
    assert f"pip install 'oarlock[{arguments[0]}]'" in result.stderr


def test_manifests_need_no_extra():
    assert "kind: Job" in run([sys.executable, "-c", MAIN, "k8s"]).stdout
