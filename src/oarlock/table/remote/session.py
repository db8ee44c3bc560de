"""One job's tables on one server, and the requests that act on them.

Every request is checked in full before anything changes or a kernel sees it.
"""

from collections.abc import Collection
from typing import Any, NamedTuple, cast, get_args

import numpy as np
from numpy.typing import NDArray

from oarlock.errors import ConfigError
from oarlock.table import columns, eviction, precision
from oarlock.table.columns import Columns
from oarlock.table.hashing import BUCKETS, frozen
from oarlock.table.remote.pace import Pace
from oarlock.table.rows import MAX_ROWS
from oarlock.table.shard import Missing, Shard, Sizes
from oarlock.table.spec import TableSpec
from oarlock.table.stores.disk.shard import new_shard
from oarlock.table.stores.pushes import check_same_tables
from oarlock.transport.wire import MAX_BYTES, BadMessage, Handler, Message

_MAX_STEP = 1 << 32


class TableUpdate(NamedTuple):
    key: str
    shard: Shard
    step: int
    lr: float
    update: Columns
    worker: int = 0  # In lockstep it is everyone's.


class Session:
    """Not thread-safe. Each of `methods` takes a call and returns its reply."""

    methods = frozenset(
        ("declare", "drop", "pull", "push", "squares", "pace", "dense", "sizes", "read", "export", "write", "reset")
    ) | {"shrink", "sweep", "idle_lengths", "histogram", "evict", "read_ahead"}

    def __init__(self, workers: int, lockstep: bool, pace: Pace) -> None:
        self.workers = workers
        self._lockstep = lockstep
        self._pace = pace
        self._shards: dict[str, Shard] = {}
        self._dense: dict[str, NDArray[Any]] = {}
        # Rises whenever a call that had to wait may no longer have to. In lockstep it counts the whole pushes.
        self.progress = 0
        # In lockstep a push is held, under the first worker that it speaks for, until no worker's is missing.
        self._held: dict[int, tuple[Message, list[TableUpdate]]] = {}
        self._missing = set(range(workers))
        # A step that has been summed, and waits for its norm to be taken and its scale to come.
        self._staged: list[TableUpdate] = []
        # The workers that have let go of each table or dense vector.
        self._dropped: dict[str, set[int]] = {}

    def awaited(self, worker: int, call: Message) -> list[int]:
        """The workers whose gradients must come before this call may run."""
        after = call.field("after", int)
        if self._lockstep:
            return [] if after <= self.progress else sorted(self._missing)
        return self._pace.awaited(worker, call.number("steps", _MAX_STEP)) if "steps" in call.fields else []

    def run(self, worker: int, call: Message) -> Message:
        if (method := call.field("method", str)) not in self.methods:
            raise BadMessage(f"a batch cannot hold {method!r}")
        handler: Handler = getattr(self, method)
        return handler(Message({**call.fields, "worker": worker}, call.arrays, call.parts))

    def adopt(self, key: str, shard: Shard) -> None:
        """Serve a shard that its own worker has made, and steps."""
        self._shards[key] = shard

    def declare(self, request: Message) -> Message:
        key = request.field("table", str)
        spec = TableSpec.from_json(request.field("spec", dict))
        if key not in self._shards:
            self._shards[key] = new_shard(spec)
        elif (known := self._shards[key].spec) != spec:
            raise ConfigError(
                f"workers describe one table in two ways, {known} and {spec}; build the same model on all"
            )
        return Message()

    def drop(self, request: Message) -> Message:
        """Free a table or a dense vector, once every worker has asked."""
        key = request.field("table", str)
        self._dropped.setdefault(key, set()).add(request.field("worker", int))
        if len(self._dropped[key]) == self.workers:
            del self._dropped[key]
            self._shards.pop(key, None)
            self._dense.pop(key, None)
        return Message()

    def pull(self, request: Message) -> Message:
        shard = self._shard(request)
        missing = request.field("missing", str)
        if missing not in get_args(Missing):
            raise BadMessage(f"{missing!r} is not a way to treat missing ids")
        ids = _checked(shard, request.arrays, ["ids"])["ids"]
        with_state = request.field("with_state", bool)
        _check_reply(len(ids), shard.spec.dim + with_state * shard.spec.state_width)
        rows = shard.pull(ids, cast(Missing, missing), with_state=with_state)
        return Message({}, precision.narrowed(shard.spec.dtype, rows))

    def read_ahead(self, request: Message) -> Message:
        shard = self._shard(request)
        shard.read_ahead(_checked(shard, request.arrays, ["ids"])["ids"])
        return Message()

    def push(self, request: Message) -> Message:
        """Its parts are the tables' updates. One without a scale is staged, and the next brings the scale."""
        worker = request.field("worker", int)
        steps = request.number("steps", _MAX_STEP)
        updates = [self._checked_update(part) for part in request.parts]
        scale = None if request.fields.get("scale") is None else _real(request, "scale")
        if not self._lockstep:
            self._apply([each._replace(worker=worker) for each in updates], 1.0 if scale is None else scale)
            self._pace.advance(worker, steps)
            self.progress += 1
        elif self._hold(request, updates):
            self._take_step(scale)
        return self.sizes(request)

    def _checked_update(self, part: Message) -> TableUpdate:
        shard = self._shard(part)
        kind = "gradient" if self._lockstep or "gradient" in part.arrays else "difference"
        counted = ("shows", "clicks") if shard.spec.counts_clicks else ()
        update = _checked(shard, part.arrays, ["ids", "counts", kind, *counted], finite=True)
        if len(update["ids"]) and not 0 < update["counts"].min() <= update["counts"].max() < 2**40:
            raise BadMessage("an id's count of occurrences is out of range")
        return TableUpdate(part.fields["table"], shard, part.number("step", _MAX_STEP), _real(part, "lr"), update)

    def _hold(self, push: Message, updates: list[TableUpdate]) -> bool:
        """Keep a push for the others to join, and say whether it was the last."""
        workers = push.field("workers", list) if "workers" in push.fields else [push.fields["worker"]]
        if not workers or not all(type(worker) is int and worker in self._missing for worker in workers):
            raise BadMessage(f"workers {workers} are not among those who have yet to push this step")
        if self._held:
            other = next(iter(self._held))
            check_same_tables({other: self._held[other][0], workers[0]: push})
        self._held[workers[0]] = (push, updates)
        self._missing.difference_update(workers)
        return not self._missing

    def _take_step(self, scale: float | None) -> None:
        # Summing in the workers' order, not in order of arrival, makes a run repeatable.
        for same in zip(*(self._held[worker][1] for worker in sorted(self._held)), strict=True):
            self._staged.append(same[0]._replace(update=columns.merge([each.update for each in same])))
        if scale is not None:
            self._apply(self._staged, scale)
            self._staged = []
        self._held = {}
        self._missing = set(range(self.workers))
        self.progress += 1

    def _apply(self, updates: list[TableUpdate], scale: float) -> None:
        for _, shard, step, lr, update, worker in updates:
            shard.apply(columns.scaled(update, scale), step, lr, worker=worker)

    def squares(self, _: Message) -> Message:
        return Message({"squares": sum((columns.squares(each.update) for each in self._staged), 0.0)})

    def pace(self, request: Message) -> Message:
        change = self._pace.pause if request.field("paused", bool) else self._pace.restart
        change(request.field("worker", int))
        self.progress += not self._lockstep
        return Message()

    def sizes(self, _: Message) -> Message:
        sizes = {name: list(shard.sizes()) for name, shard in self._shards.items()}
        disk = {name: use for name, shard in self._shards.items() if (use := shard.disk_use())}
        shortages = [shard.shortage for shard in self._shards.values() if shard.shortage]
        return Message({"sizes": sizes, "disk": disk, "shortages": shortages})

    def read(self, request: Message) -> Message:
        shard = self._shard(request)
        ids = _checked(shard, request.arrays, ["ids"])["ids"]
        _check_reply(len(ids), shard.spec.dim + shard.spec.state_width)
        return Message({}, shard.read(ids, _names(request)))

    def export(self, request: Message) -> Message:
        shard = self._shard(request)
        start = request.number("start", BUCKETS)
        stop = request.number("stop", BUCKETS + 1)
        if stop <= start:
            raise BadMessage("the range of buckets is empty")
        waiting = request.fields.get("columns") == list(columns.WAITING)
        share = (shard.sizes().waiting if waiting else shard.sizes().rows) * (stop - start) // BUCKETS
        _check_reply(share, 0 if waiting else shard.spec.dim + shard.spec.state_width)
        return Message({}, shard.export(start, stop, columns.WAITING if waiting else _names(request)))

    def write(self, request: Message) -> Message:
        shard = self._shard(request)
        if problem := columns.problem_to_write(shard.spec, request.arrays):
            raise BadMessage(f"table {shard.spec.name!r}: {problem}")
        shard.write(request.arrays)
        return Message()

    def reset(self, request: Message) -> Message:
        rows = request.number("rows", MAX_ROWS)
        waiting = request.number("waiting", MAX_ROWS)
        self._shard(request).reset(Sizes(rows, waiting, request.number("step", _MAX_STEP)))
        return Message()

    def shrink(self, request: Message) -> Message:
        max_idle = None if request.fields.get("max_idle") is None else request.number("max_idle", 2**63)
        decay = _real(request, "decay", 1)
        min_score = _real(request, "min_score")
        return Message({"dropped": self._shard(request).shrink(decay, min_score, max_idle)})

    def sweep(self, request: Message) -> Message:
        self._shard(request).sweep()
        return Message()

    def idle_lengths(self, request: Message) -> Message:
        return Message({}, {"counts": self._shard(request).idle_lengths(request.number("now", _MAX_STEP))})

    def histogram(self, request: Message) -> Message:
        counts = self._shard(request).histogram(_cutoff(request, eviction.DIGITS - 1))
        digits = np.flatnonzero(counts)
        return Message({}, {"digits": digits, "counts": counts[digits]})

    def evict(self, request: Message) -> Message:
        return Message({"dropped": self._shard(request).evict(_cutoff(request, eviction.DIGITS))})

    def dense(self, request: Message) -> Message:
        """Set this server's piece of a dense vector, or add a difference to it. The reply is its value."""
        name = request.field("name", str)
        if list(request.arrays) not in (["value"], ["difference"]):
            raise BadMessage("a dense request has one array: a value or a difference")
        (array,) = request.arrays.values()
        if array.ndim != 1 or array.dtype.kind != "f" or not columns.all_below(array):
            raise BadMessage("a dense array must be a vector of finite floats")
        if "value" in request.arrays:
            self._dense[name] = array.copy()
        elif name in self._dense and self._dense[name].shape == array.shape:
            # Never in place, since an earlier value may still be on its way to a worker.
            self._dense[name] = np.add(self._dense[name], array, dtype=self._dense[name].dtype)
        else:
            raise BadMessage(f"there is no dense vector {name!r} of length {len(array)}")
        return Message({}, {"value": frozen(self._dense[name])})

    def _shard(self, request: Message) -> Shard:
        if (name := request.field("table", str)) not in self._shards:
            raise BadMessage(f"no table {name!r} has been declared")
        return self._shards[name]


def _checked(shard: Shard, arrays: Columns, required: Collection[str], finite: bool = False) -> Columns:
    if problem := columns.problem(shard.spec, arrays, required):
        raise BadMessage(f"table {shard.spec.name!r}: {problem}")
    for name, array in arrays.items():
        if finite and array.dtype.kind == "f" and not columns.all_below(array):
            raise BadMessage(f"table {shard.spec.name!r}: column {name!r} holds NaN or infinity")
    return arrays


def _check_reply(rows: int, width: int) -> None:
    if rows * (4 * width + 20) > MAX_BYTES:
        raise BadMessage(f"{rows} rows would make a reply of over 1 GiB; use smaller batches or more servers")


def _names(request: Message) -> list[str]:
    names = request.field("columns", list)
    if len(names) > len(columns.FULL) or not all(name in columns.FULL for name in names):
        raise BadMessage(f"the columns are {', '.join(columns.FULL)}")
    return names


def _real(request: Message, name: str, high: float = 3e38) -> float:
    if not 0 <= (value := request.field(name, float)) <= high:
        raise BadMessage(f"field {name!r} is {value}, outside 0 to {high:g}")
    return value


def _cutoff(request: Message, most: int) -> eviction.Cutoff:
    digits = request.field("digits", list)
    if len(digits) > most or not all(type(digit) is int and 0 <= digit < eviction.BASE for digit in digits):
        raise BadMessage("the digits of a threshold are malformed")
    return eviction.Cutoff(request.number("now", _MAX_STEP), max(request.number("half_life", 2**40), 1), digits)
