"""The bytes of a message: two lengths, a MessagePack header, then each array's raw bytes at a multiple of 16."""

import dataclasses
import itertools
import math
import socket
import struct
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, TypeVar

import msgspec
import numpy as np
from numpy.typing import NDArray

from oarlock.errors import OarlockError

# Both ends of a connection begin with this. Raise the number on any change to messages.
GREETING = b"oarlock5"
MAX_BYTES = 1 << 30

# The length of the whole message, and that of its header.
_LENGTHS = struct.Struct("<QQ")
_MAX_HEADER = 1 << 22
_ALIGNMENT = 16
# An array of this size costs more to copy than to send with a call of its own.
_LARGE_BYTES = 256 << 10
_TYPES = {np.dtype(code).str: np.dtype(code) for code in ("<u8", "<i8", "<u4", "<i4", "<f4", "<f8", "<u2", "<f2", "u1")}

T = TypeVar("T")
Bytes = NDArray[np.uint8]


class BadMessage(OarlockError):
    """A message is malformed. It has had no effect."""


class NotYet(Exception):
    """A handler cannot answer yet; the caller asks again until its deadline. The text says what is awaited."""


@dataclasses.dataclass(slots=True)
class Message:
    fields: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    arrays: Mapping[str, NDArray[Any]] = dataclasses.field(default_factory=dict)
    parts: Sequence["Message"] = ()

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

    def copy(self) -> "Message":
        """The same message, with arrays of its own."""
        arrays = {name: array.copy() for name, array in self.arrays.items()}
        return Message(self.fields, arrays, [part.copy() for part in self.parts])

    def array_bytes(self) -> int:
        return sum(array.nbytes for array in self.arrays.values()) + sum(part.array_bytes() for part in self.parts)


Handler = Callable[[Message], Message]


class _Header(msgspec.Struct, array_like=True, gc=False):
    fields: dict[str, Any]
    # Each array's name, type and shape.
    arrays: list[tuple[str, str, tuple[Annotated[int, msgspec.Meta(ge=0)], ...]]]
    parts: list["_Header"]


_encoder = msgspec.msgpack.Encoder(enc_hook=np.generic.item)
_decoder = msgspec.msgpack.Decoder(_Header)


def encode(message: Message) -> bytes:
    return b"".join(pieces(message))


def pieces(message: Message) -> list[memoryview]:
    """The bytes of a message, without a copy of its arrays."""
    body: list[memoryview] = []
    header = _encoder.encode(_describe(message, body))
    padding = bytes(-len(header) % _ALIGNMENT)
    size = _LENGTHS.size + len(header) + len(padding) + sum(map(len, body))
    return [memoryview(_LENGTHS.pack(size, len(header)) + header + padding), *body]


def _describe(message: Message, body: list[memoryview]) -> _Header:
    """The message's header. Its arrays are added to `body`."""
    layout = []
    for name, array in message.arrays.items():
        layout.append((name, array.dtype.str, array.shape))
        if array.size:
            body.append(np.ascontiguousarray(array).data.cast("B"))
        if gap := -array.nbytes % _ALIGNMENT:
            body.append(memoryview(bytes(gap)))
    return _Header(dict(message.fields), layout, [_describe(part, body) for part in message.parts])


def decode(data: Bytes) -> Message:
    """Parse untrusted bytes. The arrays are views of them."""
    position = 0

    def build(header: _Header) -> Message:
        nonlocal position
        arrays = {}
        for name, code, shape in header.arrays:
            array = np.frombuffer(data, _TYPES[code], math.prod(shape), position).reshape(shape)
            arrays[name] = array
            position += array.nbytes + -array.nbytes % _ALIGNMENT
        return Message(header.fields, arrays, [build(part) for part in header.parts])

    try:
        size, header_size = _LENGTHS.unpack_from(data.data)
        if size != len(data) or header_size > _MAX_HEADER:
            raise ValueError("a length is wrong")
        end = _LENGTHS.size + header_size
        position = end + -end % _ALIGNMENT
        message = build(_decoder.decode(data.data[_LENGTHS.size : end]))
        if position != size:
            raise ValueError("its arrays do not fill it")
    except (msgspec.DecodeError, struct.error, ValueError, KeyError, OverflowError, RecursionError) as error:
        raise BadMessage(f"the header does not describe the message: {error}") from None
    return message


def send(connection: socket.socket, message: Sequence[memoryview]) -> None:
    """Send a message's `pieces`."""
    for are_large, run in itertools.groupby(message, lambda piece: len(piece) >= _LARGE_BYTES):
        for data in run if are_large else [memoryview(b"".join(run))]:
            connection.sendall(data)


def receive(connection: socket.socket) -> Bytes:
    """The bytes of the next message."""
    lengths = read(connection, _LENGTHS.size)
    size, _ = _LENGTHS.unpack(lengths)
    if not _LENGTHS.size <= size <= MAX_BYTES:
        raise ConnectionError("it sent something that is no message")
    data = np.empty(size, np.uint8)
    data.data[: _LENGTHS.size] = lengths
    _fill(connection, data.data[_LENGTHS.size :])
    return data


def read(connection: socket.socket, size: int) -> bytes:
    data = bytearray(size)
    _fill(connection, memoryview(data))
    return bytes(data)


def _fill(connection: socket.socket, rest: memoryview) -> None:
    while rest:
        count = connection.recv_into(rest)
        if not count:
            raise ConnectionError("it closed the connection")
        rest = rest[count:]


# In place of a request, this asks for the connection to be handed to the listener's `on_watch`.
WATCH = encode(Message({"method": "watch"}))


def printable(text: str) -> str:
    """An error's text as a header can hold it. A file's name in it may not be valid Unicode."""
    return text[:100_000].encode(errors="backslashreplace").decode()
