"""Checks of the async and geo modes, for two workers. Each asserts for itself."""

import os
import signal
import time
from pathlib import Path

import scenarios
import torch
from processes import run_scenarios, wait_for
from torch import nn

import oarlock
from oarlock import fleet
from oarlock.parallel.job import roles


class Counter(nn.Module):
    """With SGD at rate 1, a row counts its id's occurrences and `steps` the steps, if nothing is lost or repeated."""

    def __init__(self, **table):
        super().__init__()
        self.embed = oarlock.SparseEmbedding(1, optimizer=oarlock.SGD(1.0), init_range=0, **table)
        self.steps = nn.Parameter(torch.zeros(3))

    def forward(self, ids):
        return -self.embed(ids).sum() - self.steps.sum()


def counter(table=None, **strategy):
    fleet.init(fleet.DistributedStrategy(**strategy))
    model = Counter(**table or {})
    optimizer = fleet.distributed_optimizer(torch.optim.SGD(model.parameters(), 1.0), model)

    def step(ids, poison=0.0):
        optimizer.zero_grad()
        loss = model(ids)
        if poison:
            loss.register_hook(lambda gradient: gradient * poison)
        loss.backward()
        optimizer.step()

    return model, optimizer, step


def settled(model):
    fleet.save("model", model)
    return dict(zip(*(column.flatten().tolist() for column in model.embed.all_rows()), strict=True))


def an_empty_last_slice_loses_no_accumulated_gradient(mode):
    fleet.init(fleet.DistributedStrategy(mode=mode, k_steps=2))
    model = oarlock.SparseEmbedding(1, optimizer=oarlock.SGD(1.0), init_range=0)
    optimizer = fleet.distributed_optimizer(None, model)
    for ids in (torch.tensor([1, 1, 2]), torch.tensor([], dtype=torch.int64)):
        (-model(ids).sum()).backward()
    optimizer.step()
    fleet.save("model", model)
    assert model.all_rows()[1].tolist() == [[4], [2]]


def a_frozen_table_counts_no_steps(mode):
    model, _, step = counter(mode=mode, k_steps=2)
    step(torch.tensor([1]))
    model.embed.requires_grad_(False)
    for _ in range(9):
        step(torch.tensor([1, 2]))
    assert settled(model) == {1: 2}
    assert model.embed.state_dict()["step"] == 1 and model.steps[0] == 20


def a_tables_steps_add_up_when_workers_take_turns_at_it(mode):
    model, _, step = counter(mode=mode, k_steps=2)
    for turn in range(2):
        for worker in (turn, 1 - turn):  # The one that trains goes first, so that the other hears of its steps.
            model.embed.requires_grad_(worker == turn)
            for _ in range(4 * (worker == fleet.worker_index())):
                step(torch.tensor([1]))
            len(model.embed)
            fleet.barrier_worker()
    assert model.embed.state_dict()["step"] == 8


def idle_rows_decay_by_l2(mode):
    fleet.init(fleet.DistributedStrategy(mode=mode, k_steps=2))
    model = oarlock.SparseEmbedding(1, optimizer=oarlock.RowAdagrad(1.0, l2=0.1, eps=0), init_range=0)
    optimizer = fleet.distributed_optimizer(None, model)
    own = torch.tensor([fleet.worker_index()])
    for step in range(10):
        (-model(own if step == 1 else own + 2).sum()).backward()
        optimizer.step()
        if step == 1:
            len(model)  # It reaches the server before the other worker's next step does.
        fleet.barrier_worker()
    fleet.save("model", model)
    # Its one update takes it to 1, with a step size of 1. That step and the eight after it each shrink it.
    torch.testing.assert_close(model.read_rows(own), torch.tensor([[-0.9]]).exp())


def each_worker_has_draws_of_its_own_for_admission(mode):
    model, _, step = counter({"entry": oarlock.ProbabilityEntry(0.5)}, mode=mode, k_steps=2)
    step(torch.arange(4000))
    assert 2900 < len(settled(model)) < 3100


def a_frozen_worker_does_not_stop_the_other(mode):
    model, _, step = counter(mode=mode, k_steps=4)
    other = roles.worker().pids["worker-1"]
    if fleet.is_first_worker():
        os.kill(other, signal.SIGSTOP)
        for _ in range(50):
            step(torch.tensor([1, 2]))
        os.kill(other, signal.SIGCONT)
    else:
        for _ in range(7):
            step(torch.tensor([2, 3, 3]))
    assert settled(model) == {1: 50, 2: 57, 3: 14}
    assert model.steps.tolist() == [57] * 3


def the_faster_worker_is_held_back(max_ahead, last):
    model, _, step = counter(mode="async", max_ahead=max_ahead)
    if not fleet.is_first_worker():
        wait_for(Path(f"{max_ahead}-{last}").exists, f"worker 0's step {last}")
        time.sleep(0.5)
        assert not Path(f"{max_ahead}-{last + 1}").exists()
    for number in range(1, 11):
        step(torch.tensor([1]))
        if fleet.is_first_worker():
            Path(f"{max_ahead}-{number}").touch()
    assert settled(model) == {1: 20}


def the_next_pull_is_sent_during_this_step():
    model, optimizer, _ = counter(mode="async")
    table, pulled = model.embed._backing.table, []
    pull = table.pull
    table.pull = lambda ids, *rest, **named: pulled.append(ids) or pull(ids, *rest, **named)
    for number, batch in enumerate(scenarios.dataset("short"), 1):
        loss = model(batch.sparse)
        assert number == 1 or len(pulled) == min(number + 1, 20)
        loss.backward()
        optimizer.step()
    assert len(pulled) == 20
    settled(model)


def a_validation_batch_that_waited_reads_todays_rows(mode):
    model, _, step = counter(mode=mode, k_steps=2)
    batches = iter(scenarios.dataset("short"))
    for _ in range(3):
        slots = next(batches).sparse
        with torch.no_grad():
            assert model.embed.eval()(slots).sum() == model.embed.read_rows(slots.ids).sum()
        model.train()
        fleet.barrier_worker()
        for _ in range(2):
            step(slots._batches_ahead()[0].ids)
        assert settled(model)
    batches.close()


def both_modes_count_every_id_once_and_geo_needs_fewer_messages():
    expected, messages, most_copies = {}, {}, 0
    for _, _, cells in scenarios.rows(199 * scenarios.BATCH + 1, 1):
        for id in (id for cell in cells for id in cell):
            signed = id - (id >> 63 << 64)
            expected[signed] = expected.get(signed, 0) + 1
    for mode in ("async", "geo"):
        model, _, step = counter(mode=mode, k_steps=16)
        backing = model.embed._backing
        for batch in scenarios.dataset("long"):
            step(batch.sparse)
            most_copies = max(most_copies, sum(map(len, backing.engine._copies.values())))
        messages[mode] = backing.table.group.client.messages
        assert settled(model) == expected
        assert model.steps.tolist() == [399] * 3  # Worker 1's last slice is empty.
    assert messages["async"] > 5 * messages["geo"], messages
    assert 0 < most_copies < len(expected) * 3 / 4


def options_hold(mode):
    entry = [oarlock.CountFilterEntry(3), oarlock.ShowClickEntry()]
    model, _, step = counter({"entry": entry, "max_rows": 20}, mode=mode, k_steps=2)
    for number in range(40):
        step(torch.tensor([7, 1000 + number, 2000 + number, 2000 + number, 2000 + number]))
    rows = settled(model)
    assert 7 in rows and 0 < len(rows) <= 20 and not any(1000 <= id < 2000 for id in rows), rows
    assert model.embed.shrink(min_score=3) == len(rows) - 1


def reading_a_table_in_forward_leaves_the_parameters_alone():
    model, _, step = counter(mode="geo", k_steps=4)
    before = []

    def read(*_):
        before.append(model.steps.tolist())
        len(model.embed)
        assert model.steps.tolist() == before[-1]

    model.embed.register_forward_hook(read)
    for _ in range(10):
        step(torch.tensor([1]))
    assert (settled(model), model.steps.tolist(), len(before)) == ({1: 20}, [20] * 3, 10)


def bad_steps_can_be_skipped(mode):
    model, optimizer, step = counter(mode=mode, k_steps=2, on_nonfinite="skip")
    for number in range(5):
        step(torch.tensor([1]), poison=float("nan") if (number, fleet.worker_index()) == (2, 1) else 0.0)
    # In sync the workers make one step of both their rows, and skip it together.
    total, steps, skipped = (8, 4, 1) if mode == "sync" else (9, 9, fleet.worker_index())
    assert (settled(model), model.steps.tolist(), optimizer.skipped) == ({1: total}, [steps] * 3, skipped)


def loading_a_state_dict_counts_once():
    model, _, step = counter(mode="async")
    step(torch.tensor([1]))
    model.load_state_dict({"steps": torch.full((3,), 50.0)}, strict=False)
    step(torch.tensor([1]))
    assert (settled(model), model.steps.tolist()) == ({1: 4}, [52] * 3)


def geo_loses_no_gradient_to_a_look_at_the_table_and_reads_what_was_written():
    model, optimizer, _ = counter(mode="geo", k_steps=4)
    ids = torch.tensor([1])
    for _ in range(6):
        optimizer.zero_grad()
        model(ids).backward()
        len(model.embed)
        optimizer.step()
    assert settled(model) == {1: 12}
    assert model.embed(ids) == 12
    model.embed.write_rows(ids, torch.ones(1, 1))
    assert model.embed(ids) == 1


def every_mode_learns():
    for mode in ("sync", "async", "geo"):
        fleet.init(fleet.DistributedStrategy(mode=mode, k_steps=4))
        model, optimizer = scenarios.wrap(scenarios.Net)
        scenarios.train(model, optimizer, "long")
        model.eval()
        auc = fleet.AUC()
        for batch in scenarios.dataset("short"):
            auc.update(model(batch).sigmoid(), batch.label)
        assert auc.compute() > 0.74, (mode, auc.compute())


SCENARIOS = [
    (a_frozen_worker_does_not_stop_the_other, "async"),
    (options_hold, "async"),
    (a_validation_batch_that_waited_reads_todays_rows, "async"),
    (a_frozen_worker_does_not_stop_the_other, "geo"),
    (options_hold, "geo"),
    (a_validation_batch_that_waited_reads_todays_rows, "geo"),
    (the_faster_worker_is_held_back, 3, 3),
    (the_faster_worker_is_held_back, None, 5),  # The fifth has been sent, and waits at the server.
    (the_next_pull_is_sent_during_this_step,),
    (reading_a_table_in_forward_leaves_the_parameters_alone,),
    (both_modes_count_every_id_once_and_geo_needs_fewer_messages,),
    *((bad_steps_can_be_skipped, mode) for mode in ("sync", "async", "geo")),
    *((an_empty_last_slice_loses_no_accumulated_gradient, mode) for mode in ("async", "geo")),
    *((a_frozen_table_counts_no_steps, mode) for mode in ("async", "geo")),
    *((a_tables_steps_add_up_when_workers_take_turns_at_it, mode) for mode in ("async", "geo")),
    *((idle_rows_decay_by_l2, mode) for mode in ("async", "geo")),
    *((each_worker_has_draws_of_its_own_for_admission, mode) for mode in ("async", "geo")),
    (loading_a_state_dict_counts_once,),
    (geo_loses_no_gradient_to_a_look_at_the_table_and_reads_what_was_written,),
    (every_mode_learns,),
]

if __name__ == "__main__":
    run_scenarios(SCENARIOS)
