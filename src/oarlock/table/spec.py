"""Everything that a shard must know about its table."""

import dataclasses
import functools
from typing import Any, TypeVar

import xxhash

from oarlock.errors import ConfigError
from oarlock.table import options
from oarlock.table.options import Entry, SparseOptimizer, check_number, check_whole

E = TypeVar("E", bound=Entry)


@dataclasses.dataclass(frozen=True)
class TableSpec:
    name: str
    dim: int
    optimizer: SparseOptimizer = dataclasses.field(default_factory=options.RowAdagrad)
    seed: int = 0
    init_range: float = 0.01
    entries: tuple[Entry, ...] = ()
    max_rows: int | None = None
    dtype: str = "float32"
    # These say where the rows are, and have no effect on them.
    memory: int | None = None
    folder: str | None = None

    def __post_init__(self) -> None:
        owner = "SparseEmbedding"
        if not isinstance(self.name, str) or not self.name:
            raise ConfigError(f"{owner}: name is {self.name!r}; it must be text")
        if type(self.optimizer) not in options.OPTIMIZERS.values():
            raise ConfigError(f"{owner}: optimizer is {self.optimizer!r}; give one of ours, like oarlock.RowAdagrad()")
        kinds = [type(entry) for entry in self.entries]
        if not set(kinds) <= set(options.ENTRIES.values()) or len(set(kinds)) < len(kinds):
            names = ", ".join(kind.__name__ for kind in options.ENTRIES.values())
            raise ConfigError(f"{owner}: entry is {list(self.entries)!r}; give at most one each of {names}")
        if self.folder is not None and (self.memory is None or not isinstance(self.folder, str)):
            raise ConfigError(f'{owner}: folder is for the rows beyond `memory`; give a path, and a size such as "2GB"')
        checked = {
            "memory": None if self.memory is None else check_whole(owner, "memory", self.memory, 0),
            "dim": check_whole(owner, "dim", self.dim, 1, options.MAX_DIM),
            "seed": check_whole(owner, "seed", self.seed, -(2**63), 2**64 - 1),
            "init_range": check_number(owner, "init_range", self.init_range),
            "dtype": options.check_dtype(owner, self.dtype),
            "max_rows": None if self.max_rows is None else check_whole(owner, "max_rows", self.max_rows, 1),
        }
        for name, value in checked.items():
            object.__setattr__(self, name, value)

    @property
    def key(self) -> int:
        """The 64 bits from which first values and admission draws are derived."""
        return xxhash.xxh64_intdigest(self.name.encode(), self.seed % 2**64)

    @functools.cached_property
    def state_width(self) -> int:
        return self.optimizer._state_width(self.dim)

    @functools.cached_property
    def has_penalty(self) -> bool:
        """Whether rows shrink between their updates. `table.penalty` says how."""
        return isinstance(self.optimizer, options.RowAdagrad) and self.optimizer.l2 > 0

    @functools.cached_property
    def is_narrow(self) -> bool:
        """Whether its weights have 16 bits."""
        return self.dtype != "float32"

    @functools.cached_property
    def weight_cells(self) -> int:
        """How many 32-bit cells a row's weights fill."""
        return -(-self.dim // 2) if self.is_narrow else self.dim

    def entry(self, kind: type[E]) -> E | None:
        return next((entry for entry in self.entries if isinstance(entry, kind)), None)

    @functools.cached_property
    def filters(self) -> bool:
        """Whether an id must be admitted before it has a row."""
        return any(not isinstance(entry, options.ShowClickEntry) for entry in self.entries)

    @functools.cached_property
    def counts_clicks(self) -> bool:
        return self.entry(options.ShowClickEntry) is not None

    def to_json(self) -> dict[str, Any]:
        """The table as a manifest describes it."""
        fields = {name: getattr(self, name) for name in ("name", "dim", "seed", "init_range", "max_rows")}
        nested = {"optimizer": self.optimizer._to_json(), "entries": [entry._to_json() for entry in self.entries]}
        return fields | nested | ({"dtype": self.dtype} if self.is_narrow else {})

    def to_message(self) -> dict[str, Any]:
        return self.to_json() | {"memory": self.memory, "folder": self.folder}

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "TableSpec":
        def build(kinds: Any, kind: str, **arguments: object) -> Any:
            return kinds[kind](**arguments)

        try:
            optimizer = build(options.OPTIMIZERS, **fields["optimizer"])
            entries = tuple(build(options.ENTRIES, **entry) for entry in fields["entries"])
            plain = {key: value for key, value in fields.items() if key not in ("optimizer", "entries")}
            return cls(optimizer=optimizer, entries=entries, **plain)
        except (KeyError, TypeError) as error:
            raise ConfigError(f"a table's description is malformed: {error!r}") from None
