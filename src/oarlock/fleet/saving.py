"""Saving and loading models. Worker 0 does the reading and writing, so hosts need no shared disk."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar

import numpy as np
import torch

from oarlock import comm
from oarlock.errors import ConfigError, StoreError
from oarlock.fleet import sharding
from oarlock.fleet.replica import replica_of
from oarlock.nn.embedding import SparseEmbedding, tables_left_out, tables_of
from oarlock.ps.client import Client
from oarlock.ps.table import Sizes, Table
from oarlock.store import Reader, Writer, tree
from oarlock.store.manifest import StoredTable
from oarlock.table import columns
from oarlock.table.spec import TableSpec

M = TypeVar("M", bound=torch.nn.Module)
T = TypeVar("T")


def save(path: str | os.PathLike[str], model: torch.nn.Module, *, meta: Mapping[str, Any] | None = None) -> None:
    """Store a model's dense weights and table rows in the folder `path`. Every worker calls this.

    A model that is already there is replaced in one step. The result does not depend on the cluster's shape.
    `meta` is JSON of your own, which `oarlock inspect` shows.
    """
    settle(model, "fleet.save")
    dense = gather_dense(model)

    def write() -> None:
        with Writer.open(path, "model", meta) as writer:
            write_model(writer, model, dense, for_training=False)

    comm.lead(write, "fleet.save")


def load(path: str | os.PathLike[str], model: M) -> M:
    """Replace `model`'s dense weights and table rows by those of a stored model or checkpoint, and return it.

    For a distributed model every worker calls this. Any other model is loaded by the calling process alone.
    """

    def read() -> Any:
        reader = Reader(path)
        dense = check_fit(reader, model)
        reader.verify()  # A damaged file must not cost the rows that the model has now.
        read_tables(reader, model)
        return dense

    if replica_of(model) is None:
        _name_tables(model)
        set_dense(model, read())
    else:
        settle(model, "fleet.load")
        set_dense(model, from_first(read, "fleet.load"))
    return model


def settle(model: torch.nn.Module, what: str) -> None:
    """Wait until every worker has stopped, and all that it has trained is on the shards."""
    if (replica := replica_of(model)) is not None:
        replica.settle()
    comm.barrier(what)


def from_first(function: Callable[[], T], what: str) -> T:
    """Like `comm.lead`, for a result that holds tensors."""
    if comm.size() == 1:
        return function()
    packed = bytearray()

    def measure() -> int:
        packed.extend(tree.pack(function(), what))
        return len(packed)

    size = comm.lead(measure, what)
    buffer = torch.frombuffer(packed or bytearray(size), dtype=torch.uint8)
    comm.broadcast(buffer, what)
    return tree.unpack(buffer.numpy().tobytes())  # type: ignore[no-any-return]


def to_first(value: object, what: str) -> list[Any]:
    """Give worker 0 every worker's value. The others get an empty list."""
    nothing = np.empty(0, np.uint8)
    pieces = [np.frombuffer(tree.pack(value, what), np.uint8), *[nothing] * (comm.size() - 1)]
    return [tree.unpack(piece.tobytes()) for piece in comm.all_to_all(pieces, what) if len(piece)]


def gather_dense(model: torch.nn.Module) -> Any:
    """The dense state, whole. Every worker calls this, since each may hold a part."""
    return sharding.whole(_dense(model))


def write_model(writer: Writer, model: torch.nn.Module, dense: object, *, for_training: bool) -> None:
    tree.write(writer, "dense", dense)
    for index, (name, module) in enumerate(tables_of(model).items()):
        table = module._backing.table
        parts, rows = writer.add_pieces(
            f"table{index}", _paced(table.export(columns.FULL if for_training else columns.MODEL))
        )
        stored = StoredTable(
            spec=table.spec.to_json() | {"name": name}, step=table.sizes().step, rows=rows, parts=parts
        )
        if for_training:
            waiting = _paced(table.export(columns.WAITING))
            stored.waiting_parts, stored.waiting = writer.add_pieces(f"waiting{index}", waiting)
        writer.manifest.tables[name] = stored


def check_fit(reader: Reader, model: torch.nn.Module) -> dict[str, Any]:
    """Return the stored dense weights, after making sure that the stored model has this one's shape."""
    dense: dict[str, Any] = tree.read(reader, "dense")
    stored = _shapes(dense) | {f"table {name!r}": [table.spec["dim"]] for name, table in reader.manifest.tables.items()}
    wanted = _shapes(_dense(model)) | {f"table {name!r}": [table.dim] for name, table in tables_of(model).items()}
    differences = [
        f"{name} is {stored.get(name, 'absent')} there and {wanted.get(name, 'absent')} here"
        for name in stored | wanted
        if stored.get(name) != wanted.get(name)
    ]
    if differences:
        more = f", and {len(differences) - 5} more" if len(differences) > 5 else ""
        raise ConfigError(f"{reader.path} holds a different model: {'; '.join(differences[:5])}{more}")
    return dense


def read_tables(reader: Reader, model: torch.nn.Module) -> None:
    for name, module in tables_of(model).items():
        stored, table = reader.manifest.tables[name], module._backing.table
        # Another optimizer's state would mean nothing to this one.
        same_rule = type(TableSpec.from_json(stored.spec).optimizer) is type(table.spec.optimizer)
        table.reset(Sizes(stored.rows, stored.waiting, stored.step))
        for piece in _paced(reader.pieces(stored.parts)):
            known = {name: piece[name] for name in columns.FULL if name in piece and (same_rule or name != "state")}
            _write(reader, table, known, columns.MODEL)
        for piece in _paced(reader.pieces(stored.waiting_parts)):
            _write(reader, table, piece, columns.WAITING)


def set_dense(model: torch.nn.Module, dense: Mapping[str, Any]) -> None:
    """Load the dense weights, and catch up with tables that `read_tables` has replaced."""
    own = _dense(model)
    ordered: Any = type(own)({name: sharding.like(own[name], value) for name, value in dense.items()})
    # Modules would take a state dict without its version numbers for one from an old torch.
    ordered._metadata = getattr(own, "_metadata", None)
    with tables_left_out():
        _unwrapped(model).load_state_dict(ordered)
    for module in tables_of(model).values():
        _catch_up(module)


def _catch_up(module: SparseEmbedding) -> None:
    backing = module._backing
    backing.changes += 1
    backing.table.step = backing.table.sizes().step


def _name_tables(model: torch.nn.Module) -> None:
    """Give the tables of a plain model their names, so that ids it meets later start as they would have."""
    for name, module in tables_of(model).items():
        if module.name != name and module._backing.table.client.alone and not module._backing.has_optimizer:
            module._backing.move(Client.private(), name, name)


def _write(reader: Reader, table: Table, piece: columns.Columns, required: tuple[str, ...]) -> None:
    if problem := columns.problem(table.spec, piece, required, columns.FULL):
        raise StoreError(f"{reader.path} is damaged: in table {table.spec.name!r}, {problem}")
    table.write(piece)


def _unwrapped(model: torch.nn.Module) -> torch.nn.Module:
    return getattr(model, "_orig_mod", model)  # torch.compile wraps a model.


def _dense(model: torch.nn.Module) -> dict[str, Any]:
    with tables_left_out():
        return _unwrapped(model).state_dict()


def _shapes(state: Mapping[str, Any]) -> dict[str, Any]:
    return {name: list(value.shape) if isinstance(value, torch.Tensor) else "present" for name, value in state.items()}


def _paced(pieces: Iterable[T]) -> Iterator[T]:
    for piece in pieces:
        comm.still_leading()
        yield piece
