"""The JSON file that describes a stored folder."""

from typing import Annotated, Any, Literal

import pydantic
import xxhash

# Raise it when a reader of this version would misread what is written. Every earlier version stays readable.
VERSION = 1
NAME = "manifest.json"
CHECKSUM_NAME = "manifest.xxh128"

Kind = Literal["model", "checkpoint"]


def checksum(data: bytes) -> str:
    return xxhash.xxh3_128_hexdigest(data)


class Part(pydantic.BaseModel):
    """One safetensors file."""

    file: Annotated[str, pydantic.Field(pattern=r"^[\w-]+\.safetensors$")]
    bytes: int
    xxh128: str


class StoredTable(pydantic.BaseModel):
    spec: dict[str, Any]
    step: int
    rows: int
    parts: list[Part]
    waiting: int = 0
    waiting_parts: list[Part] = []


class StoredTree(pydantic.BaseModel):
    """Nested Python values as JSON, with their tensors set aside in parts."""

    structure: Any
    parts: list[Part]


class Manifest(pydantic.BaseModel):
    format: Literal["oarlock"] = "oarlock"
    version: int = VERSION
    kind: Kind
    tables: dict[str, StoredTable] = {}
    trees: dict[str, StoredTree] = {}
    meta: dict[str, Any] = {}

    def parts(self) -> list[Part]:
        tables = [part for table in self.tables.values() for part in table.parts + table.waiting_parts]
        return tables + [part for tree in self.trees.values() for part in tree.parts]
