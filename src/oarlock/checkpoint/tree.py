"""State dicts without pickle: nested values become JSON, and their tensors safetensors.

A JSON list is a list. Everything else that JSON lacks is an object with one key, which names its type.
"""

import collections
import json
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import safetensors.torch
import torch

from oarlock.checkpoint.manifest import StoredTree
from oarlock.checkpoint.reader import Reader
from oarlock.checkpoint.writer import Writer
from oarlock.errors import ConfigError

_PART_BYTES = 256 << 20
_CONTAINERS: dict[str, Any] = {
    "tuple": tuple,
    "set": set,
    "dict": dict,
    "counter": lambda pairs: collections.Counter(dict(pairs)),
}

Tensors = dict[str, torch.Tensor]


def write(writer: Writer, name: str, value: object) -> None:
    tensors: Tensors = {}
    structure = _flatten(value, name, tensors)
    parts = [writer.add_part(f"{name}-{index:05}", _to_bytes(group)) for index, group in enumerate(_groups(tensors))]
    writer.manifest.trees[name] = StoredTree(structure=structure, parts=parts)


def read(reader: Reader, name: str) -> Any:
    stored = reader.manifest.trees[name]
    tensors: Tensors = {}
    for part in stored.parts:
        tensors.update(safetensors.torch.load(reader.read_part(part)))
    return _rebuild(stored.structure, tensors)


def pack(value: object, name: str) -> bytes:
    """The same encoding as one string of bytes, to send to another worker."""
    tensors: Tensors = {}
    text = json.dumps(_flatten(value, name, tensors)).encode()
    return len(text).to_bytes(8, "little") + text + _to_bytes(tensors)


def unpack(data: bytes) -> Any:
    end = 8 + int.from_bytes(data[:8], "little")
    return _rebuild(json.loads(data[8:end]), safetensors.torch.load(data[end:]))


def _groups(tensors: Tensors) -> Iterator[Tensors]:
    group: Tensors = {}
    size = 0
    for name, tensor in tensors.items():
        if group and size + tensor.nbytes > _PART_BYTES:
            yield group
            group = {}
            size = 0
        group[name] = tensor
        size += tensor.nbytes
    if group:
        yield group


def _to_bytes(tensors: Tensors) -> bytes:
    # Copies, because safetensors refuses tensors that share memory, as tied weights do.
    layout = torch.contiguous_format
    return safetensors.torch.save({name: t.to("cpu", memory_format=layout, copy=True) for name, t in tensors.items()})


def _flatten(value: object, path: str, tensors: Tensors) -> Any:
    def set_aside(kind: str, tensor: torch.Tensor) -> dict[str, str]:
        name = path if path not in tensors else f"{path}#{len(tensors)}"
        tensors[name] = tensor.detach()
        return {kind: name}

    match value:
        case np.generic():
            return _flatten(value.item(), path, tensors)
        case float() if not math.isfinite(value):
            return {"float": repr(value)}
        case None | bool() | int() | float() | str():
            return value
        case bytes():
            return {"bytes": value.hex()}
        case torch.Tensor() if value.layout == torch.strided:
            return set_aside("tensor", value)
        case np.ndarray() if value.dtype.kind in "biuf":
            return set_aside("array", torch.from_numpy(value.copy()))
        case Mapping():
            pairs = [[_flatten(k, path, tensors), _flatten(v, f"{path}/{k}", tensors)] for k, v in value.items()]
            return {"counter" if isinstance(value, collections.Counter) else "dict": pairs}
        case list() | tuple() | set():
            items = [_flatten(item, f"{path}/{index}", tensors) for index, item in enumerate(value)]
            return items if isinstance(value, list) else {"tuple" if isinstance(value, tuple) else "set": items}
    raise ConfigError(
        f"{path} is a {type(value).__name__}, which cannot be stored without pickle; "
        "state may hold tensors, arrays, numbers, text, lists, tuples, sets and dicts"
    )


def _rebuild(node: Any, tensors: Tensors) -> Any:
    if isinstance(node, list):
        return [_rebuild(item, tensors) for item in node]
    if not isinstance(node, dict):
        return node
    ((kind, body),) = node.items()
    match kind:
        case "float":
            return float(body)
        case "bytes":
            return bytes.fromhex(body)
        case "tensor":
            return tensors[body]
        case "array":
            return tensors[body].numpy()
    return _CONTAINERS[kind](_rebuild(body, tensors))
