"""Rows as plain Python values: making them, writing them in each format, and reading them back from batches."""

import itertools
import math
import random

import numpy as np
import xxhash

from oarlock import QueueDataset, Schema

SCHEMA = Schema("label", ["x", "v[2]"], ["a", "b", "c"])
NUMBERED = Schema("label", sparse=["row"])


def hashed(space, text):
    return xxhash.xxh64_intdigest(text.encode(), xxhash.xxh64_intdigest(space.encode()))


def single(number):
    """A number as float32 holds it. NaN becomes None, so that rows can be compared."""
    return None if number is None or math.isnan(number) else float(np.float32(number))


def rows_of(batches):
    """Each row as (label, dense values, the ids of each slot). A weighted id is a pair."""
    rows = []
    for batch in batches:
        slots, width = batch.sparse, len(batch.sparse.names)
        ids = slots.ids.numpy().view(np.uint64).tolist()
        if slots.weights is not None:
            ids = list(zip(ids, slots.weights.tolist(), strict=True))
        offsets = slots.offsets.tolist()
        assert offsets[0] == 0 and offsets[-1] == len(ids) and len(offsets) == len(batch) * width + 1
        cells = [ids[start:end] for start, end in itertools.pairwise(offsets)]
        for k in range(len(batch)):
            label = None if batch.label is None else batch.label[k].tolist()
            rows.append((label, list(map(single, batch.dense[k].tolist())), cells[k * width : (k + 1) * width]))
    return rows


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def read(path, content, schema=SCHEMA, **options):
    return rows_of(QueueDataset(write(path, content), schema, **options))


def write_numbered(folder, sizes, bad=()):
    """Multislot files whose rows hold their own number as their one id."""
    numbers = itertools.count()
    for k, size in enumerate(sizes):
        lines = (f"1 {n % 2} 1 {'oops' if n in bad else n}\n" for n in itertools.islice(numbers, size))
        write(folder / f"part-{k}", "".join(lines))
    return folder


def numbers_of(batches):
    return [batch.sparse.ids.tolist() for batch in batches]


def random_id(rng):
    edges = [0, 1, 2**63 - 1, 2**63, 2**64 - 1, 10**19, 10**16, 10**8, 1844 * 10**16]
    return rng.choice(edges) if rng.random() < 0.2 else rng.randrange(10 ** rng.randint(1, 20)) % 2**64


def random_number(rng):
    value = rng.uniform(-1, 1) * 10 ** rng.randint(-12, 12)
    return rng.choice(
        [f"{value!r}", f"{value:.4f}", f"{value:+.3e}", f"{value:.30f}", f"{value:.0f}", "1e-05", ".5", "NA"]
    )


def random_text(format, seed, rows, labels=("0", "1", "+1", "-1")):
    """A file for SCHEMA, or for `schema_for(format)`, with blank lines and uneven spacing."""
    rng, lines = random.Random(seed), ["label,x,v,a,b,c"] if format == "csv" else []
    for _ in range(rows):
        label, dense = rng.choice(labels), [random_number(rng) for _ in range(3)]
        slots = [[random_id(rng) for _ in range(rng.choice([0, 1, 1, 2, 11]))] for _ in "abc"]
        slots = [[str(n - 2**64 if n >= 2**63 and rng.random() < 0.3 else n) for n in slot] for slot in slots]
        if format == "csv":
            words = ["plain", "007", '"a,b"', '"say ""hi"""', '"two\nlines"', "naïve", "x" * 45, ' "q"', "5'11\"", ""]
            tokens = [label, dense[0], "|".join(dense[1:]), "|".join(slots[0]), rng.choice(words), rng.choice(words)]
        elif format == "multislot":
            tokens = [
                token for column in ([label], dense[:1], dense[1:], *slots) for token in (str(len(column)), *column)
            ]
        elif format in ("slot", "slot_reversed"):
            pairs = [("label", label), ("x", dense[0]), ("v", dense[1]), ("v", dense[2]), ("other", "junk")]
            pairs += [(name, n) for name, slot in zip("abc", slots, strict=True) for n in slot]
            rng.shuffle(pairs)
            tokens = [":".join(pair if format == "slot" else pair[::-1]) for pair in pairs]
        else:
            fields = [(f"{k}:" if format == "libffm" else "") + n for k, slot in enumerate(slots) for n in slot]
            rng.shuffle(fields)
            tokens = [label, *(f"{field}:{random_number(rng).replace('NA', '1')}" for field in fields)]
        gap = "," if format == "csv" else rng.choice([" ", " ", "\t", "   "])
        lines += [gap.join(tokens) + rng.choice(["", "", " ", "\r"])] + [""] * (rng.random() < 0.1)
    return "\n".join(lines) + rng.choice(["", "\n"])


def schema_for(format):
    special = {"libsvm": Schema("label"), "libffm": Schema("label", sparse=["a", "b", "c"])}
    return special.get(format, SCHEMA.replace(list_separator="|"))
