import pytest
from processes import run_workers


@pytest.mark.slow
@pytest.mark.parametrize(
    ("call", "named"),
    [
        ("all_gather(torch.ones(2, 3 + me))", ["float32[:, 3]", "float32[:, 4]"]),
        ("all_reduce(torch.ones(3, dtype=[torch.float32, torch.int32][me]))", ["float32[3]", "int32[3]"]),
    ],
)
def test_tensors_that_differ_between_workers_are_named(tmp_path, call, named):
    script = f"import torch\nfrom oarlock import fleet\nme = fleet.worker_index()\nfleet.{call}"
    result = run_workers(script, tmp_path, 2, check=False)
    assert result.returncode == 1 and all(text in result.stderr for text in named), result.stderr
