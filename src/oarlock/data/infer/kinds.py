"""Judging from a sample whether a column holds ids, measurements, or nothing to learn from."""

import re
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from oarlock.data.parsing.respell import has_lost_digits
from oarlock.data.parsing.scan import MISSING
from oarlock.errors import DataError

Kind = Literal["sparse", "dense", "ignore"]
Doubles = NDArray[np.float64]

# `007` and `123e4567` are numbers only by accident, so a leading zero and a bare exponent do not count.
NUMBER = re.compile(r"[+-]?(((0|[1-9]\d*)([.,]\d*)?|[.,]\d+)([eE][+-]\d{1,3})?|\d+[.,]\d+[eE]\d{1,2}|[1-9][eE]\d)")
_GROUPED_NUMBER = re.compile(r"[+-]?[\d.,\s]*\d[.,\s]\d{3}([.,]\d+)?")
_AMOUNT = re.compile(r"-?[$€£¥￥₹] ?-?[\d.,]+|-?[\d.,]+ ?[$€£¥￥₹%元]|-?\d+[.,]\d+ ?[^\W\d]{1,3}")
_ID_WORD = re.compile(
    "id|ids|uid|uuid|guid|key|code|hash|sku|zip|zipcode|postcode|no|user|customer|member|account|item|product|"
    "movie|song|video|ad|advertiser|creative|placement|publisher|site|domain|app|device|shop|store|seller|brand|"
    "category|cat|type|channel|city|region|country|ip|session"
)
_CALENDAR_WORDS = ("hour", "weekday", "dow", "month")
_TIME_WORDS = {"time", "timestamp", "ts", "date", "datetime", "epoch", "unix", "at", "created", "updated"}
_MEASURE_WORD = re.compile(
    "age|amount|avg|balance|clicks|cnt|cost|count|days|distance|duration|gain|height|hours|income|len|length|loss|"
    "max|mean|min|minutes|ms|n|num|pct|per|price|qty|quantity|rate|ratio|revenue|salary|score|seconds|size|spend|"
    "sum|time|timestamp|total|ts|value|views|weight|width|years"
)
# In Chinese the last word of a name says what it is. Each of these endings stands for an English word.
_CHINESE_ENDINGS = {
    "id": "[号號码碼]|标识|標識|用[户戶]|会员|會員|客[户戶]|商品|物品|店[铺鋪]|商家|品牌|[类類][目别別型]?|"
    "渠道|城市|地[区區]|省份?|[广廣]告[位主]?|设备|設備|视频|視頻|作者|邮编",
    "hour": "小[时時]|星期|月份",
    "time": "[时時][间間]戳?|日期",
    "count": "[数數量额額价價率龄齡长長度分比]|[价價]格|收入|距[离離]|年[纪紀]",
}
# What pandas calls an index without a name: in Parquet, and in a CSV file that it has read back.
_ROW_INDEX = re.compile(r"__index_level_\d+__|Unnamed: 0(\.\d+)?")
_ENOUGH_ROWS = 20
_YEAR = 365 * 86400
_UNIX_TIMES = 20 * _YEAR, 70 * _YEAR  # From 1990 to 2040.


class _Name(NamedTuple):
    """What a column's name says about its values."""

    is_id: bool
    is_measure: bool
    is_time: bool
    is_calendar: bool
    is_generated: bool

    @classmethod
    def of(cls, name: str) -> "_Name":
        words = re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold())
        words += [word for word, ending in _CHINESE_ENDINGS.items() if re.search(f"({ending})$", name)]
        words = words or [""]
        has_measure = any(map(_MEASURE_WORD.fullmatch, words))
        is_id = bool(
            _ID_WORD.fullmatch(words[-1])
            or (words[0] == "id" and name[:2].casefold() == "id")
            or re.fullmatch(r"C\d+|(user|item|movie|ad)id", name, re.I)
            # "Flight number" names a flight, and "number of flights" counts them.
            or (len(words) > 1 and words[-1] in ("number", "nbr", "nr") and not has_measure)
        )
        is_measure = not is_id and bool(has_measure or re.fullmatch(r"I\d+", name))
        is_time = not is_id and not _TIME_WORDS.isdisjoint(words)
        is_calendar = words[-1] in _CALENDAR_WORDS and not is_measure
        return cls(is_id, is_measure, is_time, is_calendar, bool(re.fullmatch(r"(column|_c)?\d+", name)))


def judge(name: str, cells: Sequence[str], clicks: NDArray[np.bool_]) -> tuple[Kind, str]:
    """The kind of a column, and the reason. `clicks` has the label of each cell's row."""
    rows = [row for row, cell in enumerate(cells) if cell.casefold() not in MISSING]
    distinct = {cells[row] for row in rows}
    if not rows:
        return "ignore", "empty in the rows sampled"
    if _ROW_INDEX.fullmatch(name):  # It would give the label away if the rows were ever sorted by that.
        return "ignore", "pandas' row index"
    named = _Name.of(name)
    unique = len(rows) >= max(_ENOUGH_ROWS, len(cells) // 2) and len(distinct) >= 0.995 * len(rows)
    if others := {cell for cell in distinct if not NUMBER.fullmatch(cell)}:
        # A few words among numbers are damage, which the reader will report. Codes among them are ids.
        rare = sum(cells[row] in others for row in rows) <= max(len(rows) // 50, len(rows) >= _ENOUGH_ROWS)
        rare |= len(others) <= 2 and sum("." in cell for cell in distinct - others) > _ENOUGH_ROWS  # `-` or `inf`.
        if named.is_id or not rare or any(re.fullmatch(r"[0-9a-fA-F]+", cell) for cell in others):
            if not named.is_id and all(map(_GROUPED_NUMBER.fullmatch, others)):
                return "dense", "numbers"
            are_many = len(others) > max(len(rows) / 2, _ENOUGH_ROWS)
            if not named.is_id and are_many and all(map(_AMOUNT.fullmatch, others)):
                raise DataError(
                    f"column {name!r}: expected plain numbers, found {min(others)!r}, which has a unit. "
                    "Remove the unit, or name the column in --ignore or --sparse"
                )
            return ("ignore", "unique to each row") if unique else ("sparse", "text")
        rows = [row for row in rows if cells[row] not in others]
    numbers = to_numbers([cells[row] for row in rows])
    if not named.is_id and _is_unix_time(numbers, named.is_time):
        return "dense", "Unix times"
    if not np.isfinite(numbers).all() or (numbers % 1).any():
        return "dense", "numbers"
    if not unique and not named.is_measure and 2 * sum(map(has_lost_digits, distinct)) > len(distinct):
        return "sparse", "ids that were written as floats"  # The reader will refuse them.
    return _judge_whole(named, numbers, clicks[rows], unique)


def to_numbers(cells: Sequence[str]) -> Doubles:
    """The values of those cells that are numbers."""
    return np.array([float(cell.replace(",", ".")) for cell in cells if NUMBER.fullmatch(cell)])


def origin(numbers: NDArray[np.floating]) -> int:
    """What to subtract from numbers that lie close together and far from zero, where float32 is coarse. Or else 0."""
    known = numbers[np.isfinite(numbers) & (numbers != 0)]  # 0 often stands for a missing time.
    if known.max(initial=0) < 2**20:
        return 0
    low, middle, high = np.quantile(known.astype(np.float64), [0.05, 0.5, 0.95])
    return int(middle) if 2**20 <= low < 2**62 and high - low < low else 0


def _judge_whole(named: _Name, numbers: Doubles, clicks: NDArray[np.bool_], unique: bool) -> tuple[Kind, str]:
    """The kind of a column of whole numbers. `unique` says that hardly any of them repeats."""
    values, which, counts = np.unique(numbers, return_inverse=True, return_counts=True)
    low = values[0]
    high = values[-1]
    if unique:
        counts_rows = (np.diff(numbers) > 0).all() or high - low < 2 * len(numbers)
        # Shuffled row numbers never repeat. As many measurements within that range would, by chance alone.
        chance_repeats = len(numbers) ** 2 / (2 * (high - low + 1))
        never_repeats = chance_repeats > 10 * (len(numbers) - len(values) + 1)
        if named.is_id or counts_rows or (not named.is_measure and (high >= 1e7 or never_repeats)):
            return "ignore", "unique to each row"
    elif named.is_id:
        return "sparse", "whole numbers, named as ids are"
    elif named.is_calendar:
        return "sparse", "part of a date"
    elif not named.is_measure and len(values) > 1:
        one_length = low >= 1000 and len(f"{low:.0f}") == len(f"{high:.0f}")
        if high >= 1e15 or (one_length and (low >= 1e7 or len(values) <= len(numbers) / 2)):
            return "sparse", "whole numbers that look like codes"
        rates = np.bincount(which, clicks) / counts
        if _has_jagged_rates(rates, counts):
            return "sparse", "whole numbers whose order says nothing about the label"
        if _is_numbering(values, rates, counts, named.is_generated):
            return "sparse", "whole numbers that are spread as ids are"
    return "dense", "numbers"


def _is_unix_time(numbers: Doubles, named: bool) -> bool:
    """Whether the numbers are Unix times. Unless the column is `named` as a time, long ids must not pass for them."""
    times = numbers[numbers > 0]
    for unit in (1, 1e3, 1e6, 1e9) if named else (1, 1e3):
        seconds = times / unit
        if len(seconds) and _UNIX_TIMES[0] < seconds.min() and seconds.max() < _UNIX_TIMES[1]:
            counts_from_round_number = 1e9 <= seconds.min() < 1.0001e9
            varies = 20 * len(np.unique(seconds)) > len(seconds) or not (seconds % 60).any()
            return named or bool(varies and np.ptp(seconds) < 25 * _YEAR and not counts_from_round_number)
    return False


def _has_jagged_rates(rates: Doubles, counts: NDArray[np.int64]) -> bool:
    """Whether neighbouring values differ in click rate well beyond chance, and about as much as any two do."""
    rows = counts.sum()
    mean = (rates * counts).sum() / rows
    rates = rates[counts >= 3]
    counts = counts[counts >= 3]
    if len(counts) < 12 or not counts.max() < rows / 2 < counts.sum() or not 0 < mean < 1:
        return False
    variance = mean * (1 - mean)
    neighbours = np.mean(np.diff(rates) ** 2 / (variance * (1 / counts[1:] + 1 / counts[:-1])))
    overall = np.mean((rates - mean) ** 2 * counts / variance)
    return bool(neighbours - 1 > max(6 / np.sqrt(len(counts)), 0.6 * (overall - 1)))


def _is_numbering(values: Doubles, rates: Doubles, counts: NDArray[np.int64], nameless: bool) -> bool:
    """Whether many repeated values number some things. A quantity has a smooth, humped histogram or round values."""
    rows = counts.sum()
    are_round = counts[values % 5 == 0].sum() > 0.4 * rows
    if not (20 if nameless else 100) <= len(values) <= 0.8 * rows or values[0] < 0 or are_round:
        return False
    # Some things are far more popular than the next in number. By chance alone this median is about 0.45.
    following = np.append(counts[1:] * (np.diff(values) == 1), 0)
    common = counts + following >= 6
    gaps = ((counts - following) ** 2 / (counts + following))[common]
    if len(gaps) >= 100 and 2 * counts[common].sum() > rows and np.median(gaps) > 2:
        return True
    # Older things have lower numbers, so ids may follow the label too. A trend rules out ids only in a named column.
    has_trend = np.ptp(rates) > 0 and abs(np.corrcoef(values, rates)[0, 1]) > 4 / np.sqrt(len(values))
    bins, _ = np.histogram(values, 4, weights=counts)
    return bool(bins.max() < 2 * bins.min() and (nameless or not has_trend))
