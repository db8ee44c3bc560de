"""Starts a model from one that had other features, or another catalogue, by the names of what they share."""

from collections.abc import Iterator
from typing import Any

import torch

from oarlock.checkpoint import Reader, tree
from oarlock.data import Schema
from oarlock.errors import ConfigError
from oarlock.jobs import building
from oarlock.jobs.config import Job
from oarlock.jobs.warm_start import WarmStart
from oarlock.models.base import Model
from oarlock.nn.handle import Handle
from oarlock.parallel.exchange import trees
from oarlock.run import saving
from oarlock.run.randomness import set_random_state


def start(source: WarmStart, job: Job, model: torch.nn.Module, optimizer: torch.optim.Optimizer) -> list[str]:
    """Load the earlier run into a model and its optimizer. Every worker calls this.

    Return the names of the dense weights that start afresh, which only a user's module has.
    """
    before = source.job
    assert before is not None
    own = {name: _copy(value) for name, value in saving.gather_dense(model).items()}
    stored = trees.from_first(lambda: _read(source), "worker 0's reading of an earlier run")
    if not isinstance(model, Model):
        return saving.load_what_fits(source.path, model)
    with torch.random.fork_rng(devices=[]):
        earlier = building.build(before, building.Transforms.stored(source.record, before.to_schema()), None)
    assert isinstance(earlier, Model)
    if earlier.width != model.width:
        raise ConfigError(
            f"{source.path} holds a different model: its rows are {earlier.width} wide, not {model.width}"
        )
    mover = _Mover(source.path, earlier, before.to_schema(), model, job.to_schema())
    parameters = dict(model.named_parameters())
    for name, value in own.items():
        if not name.startswith("catalogue."):
            # A new input's weights are zeros, so that it has no effect. Its transform is the one just fitted.
            start = torch.zeros_like(value) if name in parameters and name in mover.axes else value
            own[name] = mover.moved(name, stored["dense"].get(name), start)
    saving.load_what_fits(source.path, model)
    saving.set_dense(model, own)
    if "optimizer" in stored and before.train.optimizer_name == job.train.optimizer_name:
        states = {name: stored["optimizer"]["state"].get(k) for k, name in enumerate(_dense_names(earlier))}
        state = optimizer.state_dict() | {"steps": stored["optimizer"]["steps"]}
        for k, name in enumerate(_dense_names(model)):
            if old := states.get(name):
                zeros = torch.zeros_like(own[name])
                state["state"][k] = {key: mover.moved(name, x, zeros) if key != "step" else x for key, x in old.items()}
        optimizer.load_state_dict(state)
        set_random_state(stored["random"])
    return []


def _read(source: WarmStart) -> dict[str, Any]:
    reader = Reader(source.path)
    first_worker = tree.read(reader, "workers")[0] if source.kind == "checkpoint" else {}
    return {**first_worker, "dense": tree.read(reader, "dense")}


def _copy(value: Any) -> Any:
    return value.to("cpu", copy=True) if isinstance(value, torch.Tensor) else value


def _dense_names(model: torch.nn.Module) -> Iterator[str]:
    """In the order by which an optimizer's state numbers them."""
    return (name for name, parameter in model.named_parameters() if not isinstance(parameter, Handle))


class _Mover:
    """Puts the numbers of an earlier tensor in the places that their features have now."""

    def __init__(self, path: str, earlier: Model, earlier_schema: Schema, model: Model, schema: Schema) -> None:
        self._path = path
        self._sides = (earlier, earlier_schema), (model, schema)
        self.axes = {
            f"{prefix}.{name}".lstrip("."): axes
            for prefix, module in model.named_modules()
            for name, axes in getattr(module, "feature_axes", dict)().items()
        }

    def moved(self, name: str, old: Any, new: Any) -> Any:
        """`new`, with what `old` has for it."""
        if old is None or not isinstance(new, torch.Tensor):
            return new if old is None else old
        sources = []
        places = []
        for axis, kind in enumerate(self.axes.get(name, [""] * new.ndim)):
            before, now = (_labels(kind, x.shape[axis], *side) for x, side in zip((old, new), self._sides, strict=True))
            if not kind and before != now:
                shapes = f"{list(old.shape)} there and {list(new.shape)} here"
                raise ConfigError(f"{self._path} holds a different model: {name} is {shapes}")
            known = {label: place for place, label in enumerate(before)}
            sources.append(torch.tensor([known[label] for label in now if label in known], dtype=torch.int64))
            places.append(torch.tensor([k for k, label in enumerate(now) if label in known], dtype=torch.int64))
        if not places:
            return old
        return new.index_put(torch.meshgrid(places, indexing="ij"), old[torch.meshgrid(sources, indexing="ij")])


def _labels(kind: str, size: int, model: Model, schema: Schema) -> list[object]:
    """What each place along an axis stands for."""
    raw = list[object](schema.dense_names)
    bins: dict[str, list[object]] = {
        each.axis: [(name, each.axis, k) for name, count in zip(raw, each.counts, strict=True) for k in range(count)]
        for each in model.dense.bins
    }
    dense = raw + [(schema.dense_names[k], "is missing") for k in model.dense.flagged]
    dense += [label for labels in bins.values() for label in labels]
    if kind in ("slots", "both"):
        rest = dense if kind == "both" else []
        each = (size - len(rest)) // max(len(schema.slot_names), 1)
        return [*((name, k) for name in schema.slot_names for k in range(each)), *rest]
    return {"raw": raw, "dense": dense, "": list[object](range(size)), **bins}[kind]
