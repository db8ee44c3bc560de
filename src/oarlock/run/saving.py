"""Saving and loading models. Worker 0 does the reading and writing, so hosts need no shared disk."""

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar

import numpy as np
import torch

from oarlock.checkpoint import Reader, Writer, tree
from oarlock.checkpoint.chain import Chain, Identity, write_delta
from oarlock.data.names import listed
from oarlock.errors import ConfigError, StoreError
from oarlock.log import logger
from oarlock.nn.embedding import SparseEmbedding, tables_left_out, tables_of
from oarlock.nn.engine import Engine
from oarlock.parallel import inputs
from oarlock.parallel.exchange import sharding, trees
from oarlock.parallel.model import replica_of
from oarlock.run import table_parts
from oarlock.runtime import comm
from oarlock.table import columns, eviction, penalty, precision
from oarlock.table.api import Table
from oarlock.table.options import ShowClickEntry, check_number
from oarlock.table.shard import Sizes
from oarlock.table.stores.local import LocalGroup

M = TypeVar("M", bound=torch.nn.Module)
T = TypeVar("T")

# Given a path and a function that writes it, the newest `Run` decides whether to call that.
Guard = Callable[[str, Callable[[], None]], None]
_guards: list[Guard] = [lambda _, write: write()]


def save(
    path: str | os.PathLike[str],
    model: torch.nn.Module,
    *,
    parent: str | os.PathLike[str] | None = None,
    min_score: float | None = None,
    meta: Mapping[str, Any] | None = None,
) -> None:
    """Store a model's dense weights and table rows in the folder `path`. Every worker calls this.

    A model that is already there is replaced in one step. The result does not depend on the cluster's shape.

    Args:
        parent: An earlier base or delta. Only the rows that have changed or gone since then are written.
        min_score: Leave out the rows that score less, as `shrink` counts. The model itself keeps them.
        meta: JSON of your own, which `oarlock inspect` shows. NaN becomes null. A delta's is added to its parent's.

    Examples:
        >>> model = fleet.distributed_model(oarlock.SparseEmbedding(8))
        >>> fleet.save("exports/00", model)  # a base
        >>> model.write_rows(torch.tensor([7]), torch.ones(1, 8))
        >>> fleet.save("exports/01", model, parent="exports/00")  # a delta
        >>> len(fleet.load("exports/01", oarlock.SparseEmbedding(8)))
        1
    """
    _check_order("fleet.save", path)
    min_score = None if min_score is None else check_number("fleet.save", "min_score", min_score)
    settle(model, "fleet.save")
    dense = gather_dense(model)

    def write() -> None:
        chain = None if parent is None else Chain(parent)
        with Writer.open(path, "model", meta) as writer:
            if chain is not None:
                chain.extend(writer)
                check_fit(chain.head, model)
            _write_export(writer, model, dense, chain, min_score)

    comm.lead(lambda: _guards[-1](os.fspath(path), write), "fleet.save")


def load(path: str | os.PathLike[str], model: M, *, strict: bool = True) -> M:
    """Replace `model`'s dense weights and table rows by stored ones, and return it.

    `path` is a model, a checkpoint, or a delta, which is read with its whole chain. What `oarlock import-paddle`
    wrote replaces its one table and nothing else. For a distributed model every worker calls this. Any other
    model is loaded by the calling process alone.

    Args:
        strict: With False, take the weights and tables whose names and shapes fit, and log which others stay as
            they are.

    Examples:
        >>> model = fleet.distributed_model(torch.nn.Linear(3, 1))
        >>> fleet.save("model", model)  # every worker calls it; worker 0 writes
        >>> again = fleet.load("model", torch.nn.Linear(3, 1))  # works in one plain process
        >>> torch.equal(again.weight, model.weight)
        True
    """
    _check_order("fleet.load", path)
    if strict:
        _load(path, model, strict=True)
    elif (left := load_what_fits(path, model)) and (comm.index() == 0 or replica_of(model) is None):
        logger.warning("%s has nothing that fits %s, left as before", os.fspath(path), listed(left))
    return model


def load_what_fits(path: str | os.PathLike[str], model: torch.nn.Module) -> list[str]:
    """Load the weights and tables whose names and shapes fit, and return the names of the model's others."""
    return _load(path, model, strict=False)


def _load(path: str | os.PathLike[str], model: torch.nn.Module, *, strict: bool) -> list[str]:
    def read() -> Any:
        chain = Chain(path)
        stored = chain.head.manifest
        tables = tables_of(model)
        dense = None
        left = []
        if stored.kind == "tables":
            tables = _imported_tables(chain.head, model)
        elif strict:
            dense = check_fit(chain.head, model)
        else:
            dense = tree.read(chain.head, "dense")
            shapes = _stored_shapes(chain.head, dense)
            wanted = _own_shapes(model)
            left = [name for name, shape in wanted.items() if shapes.get(name) != shape]
            if len(left) == len(wanted):  # Nothing fits, so raise an error that says why.
                check_fit(chain.head, model)
            dense = {name: value for name, value in dense.items() if name in wanted and name not in left}
            tables = {name: table for name, table in tables.items() if f"table {name!r}" not in left}
        chain.verify(comm.still_leading)  # A damaged file must not cost the rows that the model has now.
        for name, module in tables.items():
            _read_table(chain.head, name, module._backing.table, chain.rows(name))
        inputs.restore(model, stored.inputs)
        return dense, left

    if replica_of(model) is None:
        _name_tables(model)
        dense, left = read()
    else:
        settle(model, "fleet.load")
        dense, left = trees.from_first(read, "fleet.load")
    set_dense(model, dense)
    return list(left)


def _check_order(what: str, path: object) -> None:
    if isinstance(path, torch.nn.Module | Mapping):  # As `torch.save` takes them.
        raise ConfigError(f"the folder comes first, and then the module itself: {what}(path, model)")


@contextlib.contextmanager
def guarded_by(guard: Guard) -> Iterator[None]:
    _guards.append(guard)
    try:
        yield
    finally:
        _guards.remove(guard)


def settle(model: torch.nn.Module, what: str) -> None:
    """Wait until every worker has stopped, and all that it has trained is on the shards."""
    if (replica := replica_of(model)) is not None:
        replica.settle()
    comm.barrier(what)


def gather_dense(model: torch.nn.Module) -> Any:
    """The dense state, whole. Every worker calls this, since each may hold a part."""
    if (replica := replica_of(model)) is not None:
        replica.check_drift()
    return sharding.whole(own_dense(model))


def _write_export(
    writer: Writer, model: torch.nn.Module, dense: object, parent: Chain | None, min_score: float | None
) -> None:
    identity = Identity()
    tree.write(writer, "dense", dense)
    writer.manifest.inputs = inputs.of(model) or (None if parent is None else parent.head.manifest.inputs)
    for index, (name, module) in enumerate(tables_of(model).items()):
        table = module._backing.table
        stored = table_parts.describe(name, table)
        writer.manifest.tables[name] = stored
        rows = identity.watch(name, _served_rows(table, min_score))
        if parent is None:
            pieces = (precision.narrowed(stored.dtype, piece) for piece in rows)
            stored.parts, stored.rows = writer.add_pieces(f"table{index}", pieces)
        else:
            before = _with_keepalive(parent.rows(name))
            write_delta(writer, f"table{index}", stored, before, rows, columns.PIECE_BYTES)
    identity.seal(writer)


def _served_rows(table: Table, min_score: float | None) -> Iterator[columns.Columns]:
    if not min_score:
        yield from _with_keepalive(table.export(columns.MODEL))
        return
    rule = table.spec.entry(ShowClickEntry) or ShowClickEntry()
    for piece in _with_keepalive(table.export((*columns.MODEL, "shows", "clicks"))):
        scores = eviction.score(piece.pop("shows"), piece.pop("clicks"), rule.show_weight, rule.click_weight)
        if len(chosen := np.flatnonzero(scores >= np.float32(min_score))):
            yield columns.take(piece, chosen)


def check_fit(reader: Reader, model: torch.nn.Module) -> dict[str, Any]:
    """Return the stored dense weights, after making sure that the stored model has this one's shape."""
    dense: dict[str, Any] = tree.read(reader, "dense")
    stored = _stored_shapes(reader, dense)
    wanted = _own_shapes(model)
    differences = [
        f"{name} is {stored.get(name, 'absent')} there and {wanted.get(name, 'absent')} here"
        for name in stored | wanted
        if stored.get(name) != wanted.get(name)
    ]
    if differences:
        more = f", and {len(differences) - 5} more" if len(differences) > 5 else ""
        raise ConfigError(f"{reader.path} holds a different model: {'; '.join(differences[:5])}{more}")
    return dense


def _stored_shapes(reader: Reader, dense: Mapping[str, Any]) -> dict[str, Any]:
    return _shapes(dense) | {f"table {name!r}": [table.spec["dim"]] for name, table in reader.manifest.tables.items()}


def _own_shapes(model: torch.nn.Module) -> dict[str, Any]:
    return _shapes(own_dense(model)) | {f"table {name!r}": [table.dim] for name, table in tables_of(model).items()}


def _imported_tables(reader: Reader, model: torch.nn.Module) -> dict[str, SparseEmbedding]:
    """The modules that a folder of nothing but tables is for. A model with one table may call it anything."""
    stored = reader.manifest.tables
    own = tables_of(model)
    if len(stored) == len(own) == 1:
        own = dict(zip(stored, own.values(), strict=True))
    for name, table in stored.items():
        if name not in own:
            raise ConfigError(
                f"{reader.path} holds table {name!r}, and the model's are {list(own)}; import with --name"
            )
        if (dim := table.spec["dim"]) != own[name].dim:
            raise ConfigError(
                f"the rows in {reader.path} are {dim} wide, and the model's {own[name].dim}; use dim {dim}"
            )
    return {name: own[name] for name in stored}


def read_tables(reader: Reader, model: torch.nn.Module) -> None:
    """Read the tables of a checkpoint."""
    for name, module in tables_of(model).items():
        _read_table(reader, name, module._backing.table, reader.rows(name))
    inputs.restore(model, reader.manifest.inputs)


def _read_table(reader: Reader, name: str, table: Table, pieces: Iterable[columns.Columns]) -> None:
    stored = reader.manifest.tables[name]
    # Another optimizer's state would mean nothing to this one.
    same_rule = stored.spec["optimizer"]["kind"] == table.spec.to_json()["optimizer"]["kind"]
    table.reset(Sizes(stored.rows, stored.waiting, stored.step))
    for piece in _with_keepalive(pieces):
        if stored.has_penalty and not table.spec.has_penalty:
            piece = penalty.settled(stored.dtype, piece, stored.step)
        elif table.spec.has_penalty and not stored.has_penalty and "state" in piece:
            piece = {**piece, "state": np.pad(piece["state"], ((0, 0), (0, 1)))}
        known = {key: piece[key] for key in columns.FULL if key in piece and (same_rule or key != "state")}
        _write(reader, table, known, columns.MODEL)
    for piece in _with_keepalive(reader.pieces(stored.waiting_parts)):
        _write(reader, table, piece, columns.WAITING)


def set_dense(model: torch.nn.Module, dense: Mapping[str, Any] | None) -> None:
    """Load the dense weights, if any, and catch up with tables that `read_tables` has replaced."""
    if dense is not None:
        load_dense(model, dense)
    for module in tables_of(model).values():
        _catch_up(module)


def load_dense(model: torch.nn.Module, dense: Mapping[str, Any]) -> None:
    own = own_dense(model)
    ordered: Any = type(own)({**own, **{name: sharding.like(own[name], value) for name, value in dense.items()}})
    # Modules would take a state dict without its version numbers for one from an old torch.
    ordered._metadata = getattr(own, "_metadata", None)
    with tables_left_out():
        _unwrapped(model).load_state_dict(ordered)


def _catch_up(module: SparseEmbedding) -> None:
    backing = module._backing
    backing.note_change()
    backing.table.step = backing.table.sizes().step


def _name_tables(model: torch.nn.Module) -> None:
    """Give the tables of a plain model their names, so that ids it meets later start as they would have."""
    for name, module in tables_of(model).items():
        engine = module._backing.engine
        if module.name != name and not (engine.is_distributed or engine.has_optimizer):
            module._backing.move(Engine(LocalGroup()), name, name)


def _write(reader: Reader, table: Table, piece: columns.Columns, required: tuple[str, ...]) -> None:
    if problem := columns.problem(table.spec, piece, required, columns.FULL):
        raise StoreError(f"{reader.path} is damaged: in table {table.spec.name!r}, {problem}")
    table.write(piece)


def _unwrapped(model: torch.nn.Module) -> torch.nn.Module:
    return getattr(model, "_orig_mod", model)  # torch.compile wraps a model.


def own_dense(model: torch.nn.Module) -> dict[str, Any]:
    """The state dict without the tables. With sharding 3 its tensors are sharded."""
    with tables_left_out():
        return _unwrapped(model).state_dict()


def _shapes(state: Mapping[str, Any]) -> dict[str, Any]:
    return {name: list(value.shape) if isinstance(value, torch.Tensor) else "present" for name, value in state.items()}


def _with_keepalive(pieces: Iterable[T]) -> Iterator[T]:
    """Tell the workers that wait for worker 0, at each piece, that it is still making progress."""
    for piece in pieces:
        comm.still_leading()
        yield piece
