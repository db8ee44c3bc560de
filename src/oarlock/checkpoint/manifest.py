"""The JSON file that describes a stored folder."""

import json
from typing import Annotated, Any, Literal

import pydantic
import xxhash

from oarlock.errors import ConfigError
from oarlock.table.options import check_dtype

# Raise it when a reader of this version would misread what is written. Every earlier version stays readable.
# Version 2 has 16-bit weights and L2 on whole tables. A folder without either is written as version 1.
VERSION = 2
NAME = "manifest.json"
CHECKSUM_NAME = "manifest.xxh128"

Kind = Literal["model", "delta", "checkpoint", "tables"]


def checksum(data: bytes) -> str:
    return xxhash.xxh3_128_hexdigest(data)


def plain(values: dict[str, Any], what: str) -> dict[str, Any]:
    """The values as a manifest holds them. JSON has no NaN or infinity, so those become null."""
    try:
        return dict(json.loads(json.dumps(values), parse_constant=lambda _: None))
    except (TypeError, ValueError, RecursionError) as error:
        raise ConfigError(f"{what} must be made of JSON values: {error}") from None


class Part(pydantic.BaseModel):
    """One safetensors file."""

    file: Annotated[str, pydantic.Field(pattern=r"^[\w-]+\.safetensors$")]
    bytes: int
    xxh128: str


class StoredTable(pydantic.BaseModel):
    """A table's options and files. `waiting` counts the ids that have been seen and not yet admitted."""

    spec: dict[str, Any]
    step: int
    rows: int
    parts: list[Part]
    waiting: int = 0
    waiting_parts: list[Part] = []
    # In a delta, `rows` still counts the whole table, and `parts` hold only the changed ones.
    changed: int = 0
    removed: int = 0
    removed_parts: list[Part] = []

    @pydantic.field_validator("spec")
    @classmethod
    def _check_dtype(cls, spec: dict[str, Any]) -> dict[str, Any]:
        check_dtype("a stored table", spec.get("dtype", "float32"))
        return spec

    @property
    def has_penalty(self) -> bool:
        """Whether a checkpoint's weights have yet to shrink, as `table.penalty` says."""
        optimizer = self.spec.get("optimizer", {})
        return optimizer.get("kind") == "row_adagrad" and "l2" in optimizer

    @property
    def dtype(self) -> str:
        """The type in which its weights are stored."""
        return str(self.spec.get("dtype", "float32"))


class StoredTree(pydantic.BaseModel):
    """Nested Python values as JSON, with their tensors set aside in parts."""

    structure: Any
    parts: list[Part]


class Parent(pydantic.BaseModel):
    """What a delta applies to. `path` starts at the folder that holds the delta, so the two can move together."""

    path: str
    id: str


class Inputs(pydantic.BaseModel):
    """How raw columns became the batches that the model was trained on."""

    columns: dict[str, Any]
    format: str
    hash: str
    spelling: dict[str, list[str]] = {}


class Manifest(pydantic.BaseModel):
    format: Literal["oarlock"] = "oarlock"
    version: int = 1
    kind: Kind
    id: str | None = None
    parent: Parent | None = None
    inputs: Inputs | None = None
    tables: dict[str, StoredTable] = {}
    trees: dict[str, StoredTree] = {}
    meta: dict[str, Any] = {}

    def parts(self) -> list[Part]:
        groups = [table.parts + table.waiting_parts + table.removed_parts for table in self.tables.values()]
        groups += [tree.parts for tree in self.trees.values()]
        return [part for parts in groups for part in parts]
