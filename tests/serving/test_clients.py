import json
import subprocess
from pathlib import Path

import numpy as np
import pytest
from jobs.clicks import scores
from processes import DEADLINE
from serving import serving_here

TESTS = Path(__file__).parents[1]
PYTHON = TESTS.parent / "build/clients/bin/python"


@pytest.mark.slow
@pytest.mark.skipif(not PYTHON.exists(), reason="`make test-slow` builds the clients' environment")
def test_the_clients_of_triton_and_kserve_get_the_scores_of_the_command(clicks, tmp_path, lone_worker):
    clicks.train(tmp_path, "train.epochs=1")
    with serving_here(tmp_path) as client:
        command = [PYTHON, "-I", TESTS / "support/serving_clients.py", str(client.port)]
        columns = json.dumps(clicks.test.to_pydict())
        done = subprocess.run(command, input=columns, capture_output=True, text=True, timeout=DEADLINE, env={})
    assert done.returncode == 0, done.stderr
    found = json.loads(done.stdout.splitlines()[-1])
    for name in ("triton", "kserve"):
        np.testing.assert_array_equal(found[name], scores(tmp_path, clicks.folder / "test.csv"))
