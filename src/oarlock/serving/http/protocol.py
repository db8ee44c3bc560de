"""The bodies of requests and replies: plain JSON columns, and the Open Inference Protocol with its binary tensors."""

import math
import re
import struct
from typing import Annotated, Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from oarlock.data import Schema
from oarlock.data.schema import HASHED
from oarlock.errors import DataError
from oarlock.tasks.objective import Objective

# Each column has one cell for each row.
Columns = dict[str, list[Any] | NDArray[Any]]
Size = Annotated[int, msgspec.Meta(ge=0, lt=2**31)]

HEADER_LENGTH = "Inference-Header-Content-Length"
OUTPUT = "predictions"
MOST_TOP = 1000
_NUMBERS = {
    "BOOL": "?",
    **{f"INT{bits}": f"<i{bits // 8}" for bits in (8, 16, 32, 64)},
    **{f"UINT{bits}": f"<u{bits // 8}" for bits in (8, 16, 32, 64)},
    **{f"FP{bits}": f"<f{bits // 8}" for bits in (16, 32, 64)},
}
_LENGTH = struct.Struct("<I")


class TooManyRows(DataError):
    def __init__(self, rows: int, limit: int) -> None:
        super().__init__(f"the request has {rows:,} rows; the limit is {limit:,} (--max-rows)")


class _Parameters(msgspec.Struct):
    binary_data_size: Size | None = None
    binary_data: bool | None = None
    binary_data_output: bool = False
    top: int | None = None


class _Input(msgspec.Struct):
    name: str
    shape: Annotated[list[Size], msgspec.Meta(min_length=1, max_length=2)]
    datatype: str
    data: list[Any] | None = None
    parameters: _Parameters | None = None


class _Output(msgspec.Struct):
    name: str
    parameters: _Parameters | None = None


class Inference(msgspec.Struct):
    """The JSON part of a request."""

    inputs: list[_Input]
    id: str | None = None
    outputs: list[_Output] | None = None
    parameters: _Parameters | None = None

    def wants_binary(self) -> bool:
        for output in self.outputs or ():
            if output.parameters and output.parameters.binary_data is not None:
                return output.parameters.binary_data
        return bool(self.parameters and self.parameters.binary_data_output)


_PLAIN = msgspec.json.Decoder(dict[str, Any])
_INFERENCE = msgspec.json.Decoder(Inference)


def read_plain(body: bytes) -> Columns:
    columns: Columns = _decode(_PLAIN, body)
    for name, column in columns.items():
        if type(column) is not list:
            raise DataError(f"column {name!r}: expected a list with one value for each row, as in [{column!r:.40}]")
    return columns


def read_top(given: str | int | None) -> int | None:
    if given is not None and not (re.fullmatch(r"[0-9]{1,9}", str(given)) and 1 <= int(given) <= MOST_TOP):
        raise DataError(f"top must be a whole number from 1 to {MOST_TOP:,}")
    return None if given is None else int(given)


def read_inference(body: bytes, header_length: str | None, max_rows: int) -> tuple[Inference, Columns]:
    if header_length is not None and not (header_length.isdecimal() and len(header_length) < 10):
        raise DataError(f"{HEADER_LENGTH} must be a number of bytes")
    end = len(body) if header_length is None else int(header_length)
    request: Inference = _decode(_INFERENCE, body[:end])
    if unknown := [output.name for output in request.outputs or () if output.name != OUTPUT]:
        raise DataError(f"there is no output {unknown[0]!r}; the one output is {OUTPUT!r}")
    tensors = {}
    for tensor in request.inputs:
        start = end
        size = tensor.parameters.binary_data_size if tensor.parameters else None
        end += size or 0
        if tensor.name.endswith(".lengths") and tensor.shape[0] > max_rows:  # Before a list is made for each.
            raise TooManyRows(tensor.shape[0], max_rows)
        if tensor.name in tensors:
            raise DataError(f"input {tensor.name!r} is given twice")
        try:
            tensors[tensor.name] = _values(tensor, None if size is None else body[start:end])
        except (ValueError, TypeError, OverflowError, struct.error) as error:
            raise DataError(f"input {tensor.name!r} is no {tensor.datatype} of shape {tensor.shape}: {error}") from None
    if end != len(body):
        raise DataError(f"the header and its tensors come to {end} bytes, and the body has {len(body)}")
    return request, _with_lists(tensors)


def write_inference(request: Inference, model: str, version: str | None, scores: NDArray[Any]) -> tuple[bytes, bytes]:
    """The JSON part of a reply, and the binary part."""
    is_text = scores.dtype == object
    output: dict[str, Any] = {"name": OUTPUT, "datatype": "BYTES" if is_text else "FP64", "shape": scores.shape}
    binary = b""
    if request.wants_binary():
        if is_text:
            binary = b"".join(_LENGTH.pack(len(text)) + text for text in map(str.encode, scores.ravel()))
        else:
            binary = scores.astype("<f8").tobytes()
        output["parameters"] = {"binary_data_size": len(binary)}
    else:
        output["data"] = scores.ravel().tolist()
    reply = {"model_name": model, "model_version": version, "id": request.id or "", "outputs": [output]}
    return msgspec.json.encode(reply), binary


def describe_tensors(schema: Schema, format: str, objective: Objective) -> dict[str, Any]:
    """The `inputs` and `outputs` of a model's metadata. Requests may use any other datatype that holds the values."""
    inputs = [
        {"name": name, "datatype": "FP64", "shape": [-1] if width == 1 else [-1, width]}
        for name, width in schema.dense_widths.items()
    ]
    id_type = "BYTES" if format in HASHED else "UINT64"
    inputs += [{"name": name, "datatype": id_type, "shape": [-1]} for name in schema.slot_names]
    if objective.valued:
        return {"inputs": inputs, "outputs": [{"name": OUTPUT, "datatype": "FP64", "shape": objective.shape(-1)}]}
    needed = [each for each in inputs if each["name"] not in schema.optional_names]
    return {"inputs": needed, "outputs": [{"name": OUTPUT, "datatype": "BYTES", "shape": [-1, -1]}]}


def count_rows(columns: Columns, max_rows: int) -> int:
    """A request must be a table by itself, or joining it to others would shift their rows."""
    if not columns:
        raise DataError('the request has no columns; send {"column": [values], ...}')
    first = next(iter(columns))
    rows = len(columns[first])
    if rows > max_rows:
        raise TooManyRows(rows, max_rows)
    for name, column in columns.items():
        if len(column) != rows:
            raise DataError(f"column {name!r}: expected {rows} values, as {first!r} has, found {len(column)}")
    return rows


def _decode(decoder: "msgspec.json.Decoder[Any]", text: bytes) -> Any:
    try:
        return decoder.decode(text)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise DataError(f"cannot read the request's JSON: {error}") from None


def _values(tensor: _Input, binary: bytes | None) -> NDArray[Any]:
    if tensor.datatype != "BYTES" and tensor.datatype not in _NUMBERS:
        raise ValueError(f"the datatypes are BYTES, {', '.join(_NUMBERS)}")
    if binary is None:
        if tensor.data is None:
            raise ValueError("it has no data")
        # The values stay as JSON has them, since a cast to the datatype would round or wrap them in silence.
        values = np.array(tensor.data, object)
    elif tensor.datatype == "BYTES":
        values = np.array(_split_strings(binary), object)
    else:
        values = np.frombuffer(binary, _NUMBERS[tensor.datatype])
    if values.size != math.prod(tensor.shape):
        raise ValueError(f"it has {values.size} values")
    return values.reshape(tensor.shape[:1] if tensor.shape[1:] == [1] else tensor.shape)


def _split_strings(binary: bytes) -> list[str | bytes]:
    """Each follows its length. What is not UTF-8 stays bytes, as a binary key is."""
    strings: list[str | bytes] = []
    end = 0
    while end < len(binary):
        start = end + _LENGTH.size
        end = start + _LENGTH.unpack_from(binary, end)[0]
        try:
            strings.append(binary[start:end].decode())
        except UnicodeDecodeError:
            strings.append(binary[start:end])
    if end > len(binary):
        raise ValueError("its last string is cut off")
    return strings


def _with_lists(tensors: dict[str, NDArray[Any]]) -> Columns:
    """`NAME.lengths` cuts the values of `NAME` into a list for each row, and `NAME.weights` weighs them."""
    columns: Columns = {}
    for name, values in tensors.items():
        owner, _, suffix = name.rpartition(".")
        if owner in tensors and suffix in ("lengths", "weights"):
            continue
        lengths = tensors.get(f"{name}.lengths")
        if lengths is None:
            if f"{name}.weights" in tensors:
                raise DataError(f"input '{name}.weights' needs '{name}.lengths' too")
            columns[name] = values
            continue
        sizes = lengths.tolist()
        if not all(type(size) is int and size >= 0 for size in sizes) or values.shape != (sum(sizes),):
            raise DataError(f"input '{name}.lengths' must be whole numbers that add up to the length of {name!r}")
        items = list(values)
        if (weights := tensors.get(f"{name}.weights")) is not None:
            if weights.shape != values.shape:
                raise DataError(f"input '{name}.weights' must have the shape of {name!r}")
            items = list(zip(items, weights, strict=True))
        ends = np.cumsum(sizes).tolist()
        columns[name] = [items[end - size : end] for size, end in zip(sizes, ends, strict=True)]
    return columns
