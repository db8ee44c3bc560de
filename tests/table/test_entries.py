import pytest
import torch

import oarlock
from oarlock import SparseEmbedding, fleet


def stepper(embed):
    optimizer = fleet.distributed_optimizer(None, embed)

    def step(ids, **counts):
        looked_up = embed(torch.as_tensor(ids), **counts)
        looked_up.sum().backward()
        optimizer.step()
        return looked_up.detach()

    return step


def test_an_id_is_admitted_on_its_nth_occurrence_and_used_from_the_next_step():
    embed = SparseEmbedding(2, entry=oarlock.CountFilterEntry(3))
    step = stepper(embed)
    assert not step([1, 1, 2]).any()
    embed(torch.tensor([2, 2, 2]))  # Never pushed, so never counted.
    assert len(embed) == 0
    assert not step([1, 2]).any()
    assert embed.all_rows()[0].tolist() == [1]
    assert torch.equal(step([1]), SparseEmbedding(2)(torch.tensor([1])))


def test_each_occurrence_is_a_fresh_chance():
    embed, ids = SparseEmbedding(1, entry=oarlock.ProbabilityEntry(0.2)), torch.arange(20_000)
    step = stepper(embed)
    step(ids)
    assert len(embed) / len(ids) == pytest.approx(0.2, abs=0.01)
    step(ids.repeat(3))
    assert len(embed) / len(ids) == pytest.approx(1 - 0.8**4, abs=0.01)
    for _ in range(70):
        step(ids)
    assert len(embed) == len(ids)


def test_the_draw_depends_on_seed_and_table():
    admitted = []
    for options in ({}, {}, {"seed": 1}, {"name": "other"}):
        embed = SparseEmbedding(1, entry=oarlock.ProbabilityEntry(0.5), **options)
        stepper(embed)(torch.arange(100))
        admitted.append(tuple(embed.all_rows()[0].tolist()))
    assert admitted[0] == admitted[1]
    assert len(set(admitted)) == 3


def test_with_both_filters_chances_begin_at_the_nth_occurrence():
    embed = SparseEmbedding(1, entry=[oarlock.CountFilterEntry(3), oarlock.ProbabilityEntry(0.5)])
    step, ids = stepper(embed), torch.arange(20_000)
    step(ids.repeat(2))
    assert len(embed) == 0
    step(ids.repeat(2))
    assert len(embed) / len(ids) == pytest.approx(0.75, abs=0.01)


def test_clicks_keep_a_row_that_shows_alone_do_not():
    embed = SparseEmbedding(1, entry=oarlock.ShowClickEntry(), padding_id=0)
    ids = [[1, 0], [2, 3], [3, 3]]
    stepper(embed)(ids, clicks=torch.tensor([1, 0, 0]), shows=torch.tensor([1, 2, 4]))
    state = embed.state_dict()
    counts = dict(
        zip(state["ids"].tolist(), zip(state["shows"].tolist(), state["clicks"].tolist(), strict=True), strict=True)
    )
    assert counts == {1: (1, 1), 2: (2, 0), 3: (10, 0)}
    # Scores are 1, 0.2 and 1, and the default decay makes them 0.98, 0.196 and 0.98.
    assert [embed.shrink(min_score=0.197), embed.shrink(min_score=0.96), embed.shrink(min_score=0.96)] == [1, 0, 2]


@pytest.mark.parametrize(
    ("max_rows", "batch", "clicks"), [(1000, 128, 0), (1000, 20_000, 0), (1000, 128, 1), (200, 8, 0)]
)
def test_with_max_rows_alone_new_ids_displace_dead_ones(max_rows, batch, clicks):
    embed = SparseEmbedding(1, entry=oarlock.ShowClickEntry(), max_rows=max_rows)
    step = stepper(embed)
    live = max_rows * 8 // 10
    generator = torch.Generator().manual_seed(0)
    for first, clicked in ((0, clicks), (10**6, 0)):
        for _ in range(400):
            step(first + torch.randint(live, (batch,), generator=generator), clicks=torch.full((batch,), clicked))
    assert (embed.all_rows()[0] >= 10**6).sum() > 0.9 * live


def test_ids_that_keep_coming_back_outlast_a_flood_of_ids_that_come_once():
    """Each comes every 20 steps, in which twice the table's rows pass. Recency alone would lose them all."""
    embed = SparseEmbedding(1, max_rows=1000)
    step = stepper(embed)
    step(torch.arange(400).repeat(10))
    for number in range(200):
        step(torch.cat([torch.arange(20) + number % 20 * 20, torch.arange(100) + 1000 + number * 100]))
    assert embed.all_rows()[0][:400].tolist() == list(range(400))


def test_under_endless_new_ids_rows_counts_and_memory_level_off():
    embed = SparseEmbedding(1, entry=oarlock.CountFilterEntry(2), max_rows=5000)
    step, sizes = stepper(embed), []
    for start in range(0, 3_000_000, 50_000):
        step(torch.cat([torch.arange(start, start + 50_000), torch.arange(start, start + 2000)]))
        (shard,) = embed._backing.table.shards
        sizes.append((len(embed), shard.waiting.count, len(shard.rows.matrix.words)))
    rows, waiting, capacity = zip(*sizes, strict=True)
    assert 4500 <= max(rows) <= 5000
    assert max(waiting) < 600_000
    assert capacity[-1] == capacity[10]
