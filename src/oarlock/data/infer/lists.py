"""Telling from a sample whether a column's cells are lists, and of what."""

import re
from collections.abc import Sequence

from oarlock.data.infer.kinds import NUMBER, Kind
from oarlock.data.parsing.cells import unbracketed
from oarlock.data.parsing.scan import MISSING

_ROWS = 2000
_HIVE = "\x02"  # What divides the items of a list in Hive's text files.
_WORD = re.compile(r"[\w.+#@/:&'-]+")
_NUMBER_STYLES = (
    NUMBER,
    re.compile(r"[+-]?(\d+|\d{1,3}(,\d{2,3})*,\d{3})(\.\d+)?"),  # 1,234.5
    re.compile(r"[+-]?(\d+|\d{1,3}([. ]\d{3})+)([.,]\d+)?"),  # 1.234,5 and 1 234,5
)
_CODE = re.compile(r"[A-Za-z_]*-?\d[\w.+-]*")


def separator_of(cells: Sequence[str]) -> str:
    """What divides the cells, as `Schema` takes it, or "" if they are no lists."""
    cells = [cell for cell in cells[:: len(cells) // _ROWS + 1] if cell.casefold() not in MISSING]
    if not cells:
        return ""
    bracketed = [cell[1:-1].strip() for cell in cells if cell[0] + cell[-1] == "[]"]
    if 2 * len(bracketed) > len(cells) and not any(cell.startswith(("{", "[")) for cell in bracketed):
        # NumPy writes `[1 2]`, but the space in `['New York']` divides nothing.
        only_spaces = any(" " in cell for cell in bracketed) and not any("," in cell for cell in bracketed)
        single_texts = all(re.fullmatch(r"""('[^']*'|"[^"]*")?""", cell) for cell in bracketed)
        return "[ ]" if only_spaces and not single_texts else "[,]"
    for separator in ("|", _HIVE):
        if 100 * sum(separator in cell for cell in cells) > len(cells):
            return separator
    return next((separator for separator in ";,^ " if _divides(separator, cells)), "")


def items_of(cell: str, separator: str) -> list[str]:
    """The values in one cell."""
    inner = unbracketed(separator)
    cell = cell.removeprefix("[").removesuffix("]") if inner != separator else cell
    return [item for piece in cell.split(inner) if (item := piece.strip())]


def judge(cells: Sequence[str], separator: str, numbers: bool = False) -> tuple[Kind, str, int]:
    """The kind of a column of lists, the reason, and its width. They hold `numbers` if any has a decimal point."""
    lists = [items_of(cell, separator) for cell in cells if cell.casefold() not in MISSING]
    values = {item for items in lists for item in items if item.casefold() not in MISSING}
    if not numbers and not (all(map(NUMBER.fullmatch, values)) and any("." in value for value in values)):
        return "sparse", "lists", 1
    widths = set(map(len, lists)) - {0}
    if len(widths) == 1:
        return "dense", "lists of numbers", widths.pop()
    if not numbers and all(float(value) % 1 == 0 for value in values if "," not in value):
        return "sparse", "lists", 1
    return "ignore", "lists of numbers that differ in length", 1


def _divides(separator: str, cells: list[str]) -> bool:
    """Whether a mark divides lists. It may also be within one value, as in `Portland, OR`, `1,5` and prose."""
    lists = [items_of(cell, separator) for cell in cells]
    longer = [items for items in lists if len(items) > 1]
    if 10 * len(longer) <= len(lists) or any(all(map(style.fullmatch, cells)) for style in _NUMBER_STYLES):
        return False
    values = {item for items in lists for item in items}
    if not all(map((_CODE if separator == " " else _WORD).fullmatch, values)):
        return False
    if len(set(map(len, lists))) > 2 or (len(lists[0]) > 2 and all(map(NUMBER.fullmatch, values))):
        return True
    # In a list the same value comes in any place.
    return 2 * len({items[0] for items in lists if items} & {items[-1] for items in longer}) > len(values)
