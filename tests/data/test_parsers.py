import decimal
import random
import sys
from pathlib import Path

import pytest
from data.rows import NUMBERED, read, single
from processes import run

from oarlock import Schema

FORMATS = ["multislot", "slot", "slot_reversed", "libsvm", "libffm", "csv"]


def test_parsers_match_plain_python_and_survive_mutation_with_bounds_checks_on(tmp_path):
    script = Path(__file__).with_name("checked_parsers.py")
    result = run([sys.executable, script, tmp_path / "rows", *FORMATS], env={"NUMBA_BOUNDSCHECK": 1})
    assert result.stdout.split() == FORMATS


def test_exactly_the_integers_of_64_bits_are_ids(tmp_path):
    edges = [10**k for k in range(23)] + [2**63, 2**64, 2**65, 1844 * 10**16, 1845 * 10**16, 2**64 + 2**63]
    numbers = [sign * (edge + step) for edge in edges for step in (-1, 0, 1) for sign in (1, -1)]
    text = "".join(f"1 0 1 {n}\n1 0 1 {n:050}\n" for n in numbers)
    rows = read(tmp_path / "rows", text, NUMBERED, format="multislot", max_bad_rows=1000)
    assert [row[2][0][0] for row in rows] == [n % 2**64 for n in numbers if -(2**63) <= n < 2**64 for _ in "12"]


@pytest.mark.parametrize(("format", "line"), [("multislot", "1 0 1 {}\n"), ("csv", "0,{}\n")])
def test_numbers_round_as_python_rounds_them(tmp_path, format, line):
    rng = random.Random(0)
    values = [rng.uniform(-1, 1) * 10 ** rng.randint(-46, 38) for _ in range(2000)]
    texts = [spell(value) for value in values for spell in (repr, "{:.9E}".format, lambda v: f"{decimal.Decimal(v):f}")]
    texts += [
        f"{rng.randrange(10**whole)}.{rng.randrange(10**9):09}"[:size] for whole in range(9) for size in range(1, 12)
    ]
    texts += [".5", "0e999", "1e-999", "3.4028235e38", "5.", "0" * 400 + "1"]
    rows = read(tmp_path / "rows", "".join(map(line.format, texts)), Schema("label", ["x"]), format=format)
    assert [row[1][0] for row in rows] == [single(float(text)) for text in texts]
