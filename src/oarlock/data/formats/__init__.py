"""One reader for each file format. A reader turns a file into chunks, and parses only the rows asked for."""

import dataclasses
from collections.abc import Callable

from oarlock.data.parsing.block import Block
from oarlock.data.parsing.faults import Faults
from oarlock.data.parsing.scan import Ints


@dataclasses.dataclass(frozen=True)
class Chunk:
    """Consecutive rows of one file, counted but not yet parsed.

    Attributes:
        rows: How many there are.
        fraction: How much of the file lies before their end.
        parse: Parses the rows with these ascending numbers, each at most once. The block includes the bad ones.
        where: The file and line of a row.
    """

    rows: int
    fraction: float
    parse: Callable[[Ints], tuple[Block, Faults]]
    where: Callable[[int], str]
