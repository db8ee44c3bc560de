"""Checks every parser against plain Python. test_parsers.py runs this file with Numba's bounds checks on."""

import contextlib
import csv
import io
import logging
import random
import sys
from pathlib import Path

import numba
import pytest
from data.rows import hashed, random_text, read, schema_for, single

from oarlock import DataError
from oarlock.data.formats import lines
from oarlock.data.parsing import scan


def number(text):
    return None if text == "NA" else single(float(text))


def plain_csv(text):
    rows = [row for row in csv.reader(io.StringIO(text.replace(" \n", "\n").rstrip()), skipinitialspace=True) if row]
    for label, x, v, *slots in rows[1:]:
        ids = [
            [hashed(name, part.strip()) for part in cell.split("|") if part.strip()]
            for name, cell in zip("abc", slots, strict=True)
        ]
        yield float(int(label) > 0), [number(x), *map(number, v.split("|"))], ids


def plain_line(format, tokens):
    if format in ("libsvm", "libffm"):
        triples = [(token if format == "libffm" else f"0:{token}").split(":") for token in tokens[1:]]
        fields = "012" if format == "libffm" else "0"
        ids = [[(int(n) % 2**64, number(w)) for field, n, w in triples if field == k] for k in fields]
        return float(int(tokens[0]) > 0), [], ids
    if format == "multislot":
        rest = iter(tokens)
        label, x, v, *slots = [[next(rest) for _ in range(int(count))] for count in rest]
    else:
        pairs = [token.split(":")[:: 1 if format == "slot" else -1] for token in tokens]
        label, x, v, *slots = [[value for key, value in pairs if key == name] for name in ("label", *"xvabc")]
    return float(int(label[0]) > 0), list(map(number, x + v)), [[int(n) % 2**64 for n in slot] for slot in slots]


def plain(format, text):
    if format == "csv":
        return list(plain_csv(text))
    return [plain_line(format, line.split()) for line in text.split("\n") if line.strip()]


def mutated(rng, data):
    data = bytearray(data)
    for _ in range(rng.choice([1, 3, 30])):
        at = rng.randrange(len(data) + 1)
        pieces = [b"", b"\0", b"\n", b'"', b":", b",", b"-", b"e", b" ", b"9" * 40, b"999999 ", b"#", rng.randbytes(3)]
        data[at : at + rng.choice([0, 1, 9])] = rng.choice(pieces)
    return bytes(data[: rng.choice([None, rng.randrange(len(data) + 1)])])


def check(format, path):
    options = {"schema": schema_for(format), "format": format}
    for seed in range(4):
        text = random_text(format, seed, 150)
        assert read(path, text, batch_size=7 + seed, **options) == plain(format, text), (format, seed)

    text = random_text(format, 9, 2)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(lines, "CHUNK_ROWS", 1)
        for size in range(1, len(text.encode()) + 2):  # The first border falls on every byte in turn.
            patch.setattr(lines, "CHUNK_BYTES", size)
            assert read(path, text, batch_size=2, **options) == plain(format, text), (format, size)

    if format == "csv":
        long = options | {"schema": options["schema"].replace(separator="::")}
        text = random_text(format, 0, 150).replace('a,b"', 'a b"')
        assert read(path, text.replace(",", "::"), **long) == plain(format, text)

    rng, clean, survivors = random.Random(0), random_text(format, 5, 12).encode(), 0
    for _ in range(100):
        with contextlib.suppress(DataError):
            survivors += len(read(path, mutated(rng, clean), max_bad_rows=rng.choice([0, 100]), **options))
    assert survivors > 100, (format, survivors)


if __name__ == "__main__":
    logging.disable()
    with pytest.raises(IndexError):  # The checks reach our own reads, not only Numba's indexing.
        numba.njit(lambda text: scan.word(text, len(text) - 7))(scan.padded(b""))
    for format in sys.argv[2:]:
        check(format, Path(sys.argv[1]))
        print(format)
