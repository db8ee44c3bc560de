"""Steps in which the host does not wait for the GPU, and CUDA graphs. Without a GPU, graphs have a stand-in."""

import contextlib
import copy
import gc
from unittest import mock

import pytest
import torch
from gpu_tables import DEVICE, INTERPRETED, MARKS, ids_of, small_pages  # noqa: F401
from processes import stored_bytes
from torch import nn

import oarlock
from oarlock import fleet
from oarlock.parallel import graphs
from oarlock.parallel.exchange import late_check

pytestmark = MARKS


@pytest.fixture(autouse=True)
def stand_in(monkeypatch):
    if INTERPRETED:
        import cpu_graphs

        cpu_graphs.install(monkeypatch)


class Net(nn.Module):
    def __init__(self, **options):
        super().__init__()
        torch.manual_seed(0)
        self.embed = oarlock.SparseEmbedding(4, init_range=0.5, **options)
        self.head = nn.Linear(4, 1)

    def forward(self, ids, factor=1.0):
        return (self.head(self.embed(ids) + self.embed(ids[:5]).sum(0)) * factor).square().mean()


def wrapped(model):
    return fleet.distributed_optimizer(torch.optim.Adam(model.parameters(), 0.01, fused=True), model)


def plain(model):
    return torch.optim.SGD(model.parameters(), 0.01)


def batch(step):
    """Half of its ids are new, so that the table outgrows its pages."""
    return torch.cat([ids_of(100, step), torch.arange(100) + 100 * step]).to(DEVICE)


def eager_step(model, optimizer, *inputs):
    optimizer.zero_grad()
    model(*inputs).backward()
    optimizer.step()


def warm_up(model, optimizer):
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        eager_step(model, optimizer, batch(0))
    torch.cuda.current_stream().wait_stream(stream)


def captured(model, optimizer):
    """PyTorch's recipe for a graph of forward and backward. Returns the graph, and the tensor to fill with ids."""
    warm_up(model, optimizer)
    ids = batch(0)
    graph = torch.cuda.CUDAGraph()
    optimizer.zero_grad()
    with torch.cuda.graph(graph):
        model(ids).backward()
    return graph, ids


def assert_same(*states):
    torch.testing.assert_close(*states, rtol=0, atol=0)


def test_an_ordinary_step_never_waits_for_the_gpu():
    model = Net().to(DEVICE)
    optimizer = wrapped(model)
    ids = batch(0)
    for _ in range(3):
        eager_step(model, optimizer, ids)
    before = copy.deepcopy(model.state_dict())
    if INTERPRETED:
        from cpu_graphs import NoWaits

        refusing = NoWaits(on_host=[model.embed._backing.table._rows._spared])
    else:
        refusing = graphs._refusing_waits()
    with refusing:
        eager_step(model, optimizer, ids)
    assert (model.state_dict()["embed.weight"] != before["embed.weight"]).any(1).all()


@pytest.mark.parametrize("options", [{}, {"entry": oarlock.CountFilterEntry(2)}], ids=str)
def test_the_gpu_skips_a_bad_step_and_the_host_hears_of_it_two_steps_later(options):
    models = [Net(**options).to(DEVICE) for _ in range(2)]
    optimizers = [wrapped(model) for model in models]
    for step in (0, 1, 3, 4):
        eager_step(models[0], optimizers[0], batch(step))
    for step in range(4):
        eager_step(models[1], optimizers[1], batch(step), torch.nan if step == 2 else 1.0)
    with pytest.raises(oarlock.NonFiniteError, match=r"step 3: the gradient of table 'embed'.* step 5 was taken"):
        eager_step(models[1], optimizers[1], batch(4))
    states = [model.state_dict() for model in models]
    for state in states:  # The table has counted the step.
        del state["embed.step"], state["embed.seen"]
    assert_same(*states)
    assert_same(*(optimizer.state_dict()["state"] for optimizer in optimizers))


def test_one_error_tells_of_several_bad_steps_so_that_a_script_can_go_back(tmp_path):
    model = Net().to(DEVICE)
    optimizer = wrapped(model)
    ids = batch(0)[:9]
    fleet.save(tmp_path / "model", model)
    with pytest.raises(oarlock.NonFiniteError, match="step 2 was skipped too and step 3 was skipped too"):
        for _ in range(9):
            eager_step(model, optimizer, ids, torch.nan)
    fleet.load(tmp_path / "model", model)
    for _ in range(3):
        eager_step(model, optimizer, ids)
    assert len(model.embed) == len(ids.unique())


def test_a_bad_last_step_is_reported_as_the_script_ends():
    model = Net().to(DEVICE)
    eager_step(model, wrapped(model), batch(0)[:9], torch.nan)
    with mock.patch.object(late_check.logger, "error") as report:
        late_check._report_last_steps()
    assert "step 1: the gradient" in str(report.call_args.args[1])


@pytest.mark.parametrize(
    "store",
    [
        lambda model, path: model.state_dict(),
        lambda model, path: fleet.save(path, model),
        lambda model, path: model.eval()(batch(0)),
    ],
)
def test_nothing_is_stored_or_evaluated_before_a_bad_step_is_reported(store, tmp_path):
    model = Net().to(DEVICE)
    optimizer = wrapped(model)
    model(batch(0)).backward()
    model.head.bias.grad[0] = torch.inf
    optimizer.step()
    with pytest.raises(oarlock.NonFiniteError, match=r"step 1: the gradient of parameter 'head\.bias'"):
        store(model, tmp_path / "model")
    assert len(model.embed) == 0 and not (tmp_path / "model").exists()


@pytest.mark.parametrize("make_optimizer", [wrapped, plain])
def test_a_captured_loop_trains_as_an_eager_one_while_the_table_grows_and_is_reloaded(make_optimizer):
    eager = Net().to(DEVICE)
    optimizer = make_optimizer(eager)
    for step in range(8):
        eager_step(eager, optimizer, batch(step)[: 9 if step == 5 else None])

    model = Net().to(DEVICE)
    optimizer = make_optimizer(model)
    graph, ids = captured(model, optimizer)
    for step in range(1, 8):
        if step == 3:
            model.load_state_dict(copy.deepcopy(model.state_dict()))
        if step == 5:  # A shorter batch, which the graph cannot take.
            optimizer.zero_grad(set_to_none=False)
            model(batch(step)[:9]).backward()
        else:
            ids.copy_(batch(step))
            graph.replay()
        optimizer.step()
    assert len(model.embed) > 700
    assert_same(model.state_dict(), eager.state_dict())


def test_one_optimizers_zero_grad_leaves_the_replayed_gradient_of_anothers_table():
    def build():
        model = Net().to(DEVICE)
        parts = (model.head, model.embed)
        return model, [fleet.distributed_optimizer(plain(part), model) for part in parts]

    def step(optimizers, *, set_to_none):
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad(set_to_none=set_to_none)

    eager, optimizers = build()
    for number in range(2):
        eager(batch(number)).backward()
        step(optimizers, set_to_none=True)

    model, optimizers = build()
    model(batch(0)).backward()
    step(optimizers, set_to_none=True)
    ids = batch(1)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        model(ids).backward()
    graph.replay()
    step(optimizers, set_to_none=False)
    assert_same(model.state_dict(), eager.state_dict())


def test_two_graphs_take_turns_if_each_ones_gradients_are_handed_back():
    eager = Net().to(DEVICE)
    optimizer = wrapped(eager)
    for step in (0, 0, 1, 2):
        eager_step(eager, optimizer, batch(step))

    model = Net().to(DEVICE)
    optimizer = wrapped(model)
    both = [(*captured(model, optimizer), [each.grad for each in model.parameters()]) for _ in range(2)]
    for step, (graph, ids, gradients) in enumerate(both, 1):
        ids.copy_(batch(step))
        graph.replay()
        for parameter, gradient in zip(model.parameters(), gradients, strict=True):
            parameter.grad = gradient
        optimizer.step()
    assert_same(model.state_dict(), eager.state_dict())


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
@pytest.mark.parametrize("make_optimizer", [wrapped, plain, lambda model: plain(model.embed)])
def test_a_capture_whose_replays_would_add_up_only_the_dense_gradients_is_refused(make_optimizer):
    model = Net().to(DEVICE)
    optimizer = make_optimizer(model)
    ids = batch(0)[:9]
    eager_step(model, optimizer, ids)
    optimizer.zero_grad(set_to_none=False)
    model.head.zero_grad(set_to_none=False)
    with pytest.raises(oarlock.ConfigError, match="cannot add"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        model(ids).backward()


def a_second_graph(model, optimizer):
    captured(model, optimizer)


def a_plain_tensor_with_a_gradient(model, optimizer):
    model.factor = torch.ones((), device=DEVICE, requires_grad=True)
    eager_step(model, optimizer, batch(0)[:9], model.factor)
    optimizer.zero_grad()


def a_frozen_collector(model, optimizer):
    eager_step(model, optimizer, batch(0)[:9])
    gc.freeze()


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
@pytest.mark.parametrize("before", [a_second_graph, a_plain_tensor_with_a_gradient, a_frozen_collector])
def test_no_old_gradient_escapes_the_check(before):
    model = Net().to(DEVICE)
    model.factor = 1.0
    ids = batch(0)[:9]
    before(model, plain(model))
    try:
        with pytest.raises(oarlock.ConfigError, match="CUDA graph cannot"), torch.cuda.graph(torch.cuda.CUDAGraph()):
            model(ids, model.factor).backward()
    finally:
        gc.unfreeze()


def test_zero_grad_may_come_between_a_captures_passes():
    model = Net().to(DEVICE)
    optimizer = plain(model)
    warm_up(model, optimizer)
    ids = batch(1)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        loss = model(ids)
        optimizer.zero_grad()
        loss.backward()
    graph.replay()
    optimizer.step()
    assert len(model.embed) == len(torch.cat([batch(0), batch(1)]).unique())


def test_another_models_gradients_do_not_stop_a_capture():
    other = Net().to(DEVICE)
    other(batch(0)[:9]).backward()
    sparse = nn.Parameter(torch.eye(2).to_sparse())
    torch.sparse.sum(sparse).backward()
    model = Net().to(DEVICE)
    optimizer = plain(model)
    graph, ids = captured(model, optimizer)
    ids.copy_(batch(1))
    graph.replay()
    optimizer.step()
    assert len(model.embed) == len(torch.cat([batch(0), batch(1)]).unique())


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_a_capture_whose_table_two_optimizers_would_step_is_refused():
    model = Net().to(DEVICE)
    _both = [fleet.distributed_optimizer(torch.optim.SGD([each], 0.1), model) for each in model.head.parameters()]
    ids = batch(0)
    with pytest.raises(oarlock.ConfigError, match="each optimizer"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        model(ids)


@pytest.mark.parametrize("make_optimizer", [wrapped, plain])
def test_a_step_after_zero_grad_has_let_go_of_a_graphs_gradients_is_refused(make_optimizer):
    model = Net().to(DEVICE)
    optimizer = make_optimizer(model)
    graph, _ = captured(model, optimizer)
    graph.replay()
    optimizer.step()
    before = model.embed.all_rows()
    optimizer.zero_grad()
    for _ in range(2):
        graph.replay()
        with pytest.raises(oarlock.ConfigError, match="parted table"):
            optimizer.step()
    assert_same(model.embed.all_rows(), before)
    eager_step(model, optimizer, batch(1))
    assert len(model.embed) > len(before[0])


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
@pytest.mark.parametrize(
    ("options", "within", "reason"),
    [
        ({"dtype": "bfloat16"}, lambda model, optimizer, ids: model(ids), "its rows are on the host"),
        ({"optimizer": oarlock.RowAdagrad(l2=0.1)}, lambda model, optimizer, ids: model(ids), "l2 penalty"),
        ({}, lambda model, optimizer, ids: model.embed(LISTS), "must be a tensor on the table's GPU"),
        ({}, lambda model, optimizer, ids: model.embed.sequence(LISTS), "works on the host"),
        ({}, lambda model, optimizer, ids: optimizer.step(), "call step"),
    ],
)
@pytest.mark.parametrize("make_optimizer", [wrapped, plain])
def test_what_a_replay_would_get_wrong_is_refused(make_optimizer, options, within, reason):
    model = Net(**options).to(DEVICE)
    optimizer = make_optimizer(model)
    ids = batch(0)[:9]
    eager_step(model, optimizer, ids)
    with pytest.raises(oarlock.ConfigError, match=reason), torch.cuda.graph(torch.cuda.CUDAGraph()):
        within(model, optimizer, ids)


LISTS = oarlock.Slots(["a"], torch.arange(3), torch.tensor([0, 1, 3]))


@pytest.mark.parametrize(
    "settings",
    [["model.batch_norm=true", "table.gpu_memory=2048"], ["model.name=deepfm", "data.weight=w", "train.optimizer=sgd"]],
    ids=str,
)
def test_a_job_replays_its_full_batches_and_ends_as_without_a_graph(clicks, tmp_path, monkeypatch, settings):
    settings = [*settings, "train.epochs=1", "train.batch_size=400", f"train.device={DEVICE}"]
    replay = graphs._Graph.replay
    replayed = []
    monkeypatch.setattr(graphs._Graph, "replay", lambda graph, batch: replayed.append(batch) or replay(graph, batch))
    clicks.train(tmp_path / "graph", *settings)
    assert [len(batch) for batch in replayed] == [400] * 3

    @contextlib.contextmanager
    def waiting():
        yield
        raise RuntimeError("called a synchronizing CUDA operation")

    monkeypatch.setattr(graphs, "_refusing_waits", waiting)
    clicks.train(tmp_path / "eager", *settings)
    expected = stored_bytes(tmp_path / "eager" / "model")
    assert len(replayed) == 3 and len(expected) >= 2
    assert stored_bytes(tmp_path / "graph" / "model") == expected
