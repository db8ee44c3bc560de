"""Judging from a sample whether a column holds ids, measurements, or nothing to learn from."""

import re
from collections.abc import Sequence
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from oarlock.data.parsing.scan import MISSING

Kind = Literal["sparse", "dense", "ignore"]

# `007` and `123e4567` are numbers only by accident, so a leading zero and a bare exponent do not count.
_NUMBER = re.compile(r"[+-]?(((0|[1-9]\d*)([.,]\d*)?|[.,]\d+)([eE][+-]\d{1,3})?|\d[.,]\d+[eE]\d{1,2}|[1-9][eE]\d)")
_WHOLE = re.compile(r"[+-]?\d+([.,]0*)?")
_ID_WORD = re.compile(
    "id|ids|uid|uuid|guid|key|code|hash|sku|zip|zipcode|postcode|no|user|customer|member|account|item|product|"
    "movie|song|video|ad|advertiser|creative|placement|publisher|site|domain|app|device|shop|store|seller|brand|"
    "category|cat|type|channel|city|region|country|ip|session"
)
_CALENDAR_WORDS = ("hour", "weekday", "dow", "month")
_MEASURE_WORD = re.compile(
    "age|amount|avg|balance|clicks|cnt|cost|count|days|distance|duration|gain|height|hours|income|len|length|loss|"
    "max|mean|min|minutes|ms|n|num|pct|per|price|qty|quantity|rate|ratio|revenue|salary|score|seconds|size|spend|"
    "sum|time|timestamp|total|ts|value|views|weight|width|years"
)
_ENOUGH_ROWS = 20


def judge(name: str, cells: Sequence[str], clicks: NDArray[np.bool_]) -> tuple[Kind, str]:
    """The kind of a column, and the reason. `clicks` has the label of each cell's row."""
    rows = [row for row, cell in enumerate(cells) if cell.casefold() not in MISSING]
    present = [cells[row] for row in rows]
    distinct = set(present)
    if not present:
        return "ignore", "empty in the rows sampled"
    unique = len(present) >= max(_ENOUGH_ROWS, len(cells) // 2) and len(distinct) >= 0.995 * len(present)
    as_id: Kind = "ignore" if unique else "sparse"
    words = re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold()) or [""]
    others = {cell for cell in distinct if not _NUMBER.fullmatch(cell)}
    measure_word = any(map(_MEASURE_WORD.fullmatch, words))
    named_id = (
        _ID_WORD.fullmatch(words[-1])
        or words[0] == "id"
        or re.fullmatch(r"C\d+|(user|item|movie|ad)id", name, re.I)
        # "Flight number" names a flight, and "number of flights" counts them.
        or (len(words) > 1 and words[-1] in ("number", "nbr", "nr") and not measure_word)
    )
    if others:
        # A few words among numbers are damage, which the reader will report. Codes among them are ids.
        rare = sum(cell in others for cell in present) <= max(len(present) // 50, len(present) >= _ENOUGH_ROWS)
        if named_id or not rare or any(re.fullmatch(r"[0-9a-fA-F]+", cell) for cell in others):
            if not named_id and all(re.fullmatch(r"[+-]?[\d.,\s]*\d[.,\s]\d{3}([.,]\d+)?", cell) for cell in others):
                return "dense", "numbers"
            return as_id, "unique to each row" if unique else "text"
        rows = [row for row in rows if cells[row] not in others]
        present = [cells[row] for row in rows]
        distinct = distinct - others
    if not all(_WHOLE.fullmatch(cell) for cell in distinct):
        return "dense", "numbers"
    numbers = np.array([float(cell.replace(",", ".")) for cell in present])
    low = numbers.min()
    high = numbers.max()
    one_length = low > 0 and len(f"{low:.0f}") == len(f"{high:.0f}")
    measured = not named_id and bool(measure_word or re.fullmatch(r"I\d+", name))
    if unique:
        counts_rows = (np.diff(numbers) > 0).all() or high - low < 2 * len(numbers)
        if named_id or counts_rows or (not measured and high >= 1e7):
            return "ignore", "unique to each row"
    elif named_id:
        return "sparse", "whole numbers, named as ids are"
    elif words[-1] in _CALENDAR_WORDS and not measured:
        return "sparse", "part of a date"
    elif not measured and len(distinct) > 1:
        if high >= 1e15 or (one_length and low >= 1000 and (low >= 1e7 or len(distinct) <= len(present) / 2)):
            return "sparse", "whole numbers that look like codes"
        if _is_jagged(numbers, clicks[rows]):
            return "sparse", "whole numbers whose order says nothing about the label"
    return "dense", "numbers"


def _is_jagged(numbers: NDArray[np.float64], clicks: NDArray[np.bool_]) -> bool:
    """Whether neighbouring values differ in click rate well beyond chance, and about as much as any two do."""
    _, which, counts = np.unique(numbers, return_inverse=True, return_counts=True)
    rates = np.bincount(which, clicks) / counts
    mean = clicks.mean()
    rates = rates[counts >= 3]
    counts = counts[counts >= 3]
    if len(counts) < 12 or not counts.max() < len(numbers) / 2 < counts.sum() or not 0 < mean < 1:
        return False
    variance = mean * (1 - mean)
    neighbours = np.mean(np.diff(rates) ** 2 / (variance * (1 / counts[1:] + 1 / counts[:-1])))
    overall = np.mean((rates - mean) ** 2 * counts / variance)
    return bool(neighbours - 1 > max(6 / np.sqrt(len(counts)), 0.6 * (overall - 1)))
