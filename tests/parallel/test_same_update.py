import pytest
import torch
import update_cases
from processes import oarlock
from update_cases import EXACT, REFUSED, in_oarlock, in_plain_torch

from oarlock import ConfigError, SparseEmbedding, fleet
from oarlock.parallel.loss.scales import Judge, Scale

# Workers, servers, and whether they share memory.
LAYOUTS = [(3, 0, 1), pytest.param((2, 1, 0), marks=pytest.mark.slow)]


@pytest.fixture(scope="module", params=LAYOUTS, ids=str)
def folder(request, tmp_path_factory):
    """Where one job has run every case."""
    workers, servers, shared = request.param
    path = tmp_path_factory.mktemp("updates")
    layout = ["--workers", workers, "--servers", servers]
    oarlock("launch", *layout, update_cases.__file__, cwd=path, env={"OARLOCK_SHARED_MEMORY": shared})
    return path


@pytest.fixture(scope="module")
def results(folder):
    return torch.load(folder / "results.pt")


def assert_as_in_plain_torch(weights, case):
    assert not isinstance(weights, str), weights
    torch.testing.assert_close(weights, dict(in_plain_torch(case)), rtol=0, atol=case.tolerance)


@pytest.mark.parametrize("name", EXACT)
def test_workers_make_the_update_of_plain_torch(results, name):
    assert_as_in_plain_torch(results[name], EXACT[name])


@pytest.mark.parametrize("name", EXACT)
def test_one_process_makes_the_update_of_plain_torch(lone_worker, name):
    assert_as_in_plain_torch(in_oarlock(EXACT[name]), EXACT[name])


def test_a_table_takes_a_step_only_if_some_worker_has_a_gradient_for_it(results, lone_worker):
    trained = {"for one row": 1, "of another optimizer": 4, "of neither optimizer": 4}
    expected = {"frozen": 0, "in eval": 0, "unused": 0, "cleared": 0} | trained
    assert results["steps of tables"] == update_cases.steps_of_tables() == expected


def test_a_step_of_a_table_that_another_model_has_taken_is_refused(lone_worker):
    embed = SparseEmbedding(2, name="shared")
    first, second = (torch.nn.Sequential(embed) for _ in range(2))
    optimizer = fleet.distributed_optimizer(None, first)
    fleet.distributed_model(second)
    first(torch.arange(3)).sum().backward()
    with pytest.raises(ConfigError, match="another distributed model"):
        optimizer.step()


def test_an_empty_call_of_the_model_keeps_the_gradients_of_its_parts(lone_worker):
    model = torch.nn.Sequential(SparseEmbedding(2))
    optimizer = fleet.distributed_optimizer(None, model)
    ids = torch.arange(3)
    (model(ids[:0]).sum() + model[0](ids).sum()).backward()
    optimizer.step()
    assert len(model[0]) == 3


@pytest.mark.parametrize("name", REFUSED)
def test_a_loss_that_cannot_be_split_is_refused(results, name):
    assert REFUSED[name][1] in results[name]


@pytest.mark.parametrize(("name", "named"), [("rates drift", "learning rates"), ("weights drift", "last.bias")])
def test_workers_that_drift_apart_stop_at_the_next_step(results, name, named):
    step, message = results[name]
    assert step == 2
    assert named in message


def test_workers_that_have_drifted_apart_are_not_saved(results, folder):
    assert "last.bias" in results["saving after drift"]
    assert not (folder / "drifted").exists()


def test_a_table_outside_the_distributed_model_is_refused(results):
    assert "not part of the distributed model" in results["table outside"]


@pytest.mark.parametrize(
    ("factor", "of_sum", "power"),
    [(0.5 / 384, True, 1), (0.25, True, None), (1 / 3, True, None), (384, False, -1), (1 / 384, False, None)],
)
def test_among_slices_of_one_size_a_count_is_told_by_its_value(factor, of_sum, power):
    counts = Judge().counts(0, [Scale("factor", 1 / factor)] * 3, [384] * 3, of_sum=of_sum)
    assert (counts and counts.power) == power


def test_a_number_that_was_taken_for_a_constant_and_follows_the_rows_is_reported():
    judge = Judge()
    assert judge.counts(0, [Scale("factor", 10 / 0.3)] * 2, [10, 10], of_sum=True) is None  # It is 0.03.
    with pytest.raises(ConfigError, match="only now shows"):
        judge.counts(0, [Scale("factor", 7 / 0.3)] * 2, [7, 7], of_sum=True)


def test_workers_with_one_seed_drop_different_units_and_keep_their_other_numbers_equal(results):
    masks, drawn_afterwards = results["dropout"]
    assert len(masks.unique(dim=0)) == len(masks)
    assert len(drawn_afterwards.unique()) == 1


def test_built_in_models_drop_the_same_units_on_any_layout(results, lone_worker):
    masks = results["built-in dropout"]
    assert torch.equal(masks, update_cases.built_in_masks())
    assert len(masks.unique(dim=0)) == len(masks)
    assert (masks == 0).float().mean() == pytest.approx(0.5, abs=0.05)
