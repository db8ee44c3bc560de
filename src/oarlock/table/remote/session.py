"""One job's tables on one server, and the requests that act on them.

Every request is checked in full before anything changes or a kernel sees it.
"""

import dataclasses
from collections.abc import Collection
from typing import Any, cast, get_args

import numpy as np
from numpy.typing import NDArray

from oarlock.errors import ConfigError
from oarlock.table import columns, eviction
from oarlock.table.columns import Columns
from oarlock.table.hashing import BUCKETS
from oarlock.table.rows import MAX_ROWS
from oarlock.table.shard import Missing, Shard, Sizes
from oarlock.table.spec import TableSpec
from oarlock.transport.wire import MAX_BYTES, BadMessage, Message

_MAX_STEP = 1 << 32


@dataclasses.dataclass
class _Push:
    table: str
    step: int
    lr: float
    update: Columns


class Session:
    """Not thread-safe. `READS` may be repeated freely; each of `WRITES` must be run once."""

    READS = ("pull", "read", "export", "sizes", "idle_lengths", "histogram", "squares", "drop")
    WRITES = ("declare", "push", "write", "reset", "shrink", "evict", "sweep", "dense")

    def __init__(self, workers: int, lockstep: bool) -> None:
        self._lockstep = lockstep
        self._shards: dict[str, Shard] = {}
        self._dense: dict[str, NDArray[Any]] = {}
        # How many steps each worker has pushed. In lockstep a push is held until every worker's has come.
        self.pushed = [0] * workers
        self._held: dict[int, list[_Push]] = {}
        # A step that has been summed, and waits for its norm to be taken and its scale to come.
        self._staged: list[_Push] = []
        # The workers that have let go of each table or dense vector.
        self._dropped: dict[str, set[int]] = {}

    def declare(self, request: Message) -> Message:
        key, spec = request.field("table", str), TableSpec.from_json(request.field("spec", dict))
        if key not in self._shards:
            self._shards[key] = Shard(spec)
        elif (known := self._shards[key].spec) != spec:
            raise ConfigError(
                f"workers describe one table in two ways, {known} and {spec}; build the same model on all"
            )
        return Message()

    def drop(self, request: Message) -> Message:
        """Free a table or a dense vector, once every worker has asked."""
        key = request.field("table", str)
        self._dropped.setdefault(key, set()).add(request.number("worker", len(self.pushed)))
        if len(self._dropped[key]) == len(self.pushed):
            del self._dropped[key]
            self._shards.pop(key, None)
            self._dense.pop(key, None)
        return Message()

    def pull(self, request: Message) -> Message:
        shard, missing = self._shard(request), request.field("missing", str)
        if missing not in get_args(Missing):
            raise BadMessage(f"{missing!r} is not a way to treat missing ids")
        ids = _checked(shard, request.arrays, ["ids"])["ids"]
        with_state = request.field("with_state", bool)
        _check_reply(len(ids), shard.spec.dim + with_state * shard.spec.state_width)
        return Message({}, shard.pull(ids, cast(Missing, missing), with_state=with_state))

    def push(self, request: Message) -> Message:
        worker, steps, pushes = request.number("worker", len(self.pushed)), request.number("steps", _MAX_STEP), []
        for index, fields in enumerate(request.field("tables", list)):
            entry = Message(fields if isinstance(fields, dict) else {})
            shard, prefix = self._shard(entry), f"{index}/"
            update = {name[len(prefix) :]: array for name, array in request.arrays.items() if name.startswith(prefix)}
            kind = "gradient" if self._lockstep or "gradient" in update else "difference"
            counted = ("shows", "clicks") if shard.spec.counts_clicks else ()
            _checked(shard, update, ["ids", "counts", kind, *counted], finite=True)
            if len(update["ids"]) and not 0 < update["counts"].min() <= update["counts"].max() < 2**40:
                raise BadMessage("an id's count of occurrences is out of range")
            pushes.append(_Push(fields["table"], entry.number("step", _MAX_STEP), _real(entry, "lr"), update))
        scale = None if request.fields.get("scale") is None else _real(request, "scale")
        if self._lockstep:
            self._hold(worker, pushes, scale)
        else:
            for push in pushes:
                self._shards[push.table].apply(
                    columns.scaled(push.update, 1.0 if scale is None else scale), push.step, push.lr
                )
        self.pushed[worker] += steps
        return self.sizes(request)

    def _hold(self, worker: int, pushes: list[_Push], scale: float | None) -> None:
        """A push without a scale is staged. The next brings the scale, and no tables."""
        if worker in self._held:
            raise BadMessage(f"worker {worker} has already pushed this step")
        for other, theirs in self._held.items():
            if [(push.table, push.step) for push in theirs] != [(push.table, push.step) for push in pushes]:
                raise ConfigError(
                    f"workers {other} and {worker} step different tables; all must call the same optimizer"
                )
        self._held[worker] = pushes
        if len(self._held) == len(self.pushed):
            held, self._held = self._held, {}
            # Summing in the workers' order, not in order of arrival, makes a run repeatable.
            for same in zip(*(held[index] for index in sorted(held)), strict=True):
                self._staged.append(dataclasses.replace(same[0], update=columns.merge([push.update for push in same])))
            if scale is not None:
                staged, self._staged = self._staged, []
                for push in staged:
                    self._shards[push.table].apply(columns.scaled(push.update, scale), push.step, push.lr)

    def squares(self, _: Message) -> Message:
        return Message({"squares": sum((columns.squares(push.update) for push in self._staged), 0.0)})

    def sizes(self, _: Message) -> Message:
        sizes = {name: list(shard.sizes()) for name, shard in self._shards.items()}
        return Message({"sizes": sizes, "slowest": min(self.pushed)})

    def read(self, request: Message) -> Message:
        shard = self._shard(request)
        ids = _checked(shard, request.arrays, ["ids"])["ids"]
        _check_reply(len(ids), shard.spec.dim + shard.spec.state_width)
        return Message({}, shard.read(ids, _names(request)))

    def export(self, request: Message) -> Message:
        shard, start, stop = self._shard(request), request.number("start", BUCKETS), request.number("stop", BUCKETS + 1)
        if stop <= start:
            raise BadMessage("the range of buckets is empty")
        waiting = request.fields.get("columns") == list(columns.WAITING)
        share = (shard.waiting if waiting else shard.rows).count * (stop - start) // BUCKETS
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
        decay, min_score = _real(request, "decay", 1), _real(request, "min_score")
        return Message({"dropped": self._shard(request).shrink(decay, min_score, max_idle)})

    def sweep(self, request: Message) -> Message:
        self._shard(request).waiting.sweep()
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
            self._dense[name] += array
        else:
            raise BadMessage(f"there is no dense vector {name!r} of length {len(array)}")
        return Message({}, {"value": self._dense[name].copy()})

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
