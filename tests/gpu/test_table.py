"""The table on a GPU against the one on the host. With TRITON_INTERPRET=1 these run on the CPU: see test_no_gpu.py."""

import copy

import pytest
import torch
from gpu_tables import DEVICE, INTERPRETED, MARKS, PAGE, SECOND_ID, ids_of, small_pages  # noqa: F401
from hypothesis import settings
from hypothesis.stateful import invariant, run_state_machine_as_test
from table_machine import TableMachine, tensor

import oarlock
from oarlock import fleet
from oarlock.nn import backing

pytestmark = MARKS


def slots_of(seed, *, weighted=False, rows=60):
    random = torch.Generator().manual_seed(seed)
    offsets = torch.randint(9, (2 * rows + 1,), generator=random).index_fill(0, torch.tensor(0), 0).cumsum(0)
    weights = torch.rand(int(offsets[-1]), generator=random) + 0.5 if weighted else None
    return oarlock.Slots(["a", "b"], ids_of(int(offsets[-1]), seed), offsets, weights)


def train(embed, look_up, steps=3, first_step=0):
    optimizer = torch.optim.SGD(embed.parameters(), 1.0)
    results = []
    for step in range(first_step, first_step + steps):
        vectors = look_up(embed, step)
        aims = torch.randn(vectors.shape, generator=torch.Generator().manual_seed(step))
        (0.1 * vectors * aims.to(vectors.device)).sum().backward()
        optimizer.step()
        results.append(vectors.detach().cpu())
    return results, embed.state_dict()


def assert_as_on_the_host(look_up=lambda embed, step: embed(slots_of(step)), dim=5, **options):
    embed = oarlock.SparseEmbedding(dim, init_range=0.5, **options).to(DEVICE)
    assert embed._backing.on_gpu
    expected = train(oarlock.SparseEmbedding(dim, init_range=0.5, gpu_memory=0, **options), look_up)
    assert len(expected[1]["ids"]) > 3
    torch.testing.assert_close(train(embed, look_up), expected, rtol=1e-4, atol=1e-5)


RULES = [
    oarlock.SGD(0.1, weight_decay=0.1),
    oarlock.Adagrad(0.1, initial_accumulator_value=0.1),
    oarlock.RowAdagrad(0.1, weight_decay=0.1),
    oarlock.RowAdagrad(0.1, l2=0.05),
    oarlock.Adam(0.1, eps=1e-4),
    oarlock.FTRL(0.1, l1=0.01, l2=0.1),
]


@pytest.mark.parametrize("rule", RULES, ids=lambda rule: type(rule).__name__)
def test_every_optimizer(rule):
    assert_as_on_the_host(optimizer=rule)


@pytest.mark.parametrize("dim", [1, 300])
def test_rows_that_are_narrower_or_wider_than_a_tile(dim):
    assert_as_on_the_host(lambda embed, step: embed(ids_of(24, step)), dim)


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("pooling", ["sum", "mean", "max"])
def test_every_pooling_with_padding(pooling, weighted):
    assert_as_on_the_host(
        lambda embed, step: embed(slots_of(step, weighted=weighted)), pooling=pooling, padding_id=SECOND_ID
    )


def test_several_lookups_in_a_step_with_clicks():
    def look_up(embed, step):
        slots = slots_of(step, weighted=True, rows=20)
        clicks = (torch.arange(20) % 3).float().to(embed.handle.device)
        history, _ = embed.sequence(slots["a"], 3, clicks=clicks)
        plain = embed(ids_of(20, step).to(embed.handle.device), shows=clicks + 1)
        return history.sum(1) + embed(slots["b"]) + plain + embed(ids_of(0, 0)).sum()

    assert_as_on_the_host(look_up, entry=oarlock.ShowClickEntry(), padding_id=0)


@pytest.mark.parametrize(
    "entry",
    [
        oarlock.CountFilterEntry(3, forget_every=2),
        oarlock.ProbabilityEntry(0.3),
        [oarlock.CountFilterEntry(2), oarlock.ProbabilityEntry(0.5)],
    ],
)
def test_the_same_ids_are_admitted(entry):
    assert_as_on_the_host(entry=entry)


def test_first_values_have_the_bits_of_the_hosts():
    ids = ids_of(200, 0)
    on_gpu = oarlock.SparseEmbedding(7, name="item", seed=-3).to(DEVICE)
    on_host = oarlock.SparseEmbedding(7, name="item", seed=-3, gpu_memory=0)
    assert torch.equal(on_gpu(ids).cpu(), on_host(ids))
    assert len(on_gpu) == len(ids.unique())


def test_rows_beyond_gpu_memory_train_to_the_same_bits_and_the_hot_ones_move_in():
    def look_up(embed, step):
        return embed(torch.cat([torch.arange(300) + 300 * step, torch.full((9,), 1000)]))

    small = oarlock.SparseEmbedding(4, gpu_memory=2 * PAGE).to(DEVICE)
    expected = train(oarlock.SparseEmbedding(4).to(DEVICE), look_up)
    torch.testing.assert_close(train(small, look_up), expected, rtol=0, atol=0)
    rows = small._backing.table._rows
    hottest = torch.tensor([1000], device=DEVICE)
    assert rows.find(hottest, hottest) < rows.pages.gpu_rows < len(small) / 4


def in_a_dataset(batches):
    """Slots that know the next, as a dataset's do."""
    slots = [oarlock.Slots(["a", "b"], ids, torch.arange(len(ids) + 1)) for ids in batches]
    for place, each in enumerate(slots):
        each._upcoming = slots[place + 1 :]
    return slots


def test_the_next_batchs_host_rows_are_copied_ahead_and_are_not_read_again():
    embed = oarlock.SparseEmbedding(4, gpu_memory=PAGE).to(DEVICE).eval()
    ids = torch.arange(400)
    weights = torch.randn(400, 4)
    embed.write_rows(ids, weights)
    first, second, third = in_a_dataset([ids[:200], ids[200:].repeat(2), ids[:200]])
    embed(first["a"])
    embed(first["b"])
    if not INTERPRETED:
        torch.cuda.synchronize()
    for page in embed._backing.table._rows.pages._pages[1:]:
        page.zero_()
    assert torch.equal(embed(second).cpu().view(-1, 4), weights[200:].repeat(2, 1))
    assert not embed(third)[-1].any()


@pytest.mark.parametrize("rule", [RULES[2], RULES[3]], ids=["plain", "l2"])
def test_a_row_that_changes_after_it_was_copied_ahead_is_read_anew(rule):
    def run(**options):
        random = torch.Generator().manual_seed(0)
        batches = in_a_dataset([torch.randint(200 + 40 * step, (200,), generator=random) for step in range(8)])

        def look_up(embed, step):
            if step == 5:
                embed.write_rows(torch.arange(300), torch.ones(300, 4))
            if step == 7:
                assert embed.shrink(max_idle=1)
            return embed(batches[step]["a"]) * embed(batches[step]["b"])

        return train(oarlock.SparseEmbedding(4, optimizer=rule, init_range=0.5, **options).to(DEVICE), look_up, 8)

    torch.testing.assert_close(run(gpu_memory=PAGE), run(), rtol=0, atol=0)


@pytest.mark.parametrize("hook", [lambda g: g + 1, lambda g: g / g.norm(dim=1, keepdim=True), lambda g: g - g.mean(0)])
def test_a_hook_sees_only_the_ids_that_occur(hook):
    def look_up(embed, step):
        if not step:
            embed.handle.register_hook(hook)
        ids = torch.tensor([1, 1, 1, 2]) + step
        return embed(ids) + embed(ids.flip(0))

    assert_as_on_the_host(look_up)


def test_a_table_that_was_loaded_in_inference_mode_trains():
    def look_up(embed, step):
        if step == 1:
            state = copy.deepcopy(embed.state_dict())
            with torch.inference_mode():
                embed.load_state_dict(state)
        return embed(slots_of(step))

    assert_as_on_the_host(look_up)


def test_a_table_moves_either_way_with_all_its_state(monkeypatch):
    def look_up(embed, step):
        return embed(slots_of(step, rows=20))

    options = {"optimizer": oarlock.Adam(0.1, eps=1e-4), "entry": oarlock.CountFilterEntry(2)}
    _, expected = train(oarlock.SparseEmbedding(3, gpu_memory=0, **options), look_up)
    embed = oarlock.SparseEmbedding(3, **options)
    for step, on_gpu in enumerate([True, False, True]):
        monkeypatch.setattr(backing, "GPU_TYPES", {DEVICE} if on_gpu else set())
        embed = copy.deepcopy(embed).to(DEVICE if on_gpu else "cpu")
        assert embed._backing.on_gpu == on_gpu
        _, state = train(embed, look_up, 1, step)
    torch.testing.assert_close(state, expected, rtol=1e-4, atol=1e-5)


def test_a_table_with_rows_on_disk_trains_under_a_model_on_the_gpu():
    def look_up(embed, step):
        return embed(slots_of(step))

    expected = train(oarlock.SparseEmbedding(4, gpu_memory=0), look_up)
    embed = oarlock.SparseEmbedding(4, memory=500).to(DEVICE)
    torch.testing.assert_close(train(embed, look_up), expected, rtol=1e-4, atol=1e-5)
    assert embed._backing.gpu is not None and embed._backing.table.shards[0].rows.count < len(embed) / 2


def test_a_table_on_the_host_is_pooled_on_the_gpu():
    def look_up(embed, step):
        return embed(slots_of(step, weighted=True), clicks=torch.ones(60))

    options = {"pooling": "mean", "padding_id": SECOND_ID, "entry": oarlock.ShowClickEntry()}
    expected = train(oarlock.SparseEmbedding(4, gpu_memory=0, **options), look_up)
    embed = oarlock.SparseEmbedding(4, **options)
    embed._backing.gpu = torch.empty(0, device=DEVICE).device  # As on several workers, where the rows stay behind.
    results = train(embed.to(DEVICE), look_up)
    assert not embed._backing.on_gpu
    torch.testing.assert_close(results, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("strategy", [{"clip_norm": 0.01}, {"gradient_merge": 2}], ids=str)
def test_strategies_and_a_checkpoint(strategy, tmp_path):
    def build(**options):
        torch.manual_seed(0)
        return torch.nn.Sequential(oarlock.SparseEmbedding(4, **options), torch.nn.Linear(4, 1))

    models = [build(gpu_memory=0), build().to(DEVICE)]
    for number, model in enumerate(models):
        fleet.init(fleet.DistributedStrategy(**strategy))
        optimizer = fleet.distributed_optimizer(torch.optim.SGD(model.parameters(), 0.1), model)
        for step in range(4):
            optimizer.zero_grad()
            model(ids_of(50, step)).square().mean().backward()
            optimizer.step()
        fleet.save(tmp_path / str(number), model)
    assert models[1][0]._backing.on_gpu
    crossed = [fleet.load(tmp_path / "0", build().to(DEVICE)), fleet.load(tmp_path / "1", build(gpu_memory=0))]
    torch.testing.assert_close(*(model[0].all_rows() for model in crossed), rtol=1e-4, atol=1e-6)


def test_a_gradient_that_is_not_finite_changes_no_row():
    embed = oarlock.SparseEmbedding(4).to(DEVICE)
    optimizer = fleet.distributed_optimizer(None, embed)
    (embed(ids_of(9, 0)) * torch.nan).sum().backward()
    optimizer.step()
    with pytest.raises(oarlock.NonFiniteError):
        embed.state_dict()
    assert len(embed) == 0


def test_against_a_dict_through_everything_that_can_happen():
    class Machine(TableMachine):
        device = DEVICE
        gpu_memory = 3 * PAGE

        @invariant()
        def every_row_is_copied_ahead(self):
            if self.embed._backing.on_gpu:  # A deep copy's rows move there at its first lookup.
                self.embed._backing.table.prefetch(tensor(self.rows))

    examples, steps = (4, 10) if INTERPRETED else (40, 25)
    limits = settings(max_examples=examples, stateful_step_count=steps, deadline=None, derandomize=True)
    run_state_machine_as_test(Machine, settings=limits)
