"""Writes `model.onnx`, and `inputs.json`, which says how to feed it."""

import json
import logging
import tempfile
import warnings
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet
import torch

from oarlock.checkpoint import Reader, disk
from oarlock.data import Schema, from_columns
from oarlock.data.parsing.spelling import Spelling
from oarlock.data.schema import HASH_NAMES, HASHED, WEIGHTED
from oarlock.errors import ConfigError, StoreError
from oarlock.jobs.warm_start import stored_job
from oarlock.models.retrieval.base import Retriever
from oarlock.serving import loading
from oarlock.serving.export.network import FrozenNetwork
from oarlock.serving.tables import ServedRows
from oarlock.serving.version import Version

_OWN_FILES = {"model.onnx", "model.onnx.data", "inputs.json", "table.parquet", "items.parquet"}
_MEANINGS = {
    "dense": "float64 [rows, len(dense)]: the raw numbers, with NaN for a missing one, or 0 if a libsvm row lacks it",
    "ids": "int64 [ids], with the bits of the uint64: the ids of row 0's slots in order, then row 1's, and so on",
    "lengths": "int64 [rows, len(slots)]: how many ids each slot of each row has",
    "weights": "float32 [ids]: each id's raw value",
    "embeddings": "float32 [ids, width]: each id's row of table.parquet, or zeros if it has none",
}
_HASH_RULE = (
    "XXH64(text, seed=XXH64(space, seed=0)), both in UTF-8. The text is trimmed, and is respelled as the test vectors "
    "show. Empty text is no id. A cell with a list_separator is split first. The separators [,] and [ ] stand "
    "for a list in brackets, as in ['a', 'b'] and [1 2], whose brackets and quotes are no part of an id"
)
_SPELLINGS = [
    "7",
    "7.0",
    "007",
    "-3",
    "1e+05",
    "1.50",
    " Oslo ",
    "True",
    "北京",
    "Ma\u0301laga",
    "2025-01-22T09:30:00Z",
]


def export(path: Path, out: Path, *, table: bool = True) -> None:
    """Replace the folder `out` in one step. Without `table`, the rows go into `table.parquet` and not the graph."""
    job = stored_job(Reader(loading.locate(path)))
    if job is None or job.model.file is not None:
        raise ConfigError(f"{path} is no built-in model, and only those can be exported; use `oarlock serve`")
    disk.check_local(out)
    if out.exists() and not _may_replace(out):
        raise ConfigError(f"{out} holds other things than an export; give --out a folder of its own")
    version = Version.load(path, None, "cpu")
    network = FrozenNetwork(version, table=table).eval()
    example = _example(version, network)
    program = to_program(network, example)
    out = out.resolve()
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=f".{out.name}.draft-", dir=out.parent) as scratch:
            draft = Path(scratch, "export")
            draft.mkdir()
            _write_onnx(program, list(example), list(_outputs(version)), draft / "model.onnx")
            about = json.dumps(_describe(version, list(example)), indent=2, ensure_ascii=False)
            (draft / "inputs.json").write_text(about + "\n", encoding="utf-8")
            if "embeddings" in example:
                _write_table(version.tables["embed"], network.model.width, draft / "table.parquet")
            if isinstance(version.model, Retriever):
                _write_items(version.model, draft / "items.parquet")
            disk.replace_folder(draft, out)
    except OSError as error:
        raise StoreError(f"cannot write {out}: {error.strerror or error}") from None


def _may_replace(out: Path) -> bool:
    """Whether it is an empty folder or an export. Names alone do not tell: users have an `items.parquet` too."""
    try:
        names = {file.name for file in out.iterdir()}
        return not names or (names <= _OWN_FILES and "model_id" in json.loads((out / "inputs.json").read_bytes()))
    except (OSError, ValueError, TypeError):
        return False


def to_program(network: FrozenNetwork, example: dict[str, torch.Tensor]) -> torch.export.ExportedProgram:
    """For any number of rows and of ids."""
    rows = torch.export.Dim("rows")
    ids = torch.export.Dim("ids")
    shapes = {name: {0: rows if name in ("dense", "lengths") else ids} for name in example}
    with torch.no_grad():
        return torch.export.export(network, (), example, dynamic_shapes=shapes)


def _example(version: Version, network: FrozenNetwork) -> dict[str, torch.Tensor]:
    """The inputs that this model has, for three rows."""
    schema = version.schema
    example = {}
    if schema.dense_width:
        example["dense"] = torch.zeros(3, schema.dense_width, dtype=torch.float64)
    if slots := len(schema.slot_names):
        example["ids"] = torch.arange(6 * slots)
        example["lengths"] = torch.full((3, slots), 2)
        if version.architecture.format in WEIGHTED:
            example["weights"] = torch.ones(6 * slots)
        if network.table is None:
            example["embeddings"] = torch.zeros(6 * slots, network.model.width)
    return example


def _write_onnx(program: torch.export.ExportedProgram, names: list[str], outputs: list[str], path: Path) -> None:
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)  # It warns that torchvision is absent.
    with warnings.catch_warnings(action="ignore"):
        onnx = torch.onnx.export(program, input_names=names, output_names=outputs, verbose=False)
    assert onnx is not None
    for node in onnx.model.graph.all_nodes():
        node.metadata_props.clear()  # Stack traces, with this machine's paths.
    onnx.save(path)  # Tensors that would not fit a file of 2 GB go into `model.onnx.data`.


def _write_table(rows: ServedRows, width: int, path: Path) -> None:
    schema = pa.schema({"id": pa.int64(), "embedding": pa.list_(pa.float32(), width)})
    with pyarrow.parquet.ParquetWriter(path, schema) as writer:
        for piece in rows.pieces():
            embeddings = pa.FixedSizeListArray.from_arrays(piece["weight"].ravel(), width)
            writer.write_batch(pa.record_batch([piece["ids"].view("int64"), embeddings], schema))


def _write_items(model: Retriever, path: Path) -> None:
    vectors = pa.FixedSizeListArray.from_arrays(model.all_vectors().numpy().ravel(), model.width)
    pyarrow.parquet.write_table(pa.table({"item": model.catalogue.texts(), "vector": vectors}), path)


def _outputs(version: Version) -> dict[str, str]:
    if isinstance(version.model, Retriever):
        return {"queries": "float32 [rows, dim]: the dot product with a vector of items.parquet is that item's score"}
    return {"predictions": "float64 [rows], or [rows, len(labels)] for a list of labels: probabilities or values"}


def _describe(version: Version, inputs: list[str]) -> dict[str, Any]:
    schema = version.schema
    slots = [
        {"name": name, "space": space, "list_separator": schema.list_separator_of(name) or None}
        for name, space in zip(schema.slot_names, schema.hash_spaces, strict=True)
    ]
    is_hashed = version.architecture.format in HASHED
    return {
        "model_id": version.id,
        "inputs": {name: _MEANINGS[name] for name in inputs},
        "outputs": _outputs(version),
        "labels": schema.label_names,
        "dense": schema.dense_names,
        "slots": slots,
        "hash": _describe_hash(version) if is_hashed and slots else None,
    }


def _describe_hash(version: Version) -> dict[str, Any]:
    number = version.spelling.version if version.spelling else 1
    space = version.schema.hash_spaces[0]
    schema = Schema(sparse=[space])
    ids = from_columns(schema, {space: _SPELLINGS}, "csv", Spelling.of(schema, number)).sparse.ids.tolist()
    # As text, since many readers of JSON would round them.
    vectors = [{"space": space, "text": text, "id": str(id)} for text, id in zip(_SPELLINGS, ids, strict=True)]
    return {"name": HASH_NAMES[number], "version": number, "rule": _HASH_RULE, "test_vectors": vectors}
