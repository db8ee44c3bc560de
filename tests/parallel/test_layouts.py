"""The same training at any cluster size."""

from pathlib import Path

import pytest
import safetensors.torch
import scenarios
import torch
from processes import oarlock
from torch.nn.functional import binary_cross_entropy_with_logits

TWO_HOSTS = Path(scenarios.__file__).with_name("two_hosts.py")


def plain_torch(count, seed, activation):
    """Predictions of scenarios.Net, trained with a dense table and nothing of ours but the first values."""
    train, test = list(scenarios.rows(count, seed)), list(scenarios.rows(65, 2))
    table, head, logits = scenarios.plain_model(train, activation)
    adam, squares = torch.optim.Adam(head.parameters(), 0.003), torch.zeros(len(table), 1)
    for start in range(0, len(train), scenarios.BATCH):
        rows = train[start : start + scenarios.BATCH]
        binary_cross_entropy_with_logits(logits(rows), torch.tensor([float(row[0]) for row in rows])).backward()
        adam.step()
        adam.zero_grad()
        squares += table.grad.square().mean(1, keepdim=True)
        table.data -= 0.02 * table.grad / (squares.sqrt() + 1e-8)
        table.grad = None
    return logits(test).sigmoid().detach()


def launch(folder, workers, servers, shared_memory=1, hosts=1):
    scenarios.write_all(folder)
    layout = ["--workers", workers, "--servers", servers]
    script = [scenarios.__file__] if hosts == 1 else [TWO_HOSTS, scenarios.__file__]
    oarlock("launch", *layout, *script, "out", cwd=folder, env={"OARLOCK_SHARED_MEMORY": shared_memory})
    return safetensors.torch.load((folder / "out").read_bytes())


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    return launch(tmp_path_factory.mktemp("alone"), 1, 0)


@pytest.mark.parametrize(
    ("name", "steps", "seed", "activation"),
    [("relu_20_steps", 20, 0, torch.nn.ReLU), ("tanh_200_steps", 200, 1, torch.nn.Tanh)],
)
def test_one_process_computes_what_plain_torch_does(alone, name, steps, seed, activation):
    reference = plain_torch((steps - 1) * 32 + 1, seed, activation)
    torch.testing.assert_close(alone[f"{name}.predictions"], reference, rtol=0, atol=1e-5)


def test_the_scenarios_learn_admit_and_evict(alone):
    assert alone["tanh_200_steps.predictions"].std() > 0.1
    assert alone["one_id.ids"].tolist() == [7]
    most_rows, most_wide_rows, most_dropped = alone["every_option.sizes"].amax(0).tolist()
    assert 36 <= most_rows <= 40 and 90 <= most_wide_rows <= 100 and most_dropped > 0
    assert len(alone["every_option.waiting_ids"]) > 0


@pytest.mark.parametrize("layout", [(1, 1), (2, 0, 0), (3, 2, 1, 2)], ids=["a server", "sockets", "two hosts"])
def test_a_layout_computes_what_one_process_does(alone, layout, tmp_path):
    torch.testing.assert_close(launch(tmp_path, *layout), alone, rtol=0, atol=1e-5)


def test_shared_memory_computes_that_too_and_repeats_bit_for_bit(alone, tmp_path):
    results = launch(tmp_path, 3, 0)
    torch.testing.assert_close(results, alone, rtol=0, atol=1e-5)
    torch.testing.assert_close(launch(tmp_path, 3, 0), results, rtol=0, atol=0)
