import decimal
import random
import sys
from pathlib import Path

import pytest
from data.rows import NUMBERED, read, single
from processes import run

from oarlock import DataError, Schema

FORMATS = ["multislot", "slot", "slot_reversed", "libsvm", "libffm", "csv"]


@pytest.mark.slow
def test_parsers_match_plain_python_and_survive_mutation_with_bounds_checks_on(tmp_path):
    script = Path(__file__).parents[1] / "support/data/checked_parsers.py"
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


def test_one_odd_token_at_any_place_in_a_wide_row_is_read_or_named(tmp_path):
    """Eight tokens are read at once, so what one lane meets must not disturb the others."""
    schema = Schema("label", ["x1..x10", "v[10]"], ["C1..C10", "list"])
    names = [*(f"x{k}" for k in range(1, 11)), *["v"] * 10, *(f"C{k}" for k in range(1, 11)), *["list"] * 10]
    plain = [*(f"{k}.{'25' * (k % 8)}" for k in range(20)), *(str(9**k) for k in range(1, 21))]

    def line(tokens):
        singles = [" ".join(f"1 {token}" for token in tokens[k : k + 10]) for k in (0, 20)]
        return f"1 0 {singles[0]} 10 {' '.join(tokens[10:20])} {singles[1]} 10 {' '.join(tokens[30:])}\n"

    odd = ["-7", "+7", " 7", "7.0", "-0", str(-(2**63)), "0" * 20 + "7", "1234567890123457"]
    rows = [[*plain[:k], token, *plain[k + 1 :]] for k in range(40) for token in odd]
    found = read(tmp_path / "rows", "".join(map(line, rows)), schema, format="multislot")
    assert [dense for _, dense, _ in found] == [[single(float(token)) for token in row[:20]] for row in rows]
    ids = [[int(token.removesuffix(".0")) % 2**64 for token in row[20:]] for row in rows]
    assert [slots for _, _, slots in found] == [[*([n] for n in row[:10]), row[10:]] for row in ids]
    for k, token in enumerate(["-", ".", "1.2.3", "7-", "1:", "/1", "1.23456789.1", "x" + "1" * 19] * 5):
        with pytest.raises(DataError, match=f"column '{names[k]}'.* found '{token}'"):
            read(tmp_path / "rows", line([*plain[:k], token, *plain[k + 1 :]]), schema, format="multislot")
