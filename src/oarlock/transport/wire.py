"""The bytes of a message: a length, a JSON header, then each array's raw bytes at a multiple of 16."""

import json
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from oarlock.errors import OarlockError

# Bump on any change to messages. Processes that differ refuse each other with a clear error.
PROTOCOL = 2
PATH = f"/oarlock.v{PROTOCOL}/"
MAX_BYTES = 1 << 30
TOKEN_KEY = "oarlock-token-bin"

_MAX_HEADER = 1 << 22
_TYPES = {np.dtype(code).str: np.dtype(code) for code in ("<u8", "<i8", "<u4", "<f4", "<f8", "u1")}

T = TypeVar("T")


class BadMessage(OarlockError):
    """A message is malformed. It has had no effect."""


class NotYet(Exception):
    """A handler cannot answer yet; the caller asks again until its deadline. The text says what is awaited."""


class Message(NamedTuple):
    fields: Mapping[str, Any] = {}
    arrays: Mapping[str, NDArray[Any]] = {}

    def field(self, name: str, kind: type[T]) -> T:
        value = self.fields.get(name)
        if type(value) is not kind:
            raise BadMessage(f"field {name!r} must be of type {kind.__name__}")
        return value

    def number(self, name: str, limit: int) -> int:
        """A whole number in `range(limit)`."""
        if not 0 <= (value := self.field(name, int)) < limit:
            raise BadMessage(f"field {name!r} is {value}, outside 0 to {limit - 1}")
        return value


Handler = Callable[[Message], Message]


def bundle(messages: Sequence[Message]) -> Message:
    """Several messages as one."""
    arrays = {f"{k}:{name}": array for k, message in enumerate(messages) for name, array in message.arrays.items()}
    return Message({"parts": [message.fields for message in messages]}, arrays)


def unbundle(message: Message) -> list[Message]:
    parts = message.field("parts", list)
    if not all(isinstance(part, dict) for part in parts):
        raise BadMessage("the parts of a bundle are malformed")
    arrays: dict[str, dict[str, NDArray[Any]]] = {str(k): {} for k in range(len(parts))}
    for key, array in message.arrays.items():
        part, _, name = key.partition(":")
        if part not in arrays:
            raise BadMessage(f"array {key!r} belongs to no part of the bundle")
        arrays[part][name] = array
    return list(map(Message, parts, arrays.values()))


def encode(message: Message) -> bytes:
    arrays = [np.ascontiguousarray(array) for array in message.arrays.values()]
    layout = [[name, array.dtype.str, array.shape] for name, array in zip(message.arrays, arrays, strict=True)]
    header = json.dumps([message.fields, layout], separators=(",", ":")).encode()
    header += b" " * (-(len(header) + 4) % 16)
    pieces: list[Any] = [len(header).to_bytes(4, "little"), header]
    for array in arrays:
        pieces += [array.reshape(-1).view(np.uint8), bytes(-array.nbytes % 16)]
    return b"".join(pieces)


def decode(data: bytes) -> Message:
    """Parse untrusted bytes. The arrays are read-only views of them."""
    position = 4 + int.from_bytes(data[:4], "little")
    if position > min(len(data), _MAX_HEADER) or position % 16:
        raise BadMessage("the header's length is wrong")
    try:
        fields, layout = json.loads(data[4:position])
        arrays = {}
        for name, code, shape in layout:
            if not isinstance(name, str) or any(type(size) is not int or size < 0 for size in shape):
                raise ValueError("an array's name or shape is wrong")
            array = np.frombuffer(data, _TYPES[code], math.prod(shape), position)
            arrays[name] = array.reshape(shape)
            position += array.nbytes + -array.nbytes % 16
    except (ValueError, TypeError, KeyError, OverflowError, RecursionError) as error:
        raise BadMessage(f"the header does not describe the message: {error}") from None
    if position != len(data) or not isinstance(fields, dict):
        raise BadMessage("the header does not describe the message")
    return Message(fields, arrays)
