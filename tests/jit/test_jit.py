import sys

import pytest
from processes import run

from oarlock.kernels.jit import jit
from oarlock.runtime import environment

KERNEL = """
from oarlock.kernels.jit import jit
from helpers import step

@jit
def kernel(x):
    return step(x)

print(kernel(1), sum(kernel.stats.cache_hits.values()))
"""
HELPER = "from oarlock.kernels.jit import helper\n\n@helper\ndef step(x):\n    return x + {}\n"


def test_the_cache_is_used_and_notices_a_changed_helper_in_another_file(tmp_path):
    (tmp_path / "main.py").write_text(KERNEL)
    outputs = []
    for increment in (1, 1, 20):
        (tmp_path / "helpers.py").write_text(HELPER.format(increment))
        # The usual folder cannot be made, so this also takes the fallback.
        env = {"OARLOCK_CACHE": tmp_path / "main.py" / "cache", "TMPDIR": tmp_path}
        outputs.append(run([sys.executable, "main.py"], tmp_path, env).stdout.split())
    assert outputs == [["2", "0"], ["2", "1"], ["21", "0"]]


@pytest.mark.parametrize(("files", "kept"), [("*.nbi", 0), ("*.nbc", 100)])
def test_a_cache_file_that_a_power_cut_left_short_is_written_again(tmp_path, monkeypatch, files, kept):
    def hits():
        kernel = jit(_next)
        assert kernel(1) == 2
        return sum(kernel.stats.cache_hits.values())

    monkeypatch.setattr(environment, "cache_folder", lambda: tmp_path)
    hits()
    (path,) = tmp_path.rglob(files)
    path.write_bytes(path.read_bytes()[:kept])
    assert [hits(), hits()] == [0, 1]


def _next(x):
    return x + 1
