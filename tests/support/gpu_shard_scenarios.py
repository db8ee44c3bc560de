"""What the workers of gpu/test_shards.py run. Every worker asserts."""

import functools
import json
import os
import threading
from pathlib import Path

import numpy as np
import torch
from gpu_tables import DEVICE, INTERPRETED, ids_of
from torch import nn
from triton.runtime import interpreter

import oarlock
from oarlock import fleet
from oarlock.jobs import jobfile, training
from oarlock.nn import backing

# NCCL refuses two workers on one GPU of one host. Told that they are on two hosts, it joins them over loopback.
os.environ |= {"NCCL_HOSTID": f"host-{fleet.worker_index()}", "NCCL_IB_DISABLE": "1"}
if INTERPRETED:
    backing.GPU_TYPES = {"cpu"}
    backing.has_triton = lambda: True
    np.seterr(all="ignore")  # The interpreter computes the lanes that are masked too.
    # The interpreter is not thread-safe, and a worker answers requests on other threads.
    _interpret = interpreter.GridExecutor.__call__
    _interpreting = threading.Lock()

    def _in_turn(*arguments, **constants):
        with _interpreting:
            return _interpret(*arguments, **constants)

    interpreter.GridExecutor.__call__ = _in_turn


class Net(nn.Module):
    def __init__(self, picky, **options):
        super().__init__()
        torch.manual_seed(0)
        self.plain = oarlock.SparseEmbedding(3, init_range=0.5, padding_id=0, **options)
        entry = [oarlock.CountFilterEntry(2), oarlock.ShowClickEntry()]
        self.picky = oarlock.SparseEmbedding(3, entry=entry, max_rows=6, **options) if picky else None
        self.head = nn.Linear(3, 1)

    def forward(self, ids):
        vectors = self.plain(ids) + self.plain(ids + 1)
        if self.picky is not None:
            vectors = vectors + self.picky(ids, clicks=(ids % 2).float())
        return self.head(vectors.sum(1)).squeeze(1)


def own_ids(step, rows=12):
    return ids_of(4 * rows, step).view(rows, 4).tensor_split(fleet.worker_num())[fleet.worker_index()].to(DEVICE)


def build(on_gpu, picky=False, **strategy):
    fleet.init(fleet.DistributedStrategy(**strategy))
    model = Net(picky, gpu_memory=None if on_gpu else 0).to(DEVICE)
    optimizer = fleet.distributed_optimizer(torch.optim.SGD(model.parameters(), 0.1), model)
    assert model.plain._backing.on_gpu == on_gpu
    return model, optimizer


def step(model, optimizer, ids):
    optimizer.zero_grad()
    (model(ids) - 1).square().mean().backward()
    optimizer.step()


def assert_as_on_the_host(train, **options):
    states = []
    for on_gpu in (False, True):
        model, optimizer = build(on_gpu, **options)
        train(model, optimizer)
        states.append(model.state_dict())
    assert 0 < model.plain._backing.table.own.sizes().rows < len(model.plain)
    torch.testing.assert_close(*states, rtol=1e-4, atol=1e-6)
    fleet.barrier_worker()


def scenario(function):
    return functools.wraps(function)(lambda *arguments: function(*arguments) or print("passed", flush=True))


@scenario
def every_option():
    def train(model, optimizer):
        for number, rows in enumerate((12, 2, 12, 1, 12)):
            step(model, optimizer, own_ids(number, rows))
        assert model.plain.shrink(decay=0.5, min_score=0.06) > 0 and 0 < len(model.picky) <= 6

    assert_as_on_the_host(train, picky=True)


@scenario
def strategies():
    def train(model, optimizer):
        for number in range(2):
            step(model, optimizer, own_ids(number))

    assert_as_on_the_host(train, clip_norm=0.01, gradient_merge=2, recompute=["plain"])


@scenario
def habits():
    def train(model, optimizer):
        for number, rows in enumerate((1, 12)):  # The gradients add up, from an empty one on worker 1.
            model(own_ids(number, rows)).sum().backward()
        assert nn.utils.clip_grad_norm_(model.parameters(), 0.1) > 0.1
        model(own_ids(2)).sum().backward()
        optimizer.step()

    assert_as_on_the_host(train)


@scenario
def one_worker_reads_alone():
    results = []
    for on_gpu in (False, True):
        model, optimizer = build(on_gpu)
        for number in range(2):
            step(model, optimizer, own_ids(number))
            if fleet.worker_index() == number:
                results.append([model.eval()(own_ids(7)).detach(), model.plain.all_rows()])
                model.train()
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-6)


@scenario
def a_run_resumes():
    def train(folder, steps):
        model, optimizer = build(on_gpu=True)
        run = fleet.Run(folder, model, optimizer, checkpoint_every=1)
        for ids in run.batches(map(own_ids, range(3))):
            if run.step == steps:
                break
            step(model, optimizer, ids)
        run.close()
        return model.state_dict()

    train("broken", 2)
    torch.testing.assert_close(train("broken", 3), train("whole", 3), rtol=0, atol=0)


@scenario
def a_job(path):
    fleet.init()
    losses = []
    for out, more in ((Path("gpu"), []), (Path("host"), ["table.gpu_memory=0"])):
        settings = ["train.epochs=1", "train.batch_size=320", f"train.device={DEVICE}", *more]
        training.train(jobfile.read(Path(path), settings), out)
        losses.append(json.loads((out / "metrics.json").read_text())["test"]["logloss"])
    assert abs(losses[0] - losses[1]) < 1e-5


def one_worker_looks_up_more():
    model, optimizer = build(on_gpu=True)
    if fleet.is_first_worker():
        model.plain(own_ids(0))
    step(model, optimizer, own_ids(0))
