import contextlib
import copy
import math
import multiprocessing
import os
import sys
import threading
import time

import ahead_scenarios
import numpy as np
import processes
import pytest
import torch
from ahead_scenarios import assert_same

import oarlock
from oarlock import fleet
from oarlock.data.io.prefetch import Prefetcher
from oarlock.nn import prefetch
from oarlock.runtime import background
from oarlock.table.hashing import frozen, places_in
from oarlock.table.shard import Shard


@pytest.fixture
def rows(tmp_path, lone_worker):
    return ahead_scenarios.write(tmp_path)


@pytest.fixture
def replays(monkeypatch):
    calls = []
    monkeypatch.setattr(prefetch, "places_in", lambda *ids: (calls.append(ids), places_in(*ids))[1])
    return calls


@pytest.mark.parametrize("rule", [oarlock.SGD, oarlock.Adagrad, oarlock.RowAdagrad, oarlock.Adam, oarlock.FTRL])
def test_rows_that_come_a_step_early_are_brought_up_to_date(rows, replays, rule):
    assert_same(rows, optimizer=rule(0.1, weight_decay=0.01))
    assert len(replays) == 2 * 18  # Both lookups of each step but the first two.


def test_so_are_rows_in_16_bits(rows, replays):
    assert_same(rows, dtype="bfloat16")
    assert replays


def test_so_are_those_from_servers(rows, tmp_path):
    processes.oarlock("launch", "--servers", 2, ahead_scenarios.__file__, rows, cwd=tmp_path)


@pytest.mark.parametrize("strategy", [{"clip_norm": 0.05}, {"gradient_merge": 2}])
def test_whatever_happens_between_the_steps(rows, replays, strategy):
    def meddle(step, model, batch):
        if step == 5:
            model.embed.write_rows(torch.arange(30), torch.ones(30, 9))
        if step == 9:
            model.embed.shrink(max_idle=1)
        if step == 13:
            with torch.no_grad():
                model.eval()(batch.sparse)
            model.train()
        return math.nan if step == 16 else 1

    fleet.init(fleet.DistributedStrategy(on_nonfinite="skip", **strategy))
    assert_same(rows, meddle)
    assert replays or "gradient_merge" in strategy  # Whose early rows miss no step.


@pytest.mark.parametrize("options", [{"entry": oarlock.CountFilterEntry(2)}, {"max_rows": 50}])
def test_a_table_that_admits_or_evicts_is_read_in_its_turn(rows, options):
    assert_same(rows, **options)


EDITS = {
    "replaced": lambda slots: setattr(slots, "ids", slots.ids % 7),
    "in place": lambda slots: slots.ids.remainder_(7),
    "through data": lambda slots: slots.ids.data.remainder_(7),
    "through NumPy": lambda slots: slots.ids.numpy().__imod__(7),
    "of a selection": lambda slots: slots["a"].ids.remainder_(7),
}


@pytest.mark.parametrize("edit", EDITS)
def test_a_loop_may_change_a_batchs_ids(rows, edit):
    def fold(step, model, batch):
        EDITS[edit](batch.sparse)

    assert_same(rows, fold)


@pytest.mark.parametrize("edit", EDITS)
def test_changed_ids_are_the_ones_that_are_read_in_inference_mode(rows, edit):
    embed = oarlock.SparseEmbedding(1).eval()
    embed.write_rows(torch.arange(30), torch.arange(30.0)[:, None])
    with torch.inference_mode():
        for batch in ahead_scenarios.dataset(rows):
            expected = batch.sparse["a"].ids % 7
            EDITS[edit](batch.sparse)
            assert embed(batch.sparse["a"]).flatten().tolist() == expected.tolist()


@pytest.mark.parametrize("in_place", [False, True])
def test_a_change_to_a_selection_ends_when_its_slots_are_filled_again(in_place):
    first = torch.tensor([10, 20])
    slots = oarlock.Slots(["a", "b"], first.clone(), torch.arange(3))
    for _ in range(3):
        slots.ids = slots.ids.copy_(first) if in_place else first.clone()
        slots["a"].ids.add_(100)
        assert slots["a"].ids.item() == 110


def test_slots_may_be_filled_again_before_backward():
    embed = oarlock.SparseEmbedding(1)
    slots = oarlock.Slots(["a"], torch.arange(2), torch.arange(3), torch.ones(2))
    vectors = embed(slots).flatten()
    slots.weights.fill_(5)
    slots.offsets[1] = 2
    (vectors @ torch.tensor([1.0, 2.0])).backward()
    assert embed.handle.grad.tolist() == [[1], [2]]


@pytest.mark.parametrize("order", [1, -1])
def test_a_selection_from_a_changed_selection_is_its_own(order):
    slots = oarlock.Slots(["a", "b"], torch.tensor([10, 20]), torch.arange(3))
    part = slots[["a", "b"]]
    part.ids = part.ids % 7
    assert [each["a"].ids.item() for each in [slots, part][::order]] == [10, 3][::order]


def test_a_loop_may_copy_a_batch(rows):
    def swap(step, model, batch):
        batch.sparse = copy.deepcopy(batch).sparse

    assert_same(rows, swap)


@pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")
def test_a_fork_in_the_midst_of_a_step_gets_the_whole_step(rows, monkeypatch):
    apply, steps = Shard.apply, []
    monkeypatch.setattr(Shard, "apply", lambda *arguments: (time.sleep(0.02), apply(*arguments)))

    def fork(step, model, batch):
        if step == 3:
            child = multiprocessing.get_context("fork").Process(
                target=lambda: os._exit(model.embed._backing.table.sizes().step), daemon=True
            )
            child.start()
            child.join(60)
            steps.append(child.exitcode)

    ahead_scenarios.train(ahead_scenarios.dataset(rows), fork)
    assert steps == [3]


def test_a_step_that_fails_behind_the_loop_is_reported(rows, monkeypatch):
    def fail(*_):
        raise MemoryError

    with pytest.raises(MemoryError):
        ahead_scenarios.train(
            ahead_scenarios.dataset(rows),
            lambda step, *_: monkeypatch.setattr(Shard, "apply", fail) if step == 19 else None,
        )


def test_a_step_that_is_cut_short_does_not_repeat_the_one_before(rows, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    def train(batches):
        model = fleet.distributed_model(oarlock.SparseEmbedding(2))
        optimizer, seen = fleet.distributed_optimizer(None, model), []
        for step, batch in enumerate(batches):
            seen.append(model(batch.sparse))
            optimizer.zero_grad()
            seen[-1].sum().backward()
            with monkeypatch.context() as patch, contextlib.suppress(KeyboardInterrupt):
                if step == 5:
                    patch.setattr("oarlock.table.stores.local.LocalGroup.apply", interrupt)
                optimizer.step()
        return seen

    data = ahead_scenarios.dataset(rows)
    torch.testing.assert_close(train(data), train(list(data)), rtol=0, atol=0)


def test_with_no_core_to_spare_the_reader_works_only_while_the_loop_waits(monkeypatch):
    monkeypatch.setattr(background, "cores_are_full", True)
    monkeypatch.setattr(time, "thread_time", time.perf_counter)  # As if it never waited for a disk.
    made = []

    def produce(_):
        for number in range(5):
            made.append(number)
            time.sleep(0.01)
            yield number

    reader = Prefetcher(produce)
    for number in reader:
        time.sleep(0.05)
        assert made[-1] == number
    reader.close()
    assert background.start(threading.get_ident).result() == threading.get_ident()


def test_work_can_be_started_from_an_exit_hook():
    hook = "atexit.register(lambda: (print(background.start(int).result()), background.finish()))"
    result = processes.run([sys.executable, "-c", f"import atexit; from oarlock.runtime import background; {hook}"])
    assert (result.stdout, result.stderr) == ("0\n", "")


@pytest.mark.parametrize("size", [0, 1, 5000])
def test_places_in_agrees_with_a_dict(size):
    rng = np.random.default_rng(size)
    known, ids = (rng.permutation(10_000).astype(np.uint64)[:count] << np.uint64(50) for count in (size, 3000))
    place = {id: k for k, id in enumerate(known.tolist())}
    assert places_in(frozen(known), frozen(ids)).tolist() == [place.get(id, -1) for id in ids.tolist()]
