"""The embedding layer."""

import contextlib
import contextvars
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Self, cast, get_args

import numpy as np
import torch
from torch.nn.parallel import DistributedDataParallel

from oarlock.data.slots import Slots
from oarlock.errors import ConfigError
from oarlock.nn import capture, context, fetching, plan, stepping
from oarlock.nn.backing import Backing
from oarlock.nn.fetching import Lists, Source
from oarlock.nn.handle import Handle
from oarlock.nn.lookup import Lookup, blank
from oarlock.nn.pooling import Pooling
from oarlock.table import columns
from oarlock.table.hashing import frozen
from oarlock.table.options import Entry, RowAdagrad, SparseOptimizer, check_bytes, check_number, check_whole
from oarlock.table.spec import TableSpec

_OWNER = "SparseEmbedding"
_tables_left_out = contextvars.ContextVar("tables_left_out", default=False)


class SparseEmbedding(torch.nn.Module):
    """An embedding table with a row for any 64-bit id. It grows as ids come, and its optimizer runs on its shards.

    `len()` is its number of rows. In `eval()` mode it changes nothing, and an unknown id reads as zeros.
    One small parameter stands for the rows in `parameters()`, so that optimizers, clipping and freezing reach them.

    `state_dict()` holds every row with its optimizer state and counts, and `copy.deepcopy` gives an
    independent table in this process. Both gather the whole table in memory; `fleet.save` streams it.

    Args:
        dim: The width of a row.
        optimizer: `SGD`, `Adagrad`, `RowAdagrad` (the default), `Adam` or `FTRL`.
        name: The table's name in stored models. By default, its path in the model.
        seed: With the name and the id, it decides a row's first value.
        pooling: How a cell's ids are combined: "sum", "mean" or "max". An empty cell gives zeros.
            Weights multiply the rows, and a weighted mean divides by the sum of the weights.
        padding_id: An id that reads as zeros, and is never stored or counted.
        init_range: First values are uniform between this and its negative.
        entry: A `CountFilterEntry`, `ProbabilityEntry` or `ShowClickEntry`, or a list of them.
        max_rows: When a step leaves more rows than this, the lowest scores go until nine tenths remain.
        dtype: The type in which weights are kept: "float32", "bfloat16" or "float16". Steps round at random.
        gpu_memory: The most that the rows may take on a GPU, in bytes or as in "20GB". The rest stay in host memory.
        memory: The most that each shard's rows may take in memory, given in the same way. The rest are on disk.
        folder: Where those are, on the shard's host. By default `TMPDIR`, or /var/tmp.

    Examples:
        >>> schema = oarlock.Schema(sparse=["user", "item", "tags"], list_separator="|")
        >>> batch = oarlock.QueueDataset("ten_rows.csv", schema).head(4)
        >>> embed = oarlock.SparseEmbedding(16, optimizer=oarlock.RowAdagrad(lr=0.02), pooling="mean")
        >>> embed(batch.sparse).shape
        torch.Size([4, 3, 16])
        >>> embed(batch.sparse["tags"]).shape
        torch.Size([4, 16])
        >>> embed(batch.sparse[["user", "item"]]).shape
        torch.Size([4, 2, 16])
        >>> embed(torch.tensor([[7, -1]])).shape  # -1 has the bits of 2^64 - 1
        torch.Size([1, 2, 16])
        >>> vectors, mask = embed.sequence(batch.sparse["tags"], max_len=50)
        >>> vectors.shape, mask.sum(1)
        (torch.Size([4, 50, 16]), tensor([2, 0, 1, 3]))
    """

    def __init__(
        self,
        dim: int,
        *,
        optimizer: SparseOptimizer | None = None,
        name: str | None = None,
        seed: int = 0,
        pooling: Pooling = "sum",
        padding_id: int | None = None,
        init_range: float = 0.01,
        entry: Entry | Sequence[Entry] | None = None,
        max_rows: int | None = None,
        dtype: str | torch.dtype = "float32",
        gpu_memory: int | str | None = None,
        memory: int | str | None = None,
        folder: str | os.PathLike[str] | None = None,
    ) -> None:
        super().__init__()
        if padding_id is not None:
            padding_id = check_whole(_OWNER, "padding_id", padding_id, -(2**63), 2**64 - 1) % 2**64
        entry = () if entry is None else entry
        entries = tuple(entry) if isinstance(entry, list | tuple) else (cast(Entry, entry),)
        rule = RowAdagrad() if optimizer is None else optimizer
        own_name = "embedding" if name is None else name
        bound = None if memory is None else check_bytes(_OWNER, "memory", memory)
        folder = os.fspath(folder) if isinstance(folder, os.PathLike) else folder
        spec = TableSpec(own_name, dim, rule, seed, init_range, entries, max_rows, str(dtype), bound, folder)
        self.dim = spec.dim
        self.pooling = _checked(pooling)
        self.padding_id = padding_id
        self._given_name = name
        gpu_bytes = None if gpu_memory is None else check_bytes(_OWNER, "gpu_memory", gpu_memory)
        self._backing = Backing(spec, gpu_bytes=gpu_bytes)
        # Results take its device and type, which follow `model.to(...)`.
        self.handle = Handle()
        stepping.watch(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        stepping.watch(self)

    @property
    def name(self) -> str:
        """The table's name in stored models."""
        return self._backing.spec.name

    def __len__(self) -> int:
        self._backing.engine.flush()
        return self._backing.table.sizes().rows

    def __bool__(self) -> bool:
        return True  # Code that tests a module for truth does not mean its length.

    def extra_repr(self) -> str:
        return f"{self.dim}, name={self.name!r}, optimizer={self._backing.spec.optimizer}, pooling={self.pooling!r}"

    @context.never_compiled
    def forward(
        self,
        ids: Slots | torch.Tensor,
        *,
        pooling: Pooling | None = None,
        clicks: torch.Tensor | None = None,
        shows: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """Look up slots, giving `[rows, slots, dim]` (`[rows, dim]` for one), or an int64 tensor, giving `[..., dim]`.

        `pooling` replaces the table's own for this call.
        With a `ShowClickEntry`, `clicks` and `shows` give a number for each row, by default 0 and 1.
        """
        if isinstance(ids, Slots):
            _refuse_learned_weights(ids)
            return self._look_up(ids, ids._shape, self.pooling if pooling is None else _checked(pooling), clicks, shows)
        if not isinstance(ids, torch.Tensor):
            raise ConfigError(f"{_OWNER} looks up batch.sparse or an int64 tensor, not a {type(ids).__name__}")
        return self._look_up(ids, ids.shape, "sum", clicks, shows)

    @context.never_compiled
    def sequence(
        self,
        slot: Slots,
        max_len: int | None = None,
        *,
        clicks: torch.Tensor | None = None,
        shows: torch.Tensor | None = None,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Look up one slot without pooling. Returns `[rows, length, dim]` and a `[rows, length]` mask of real ids.

        Each row keeps its last `max_len` ids, in order, from position 0. `length` is `max_len` if that is
        given, so that it does not depend on which rows a worker has, and otherwise the longest row's.
        """
        if not isinstance(slot, Slots) or len(slot.names) != 1:
            raise ConfigError('sequence() takes one slot, such as batch.sparse["history"]')
        if capture.is_capturing():
            raise capture.refusal(self.name, "sequence() works on the host")
        _refuse_learned_weights(slot)
        ids, offsets, factors = plan.checked(slot)
        real = np.flatnonzero(ids != np.uint64(self.padding_id)) if self.padding_id is not None else np.arange(len(ids))
        ends = np.searchsorted(real, offsets)
        lengths = np.diff(ends)
        length = int(lengths.max(initial=1)) if max_len is None else check_whole("sequence", "max_len", max_len, 1)
        lengths = np.minimum(lengths, length)
        mask = np.arange(length) < lengths[:, None]
        kept = real[((ends[1:] - lengths)[:, None] + np.arange(length))[mask]]
        # Each position becomes a cell of one id or none, which a sum leaves as it is.
        cells = np.concatenate([[0], np.cumsum(mask)])
        wanted = Lists(frozen(ids[kept]), cells, factors[kept] if len(factors) else factors)
        vectors = self._look_up(wanted, mask.shape, "sum", clicks, shows)
        return vectors, torch.from_numpy(mask).to(vectors.device)

    def read_rows(self, ids: torch.Tensor) -> torch.Tensor:
        """The rows of these ids, `[..., dim]`, with zeros for an id that has none. Any one worker may call it."""
        ids = torch.as_tensor(ids)
        return torch.from_numpy(self._backing.read(plan.as_ids(ids))).view(*ids.shape, self.dim)

    def write_rows(self, ids: torch.Tensor, weights: torch.Tensor) -> None:
        """Set rows, whatever the entry rules say. Optimizer state is kept, and a new row counts as shown once.

        Every worker calls this, and worker 0's arguments are used.
        """
        ids = torch.as_tensor(ids)
        weights = torch.as_tensor(weights).detach().to("cpu", torch.float32)
        if weights.shape != (*ids.shape, self.dim) or not weights.isfinite().all():
            raise ConfigError(
                f"weights must be finite and of shape {[*ids.shape, self.dim]}; got {list(weights.shape)}"
            )
        rows = {"ids": plan.as_ids(ids), "weight": weights.reshape(-1, self.dim).numpy()}
        if self.padding_id is not None:
            rows = columns.take(rows, np.flatnonzero(rows["ids"] != np.uint64(self.padding_id)))
        table = self._backing.table

        def write() -> None:
            table.write(rows)
            table.evict(table.sizes())

        self._backing.change(write, "write_rows")

    def all_rows(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Every id, as int64 in rising order, and its row. Any one worker may call it."""
        rows = self._backing.gather(columns.MODEL)
        ids, order = torch.from_numpy(rows["ids"].view(np.int64)).sort()
        return ids, torch.from_numpy(rows["weight"])[order]

    def shrink(self, *, decay: float = 0.98, min_score: float = 0.05, max_idle: int | None = None) -> int:
        """Multiply shows and clicks by `decay`, and drop rows. Returns how many went. Every worker calls this.

        A row goes if it then scores under `min_score`, or if none of the last `max_idle` steps touched it.
        By default, an id that was shown once goes at the 35th shrink.
        """
        decay = check_number("shrink", "decay", decay, 0, 1)
        min_score = check_number("shrink", "min_score", min_score)
        max_idle = None if max_idle is None else check_whole("shrink", "max_idle", max_idle, 1)
        return self._backing.change(lambda: self._backing.table.shrink(decay, min_score, max_idle), "shrink")

    def _look_up(
        self,
        source: Source,
        shape: Sequence[int],
        how: Pooling,
        clicks: torch.Tensor | None,
        shows: torch.Tensor | None,
    ) -> torch.Tensor:
        handle = self.handle
        training = self.training and handle.requires_grad
        self._check_caller(training=training)
        if torch.is_grad_enabled():
            handle.read_in_eval = not self.training
        if context.on_blank_rows():
            fetching.fetch_nothing(self._backing, training=training)
            zeros = blank(self._backing, handle, (*shape, self.dim))
            return zeros if training else zeros.detach()
        self._follow_model()
        old_gradients = []
        if capture.is_capturing():
            fetching.check_capture(self._backing, handle, source, training=training)
            if training and torch.is_grad_enabled():
                old_gradients = capture.old_gradients(self.name, handle)
        per_cell = self._per_cell(shape, clicks, shows)
        fetched = fetching.fetch(self._backing, source, self.padding_id, how, training=training)
        tally = fetched.tally() | {name: fetched.totals(values) for name, values in per_cell.items() if training}
        lookup = Lookup(self._backing, handle, fetched, (*shape, self.dim), tally, old_gradients)
        return (lookup.tracked() if training else lookup.forward()).to(handle.device, handle.dtype)

    def _check_caller(self, *, training: bool) -> None:
        if torch.jit.is_tracing():  # type: ignore[attr-defined, no-untyped-call]
            raise ConfigError(
                f"table {self.name!r} cannot be traced, since the trace would hold this batch's rows as constants. "
                "Trace the dense layers alone, or score with oarlock.Predictor"
            )
        if training and DistributedDataParallel._active_ddp_module is not None:
            raise ConfigError(
                f"DistributedDataParallel cannot share table {self.name!r} between processes. "
                "Use fleet.distributed_model and fleet.distributed_optimizer in its place"
            )
        self.handle.refuse_writes(self.name)

    def _per_cell(
        self, shape: Sequence[int], clicks: torch.Tensor | None, shows: torch.Tensor | None
    ) -> dict[str, torch.Tensor]:
        """The shows and clicks of each cell, if the table counts them."""
        if not self._backing.spec.counts_clicks:
            if clicks is not None or shows is not None:
                raise ConfigError(f"table {self.name!r} counts no clicks; give it entry=oarlock.ShowClickEntry()")
            return {}
        per_cell = {}
        for name, given, default in (("shows", shows, 1.0), ("clicks", clicks, 0.0)):
            values = torch.tensor(default) if given is None or not self.training else given.detach()
            if values.shape != tuple(shape[: values.ndim]) or not (values.isfinite() & (values >= 0)).all():
                raise ConfigError(f"{name} must hold a number, 0 or more, for each of the batch's {shape[0]} rows")
            by_row = values.float().view(*values.shape, *[1] * (len(shape) - values.ndim))
            per_cell[name] = by_row.expand(shape).reshape(-1).contiguous()
        return per_cell

    def _follow_model(self) -> None:
        if self._backing.follow(self.handle.device):
            self.handle.grad = None
            self.handle.clear_gradient()

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        if not isinstance(self.handle, Handle):  # Torch makes a plain parameter on the way to or from "meta".
            self.handle = Handle(torch.zeros_like(self.handle), self.handle.requires_grad)
            stepping.watch(self)
        self._follow_model()
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        self.handle.refuse_writes(self.name)
        if not _tables_left_out.get():
            for name, array in self._backing.snapshot().items():
                destination[prefix + name] = torch.from_numpy(array.view(_SIGNED.get(array.dtype.type, array.dtype)))
            if not self.handle.is_meta and not torch.is_inference_mode_enabled():
                destination[prefix + "weight"] = self.handle.watched(destination[prefix + "weight"])

    def _load_from_state_dict(
        self,
        state_dict: Mapping[str, Any],
        prefix: str,
        local_metadata: object,
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        self.handle.forget_writes()
        if _tables_left_out.get():
            return
        keys = {prefix + name: name for name in self._backing.snapshot_names()}
        unexpected_keys += [key for key in state_dict if key.startswith(prefix) and key not in keys]
        if absent := [key for key in keys if key not in state_dict]:
            missing_keys += absent
            return
        arrays = {name: state_dict[key].cpu().numpy() for key, name in keys.items()}
        snapshot = {name: array.view(_UNSIGNED.get(array.dtype.type, array.dtype)) for name, array in arrays.items()}
        if problem := self._backing.restore(snapshot):
            error_msgs.append(f"the rows for table {self.name!r} do not fit it: {problem}")


def _refuse_learned_weights(slots: Slots) -> None:
    if slots.weights is not None and slots.weights.requires_grad and torch.is_grad_enabled():
        raise ConfigError(
            "a lookup gives the weights of ids no gradient. Detach them, or to learn them, look up the ids "
            "without weights, as a tensor or with sequence(), and multiply the rows yourself"
        )


def _checked(pooling: Pooling) -> Pooling:
    if pooling not in get_args(Pooling):
        raise ConfigError(f"{_OWNER}: pooling is {pooling!r}; it must be 'sum', 'mean' or 'max'")
    return pooling


# Torch's unsigned types support few operations, so a state dict has the same bits as signed ones.
_SIGNED: dict[type, type] = {np.uint64: np.int64, np.uint32: np.int32}
_UNSIGNED = {signed: unsigned for unsigned, signed in _SIGNED.items()}


@contextlib.contextmanager
def tables_left_out() -> Iterator[None]:
    """Within this, state dicts hold only what is dense."""
    token = _tables_left_out.set(True)
    try:
        yield
    finally:
        _tables_left_out.reset(token)


def tables_of(model: torch.nn.Module) -> dict[str, SparseEmbedding]:
    """A model's tables, by the names that they have or would be given."""
    found: dict[str, SparseEmbedding] = {}
    for path, module in getattr(model, "_orig_mod", model).named_modules():  # torch.compile wraps a model.
        if isinstance(module, SparseEmbedding):
            if (name := module._given_name or path or module.name) in found:
                raise ConfigError(f"two tables are named {name!r}; to share rows, use one SparseEmbedding twice")
            found[name] = module
    return found
