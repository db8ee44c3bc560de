import sys

from processes import run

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
