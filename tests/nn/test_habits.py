"""What scripts do with `nn.Embedding` gives the same with a table, or is refused."""

import copy
import functools
import pickle
import threading

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler, swa_utils

import oarlock
from oarlock import ConfigError, NonFiniteError, fleet
from oarlock.nn import context

pytestmark = pytest.mark.usefixtures("lone_worker")

LR = 0.1
random = torch.Generator().manual_seed(0)
FIRST_ROWS = torch.randn(10, 4, generator=random)
BATCHES = torch.randint(10, (6, 8), generator=random)


def dense_model():
    torch.manual_seed(0)
    head = nn.Linear(4, 1)
    return nn.Sequential(nn.Embedding.from_pretrained(FIRST_ROWS.clone(), freeze=False), head)


def table_model():
    model = dense_model()
    model[0] = oarlock.SparseEmbedding(4, optimizer=oarlock.SGD(LR))
    model[0].write_rows(torch.arange(10), FIRST_ROWS)
    return model


def weights(model):
    rows = model[0].weight if isinstance(model[0], nn.Embedding) else model[0].all_rows()[1]
    return rows, model[1].weight


def loss_of(model, ids):
    return (model(ids) - 1).square().mean()


def usual(model, inner, optimizer, before_step=lambda: None):
    for ids in BATCHES:
        optimizer.zero_grad()
        loss_of(model, ids).backward()
        before_step()
        optimizer.step()


def clip_norm(model, inner, optimizer):
    norms = []
    usual(model, inner, optimizer, lambda: norms.append(nn.utils.clip_grad_norm_(model.parameters(), 0.1)))
    return norms


def clip_value(model, inner, optimizer):
    usual(model, inner, optimizer, lambda: nn.utils.clip_grad_value_(model.parameters(), 0.01))


def scale_gradients_by_hand(model, inner, optimizer):
    def halve():
        for parameter in model.parameters():
            parameter.grad /= 2
            parameter.grad = parameter.grad * 0.8

    usual(model, inner, optimizer, halve)


def scale_in_a_tensor_hook(model, inner, optimizer):
    for parameter in model.parameters():
        parameter.register_hook(lambda gradient: gradient * 0.1)
    usual(model, inner, optimizer)


def clip_in_a_step_hook(model, inner, optimizer):
    optimizer.register_step_pre_hook(lambda *_: nn.utils.clip_grad_value_(model.parameters(), 0.01))
    usual(model, inner, optimizer)


def set_the_group(model, inner, optimizer, **settings):
    inner.param_groups[0].update(settings)
    usual(model, inner, optimizer)


def discard_a_gradient(model, inner, optimizer, *, through, set_to_none):
    for ids in BATCHES:
        loss_of(model, ids.flip(0) % 3).backward()
        {"model": model, "inner": inner}[through].zero_grad(set_to_none=set_to_none)
        loss_of(model, ids).backward()
        optimizer.step()


def accumulate(model, inner, optimizer):
    for pair in BATCHES.split(2):
        optimizer.zero_grad()
        for ids in pair:
            loss_of(model, ids).backward()
        optimizer.step()


def schedule(model, inner, optimizer, *, make):
    scheduler = make(inner)
    for ids in BATCHES:
        optimizer.zero_grad()
        loss_of(model, ids).backward()
        optimizer.step()
        scheduler.step()


def set_rates_by_hand(model, inner, optimizer):
    for step, ids in enumerate(BATCHES, 1):
        inner.param_groups[0]["lr"] = LR * step / 10
        optimizer.zero_grad()
        loss_of(model, ids).backward()
        optimizer.step()


def freeze_and_thaw(model, inner, optimizer):
    for frozen in (True, False):
        for parameter in model[0].parameters():
            parameter.requires_grad = not frozen
        usual(model, inner, optimizer)


def step_with_a_closure(model, inner, optimizer):
    def closure(ids):
        optimizer.zero_grad()
        loss_of(model, ids).backward()

    for ids in BATCHES:
        optimizer.step(closure=functools.partial(closure, ids))


def look_up_twice(model, inner, optimizer):
    for ids in BATCHES:
        optimizer.zero_grad()
        (loss_of(model, ids) + loss_of(model, ids // 2)).backward()
        optimizer.step()


HABITS = {
    "usual": usual,
    "clip_grad_norm_": clip_norm,
    "clip_grad_value_": clip_value,
    "scaling by hand": scale_gradients_by_hand,
    "model.zero_grad": functools.partial(discard_a_gradient, through="model", set_to_none=True),
    "inner zero_grad": functools.partial(discard_a_gradient, through="inner", set_to_none=True),
    "zero_grad to zeros": functools.partial(discard_a_gradient, through="inner", set_to_none=False),
    "accumulating": accumulate,
    "StepLR": functools.partial(schedule, make=lambda inner: lr_scheduler.StepLR(inner, 2, 0.5)),
    "warm-up from zero": functools.partial(schedule, make=lambda inner: lr_scheduler.LambdaLR(inner, lambda k: k / 5)),
    "OneCycleLR": functools.partial(
        schedule, make=lambda inner: lr_scheduler.OneCycleLR(inner, LR, total_steps=7, cycle_momentum=False)
    ),
    "CyclicLR": functools.partial(
        schedule, make=lambda inner: lr_scheduler.CyclicLR(inner, LR / 10, LR, 2, cycle_momentum=False)
    ),
    "a tensor hook": scale_in_a_tensor_hook,
    "a step hook": clip_in_a_step_hook,
    "maximize": functools.partial(set_the_group, maximize=True),
    "rates by hand": set_rates_by_hand,
    "freezing": freeze_and_thaw,
    "closure": step_with_a_closure,
    "two lookups": look_up_twice,
}


def optimizers(model, *, wrapped):
    inner = torch.optim.SGD(model.parameters(), LR)
    return inner, fleet.distributed_optimizer(inner, model) if wrapped else inner


@pytest.mark.parametrize("wrapped", [False, True], ids=["plain", "wrapped"])
@pytest.mark.parametrize("name", HABITS)
def test_a_habit_trains_a_table_as_it_does_an_embedding(name, wrapped):
    expected = dense_model()
    model = table_model()
    expected_result = HABITS[name](expected, *optimizers(expected, wrapped=False))
    result = HABITS[name](model, *optimizers(model, wrapped=wrapped))
    torch.testing.assert_close(weights(model), weights(expected))
    torch.testing.assert_close(result, expected_result)
    assert not torch.equal(weights(model)[0], FIRST_ROWS)


@pytest.mark.parametrize("fused", [False, True])
def test_a_grad_scaler_unscales_the_table_and_skips_its_overflows(fused):
    results = []
    for model in (dense_model(), table_model()):
        optimizer = torch.optim.SGD(model.parameters(), LR, fused=fused)
        scaler = torch.amp.GradScaler("cpu", init_scale=1024.0)
        for step, ids in enumerate(BATCHES):
            optimizer.zero_grad()
            scaler.scale(loss_of(model, ids) * (torch.inf if step == 2 else 1)).backward()
            scaler.step(optimizer)
            scaler.update()
        results.append(weights(model))
    torch.testing.assert_close(*results)


def test_a_schedule_never_takes_a_table_above_its_own_rate():
    model = table_model()
    inner = torch.optim.Adam(model.parameters())
    optimizer = fleet.distributed_optimizer(inner, model)
    scheduler = lr_scheduler.OneCycleLR(inner, 0.5, total_steps=10)
    rates = []
    for _ in range(9):
        optimizer.step()
        scheduler.step()
        rates.append(optimizer.param_groups[-1]["lr"])
    assert max(rates) == pytest.approx(LR)


def test_an_optimizer_that_calls_its_parents_step_trains_the_table():
    class Subclass(torch.optim.SGD):
        def step(self):
            super().step()

    expected = dense_model()
    usual(expected, *optimizers(expected, wrapped=False))
    model = table_model()
    usual(model, None, Subclass(model.parameters(), LR))
    torch.testing.assert_close(weights(model), weights(expected))


def test_copying_parameters_into_a_new_model_is_refused():
    model = table_model()
    for new, old in zip(model.parameters(), table_model().parameters(), strict=True):
        new.data.copy_(old.data)
    with pytest.raises(oarlock.ConfigError, match="load_state_dict"):
        model(BATCHES[0])


@pytest.mark.parametrize("wrapped", [False, True], ids=["plain", "wrapped"])
def test_two_optimizers_each_step_their_own_part(wrapped):
    model = table_model()
    head, table = (torch.optim.Adam(part.parameters()) for part in (model[1], model[0]))
    if wrapped:
        head, table = (fleet.distributed_optimizer(inner, model) for inner in (head, table))
    loss_of(model, BATCHES[0]).backward()
    head.step()
    assert torch.equal(weights(model)[0], FIRST_ROWS)
    table.step()
    assert not torch.equal(weights(model)[0], FIRST_ROWS)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_trains_by_itself(duplicate):
    original = table_model()
    model = duplicate(original)
    expected = dense_model()
    for each in (model, expected):
        usual(each, *optimizers(each, wrapped=False))
    torch.testing.assert_close(weights(model), weights(expected))
    assert torch.equal(weights(original)[0], FIRST_ROWS)


def test_a_loop_that_initialises_every_parameter_is_harmless():
    model = table_model()
    for parameter in model.parameters():
        (nn.init.xavier_normal_ if parameter.ndim > 1 else nn.init.zeros_)(parameter)
    torch.testing.assert_close(model[0](torch.arange(10)), FIRST_ROWS)


def average(model, inner, optimizer):
    averaged = swa_utils.AveragedModel(model)
    usual(model, inner, optimizer, lambda: averaged.update_parameters(model))
    averaged(BATCHES[0])


def moving_average_by_hand(model, inner, optimizer):
    shadow = copy.deepcopy(model)
    for slow, fast in zip(shadow.parameters(), model.parameters(), strict=True):
        slow.data.mul_(0.9).add_(fast.data, alpha=0.1)
    shadow.state_dict()


def moving_average_of_state_dicts(model, inner, optimizer):
    shadow = copy.deepcopy(model)
    shadow.state_dict()["0.weight"].lerp_(model.state_dict()["0.weight"], 0.1)
    shadow(BATCHES[0])


def step_by_hand(model, inner, optimizer):
    for ids in BATCHES:
        loss_of(model, ids).backward()
        for parameter in model.parameters():
            parameter.data = parameter.data - LR * parameter.grad


def train_in_eval(model, inner, optimizer):
    usual(model.eval(), inner, optimizer)


def penalise_all_parameters(model, inner, optimizer):
    sum(parameter.square().sum() for parameter in model.parameters()).backward()


def ask_autograd(model, inner, optimizer):
    torch.autograd.grad(loss_of(model, BATCHES[0]), list(model.parameters()), allow_unused=True)


def trace(model, inner, optimizer):
    torch.jit.trace(model.eval(), BATCHES[0])


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("wrapped", [False, True], ids=["plain", "wrapped"])
@pytest.mark.parametrize(
    ("habit", "message"),
    [
        (average, "AveragedModel"),
        (moving_average_by_hand, "moving averages"),
        (moving_average_of_state_dicts, "state dict"),
        (step_by_hand, "written to"),
        (train_in_eval, r"Call model.train\(\)"),
        (penalise_all_parameters, "weight_decay"),
        (ask_autograd, "torch.autograd.grad"),
        (trace, "cannot be traced"),
    ],
)
def test_a_habit_that_cannot_reach_the_rows_is_refused(habit, message, wrapped):
    model = table_model()
    with pytest.raises(ConfigError, match=message):
        habit(model, *optimizers(model, wrapped=wrapped))


def test_torchs_own_data_parallel_wrapper_is_refused(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        with pytest.raises(oarlock.ConfigError, match=r"fleet\.distributed_model"):
            nn.parallel.DistributedDataParallel(table_model())(BATCHES[0])
    finally:
        torch.distributed.destroy_process_group()


def test_a_table_that_no_optimizer_holds_is_reported():
    model = table_model()
    optimizer = torch.optim.SGD(model[1].parameters(), 0.001)
    with pytest.raises(ConfigError, match="give its parameters to an optimizer"):
        for _ in range(50):
            usual(model, optimizer, optimizer)


def test_a_plain_optimizer_applies_nothing_of_a_step_that_is_not_finite():
    model = table_model()
    optimizer = torch.optim.SGD(model.parameters(), LR)
    (loss_of(model, BATCHES[0]) * torch.nan).backward()
    with pytest.raises(NonFiniteError, match="table"):
        optimizer.step()
    torch.testing.assert_close(weights(model), weights(dense_model()))


@pytest.mark.parametrize("wrapped", [False, True], ids=["plain", "wrapped"])
def test_a_dense_step_that_raises_leaves_the_rows_alone(wrapped):
    class Failing(torch.optim.Optimizer):
        def step(self):
            raise MemoryError

    model = table_model()
    optimizer = Failing(model.parameters(), {"lr": LR})
    if wrapped:
        optimizer = fleet.distributed_optimizer(optimizer, model)
    with pytest.raises(MemoryError):
        usual(model, None, optimizer)
    assert torch.equal(weights(model)[0], FIRST_ROWS)


def test_an_empty_slice_does_not_blank_lookups_on_another_thread():
    other = table_model().eval()
    found = []

    def look_up_elsewhere(*_):
        assert context.on_blank_rows()
        thread = threading.Thread(target=lambda: found.append(other[0](torch.arange(10))))
        thread.start()
        thread.join(60)

    model = fleet.distributed_model(table_model())
    model[1].register_forward_hook(look_up_elsewhere)
    model(BATCHES[0][:0])
    torch.testing.assert_close(found, [FIRST_ROWS])
