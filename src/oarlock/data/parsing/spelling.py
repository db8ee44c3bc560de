"""How the ids of some data are written, and so which ids values get once a tool has given them a type.

pandas reads `007` as 7, `01/22/2025` as a timestamp and `NA` as missing. A model stores its `Spelling`, so that each
is either turned back into its text, or refused.
"""

import datetime
import re
import threading
import unicodedata
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from oarlock.data.parsing import traits
from oarlock.data.parsing.block import gather
from oarlock.data.parsing.cells import Cells
from oarlock.data.parsing.faults import Faults, quoted
from oarlock.data.parsing.hashing import seeds_of
from oarlock.data.parsing.respell import has_lost_digits, usual_spelling
from oarlock.data.parsing.scan import Ints
from oarlock.data.schema import HASH_NAMES, Schema
from oarlock.errors import ConfigError, DataError

AS_TEXT = "Read the column as text, as with dtype=str in pandas"

_DAYS = (
    *("%Y/%m/%d", "%Y/%-m/%-d", "%Y%m%d", "%Y.%m.%d", "%Y-%m", "%Y-%-m-%-d", "%Y年%-m月%-d日", "%Y年%m月%d日"),
    *("%m/%d/%Y", "%-m/%-d/%Y", "%m/%d/%y", "%-m/%-d/%y", "%m-%d-%Y", "%b %d, %Y", "%b %-d, %Y", "%B %-d, %Y"),
    *("%d/%m/%Y", "%-d/%-m/%Y", "%d/%m/%y", "%d-%m-%Y", "%d.%m.%Y", "%d %b %Y", "%-d %b %Y", "%d-%b-%Y", "%d-%b-%y"),
)
_CLOCKS = ("", " %H:%M:%S", " %H:%M", " %-H:%M")
_DATE_LIKE = re.compile(r"(19|20)\d\d[01]\d[0-3]\d|\w{1,9}[ ./年-]\w{1,3}([ ,./月-]+\d{1,4}日?)?( [\d:]{4,8})?")
_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d([T ]\d\d:.*)?")
_DATES_TRIED = 64
_SHORTEST_DATE = len("1/2/25")
_LEARNING = threading.Lock()  # Not one for each spelling, since a model that holds one can be copied.


class ColumnError(DataError):
    """Something is wrong with a whole column. Whoever knows the file adds its name."""


class Spelling:
    """The version of the id hash, and what the ids of each slot have looked like so far.

    Attributes:
        respelled: The slots that have had an id on which the versions of the hash differ.
    """

    def __init__(
        self, slots: Sequence[str], spaces: tuple[str, ...], separators: tuple[str, ...], version: int | None
    ) -> None:
        if version is not None and version not in HASH_NAMES:
            raise ConfigError(f"hash_version must be {' or '.join(map(str, HASH_NAMES))}, not {version!r}")
        self.version = version or max(HASH_NAMES)
        self.slots = slots
        self.respelled: set[str] = set()
        self._spaces = spaces
        self._separators = separators
        self._traits = np.zeros(len(self.slots), np.int64)
        self._date_formats: dict[int, list[str]] = {}  # By slot, those that fit all its dates so far.
        self._learns = True

    @classmethod
    def of(cls, schema: Schema, version: int | None = None) -> "Spelling":
        """For data that has yet to be read."""
        return cls(
            schema.slot_names, schema.hash_spaces, tuple(map(schema.list_separator_of, schema.slot_names)), version
        )

    @classmethod
    def stored(cls, schema: Schema, hash_name: str, described: Mapping[str, Sequence[str]]) -> "Spelling":
        """A model's spelling, from what `describe` gave. The values that it is then asked about do not change it."""
        versions = {name: version for version, name in HASH_NAMES.items()}
        spelling = cls.of(schema, versions[hash_name])
        spelling._add(described)
        spelling._learns = False
        return spelling

    def describe(self) -> dict[str, list[str]]:
        """The traits and date formats of each slot, as JSON. They hold none of the data."""
        return {
            name: [*self._named_traits(slot), *self._date_formats.get(slot, ())]
            for slot, name in enumerate(self.slots)
            if self._traits[slot]
        }

    def follow(self, trained: "Spelling") -> None:
        """Go on from the data that a model was trained on."""
        self.version = trained.version
        self._add(trained.describe())

    def ids(
        self, cells: Cells, faults: Faults, first: int = 0, numeric: Container[int] = ()
    ) -> tuple[Ints, NDArray[np.int32]]:
        """The ids of the slots from number `first` on, row by row, and how many each cell has.

        `numeric` has the slots whose text was made from numbers.
        """
        slots = slice(first, first + cells.first.shape[1])
        spaces = self._spaces[slots]
        ids, counts, found, unusual = cells.hashed(spaces, self._separators[slots])
        if len(unusual):
            self._respell(cells, ids, unusual, faults, first)
        known = self._traits[slots]
        if not self._date_formats and (found == known).all():
            return ids, counts
        widths = known >> traits.PADDED & traits.LENGTHS
        for column in np.flatnonzero(widths).tolist():
            self._check_padding(first + column, cells, column, int(found[column]), numeric)
        for column in np.flatnonzero(((known ^ found) >> traits.ISO_DATE) & 1).tolist():
            self._check_dates(first + column, cells, column)
        if self._learns:
            self._learn(cells, found, first)
        return ids, counts

    def has(self, slots: int | slice, trait: int) -> bool:
        """Whether some id of these slots has had a trait."""
        return bool((self._traits[slots] & 1 << trait).any())

    def missing_words(self) -> dict[str, list[str]]:
        """For each slot with ids that pandas reads as missing: those, and "" if it has had empty cells too."""
        return {
            self.slots[slot]: [
                text for k, text in enumerate(("", *traits.MISSING_WORDS)) if self.has(slot, traits.EMPTY + k)
            ]
            for slot in np.flatnonzero(self._traits >> traits.FIRST_WORD).tolist()
        }

    def date_text(self, slot: int, date: datetime.date) -> str:
        """A parsed date as this slot writes it."""
        if self.has(slot, traits.ISO_DATE) or not self._traits[slot] & ~(1 << traits.EMPTY):
            return str(date)
        texts = {date.strftime(format) for format in self._date_formats.get(slot, ())}
        if len(texts) != 1:
            raise DataError(f"found the date {date}, and cannot tell how the training data wrote it. {AS_TEXT}")
        return texts.pop()

    def _named_traits(self, slot: int) -> list[str]:
        bits = int(self._traits[slot])
        return [name for bit, name in enumerate(traits.NAMES) if bits >> bit & 1]

    def _add(self, described: Mapping[str, Sequence[str]]) -> None:
        bits = {name: 1 << bit for bit, name in enumerate(traits.NAMES)}
        with _LEARNING:
            for slot, name in enumerate(self.slots):
                entries = described.get(name, ())
                self._traits[slot] |= sum(bits.get(entry, 0) for entry in set(entries))
                if formats := [entry for entry in entries if "%" in entry]:
                    self._date_formats[slot] = [
                        each for each in formats if each in self._date_formats.get(slot, formats)
                    ]

    def _respell(self, cells: Cells, ids: Ints, unusual: Ints, faults: Faults, first: int) -> None:
        """Give the unusual ids their usual spelling. Python sees each distinct one once."""
        places, starts, ends = unusual.T[:3]
        if (cells.text[starts] > ord("9")).all():  # No date or number is among them, and most text is NFC already.
            text = gather(cells.text, starts, ends).tobytes().decode(errors="replace")
            if unicodedata.is_normalized("NFC", text):
                return
        _, examples, which = np.unique(ids[places], return_index=True, return_inverse=True)
        usual_ids = ids[places[examples]].view(np.uint64)
        lost = np.zeros(len(examples), np.bool_)
        seeds = seeds_of(self._spaces)[:, 0].tolist()
        for k, (_, start, end, _, column) in enumerate(unusual[examples].tolist()):
            text = cells.text[start:end].tobytes().decode(errors="surrogateescape")
            lost[k] = has_lost_digits(text)
            if (usual := usual_spelling(text)) != text:
                self.respelled.add(self.slots[first + column])
                usual_ids[k] = xxhash.xxh64_intdigest(usual.encode(errors="surrogateescape"), seeds[first + column])
        if self.version > 1:
            ids[places] = usual_ids.view(np.int64)[which]
        damaged = unusual[lost[which]]

        def describe(row: int) -> str:
            _, start, end, _, column = damaged[damaged[:, 3].searchsorted(row)].tolist()
            return f"column {self.slots[first + column]!r}: {lost_digits(cells.text[start:end].tobytes().decode())}"

        faults.add(np.isin(np.arange(len(faults.bad)), damaged[:, 3]), describe)

    def _check_padding(self, slot: int, cells: Cells, column: int, found: int, numeric_slots: Container[int]) -> None:
        """Refuse codes that have lost their leading zeros. In text, one stray short code proves nothing."""
        known = int(self._traits[slot])
        padded = known >> traits.PADDED & traits.LENGTHS
        width = padded.bit_length() - 1  # That of the longest padded code so far.
        suspect_lengths = found & ((1 << width) - 1)
        if not suspect_lengths or found >> traits.PADDED & traits.LENGTHS:
            return
        numeric = slot in numeric_slots
        if not numeric:
            suspect_lengths &= ~(known | padded)  # Text of a length that the slot has had before is no surprise.
            if not suspect_lengths:
                return
        short = [text for text in cells.texts(column) if text.isdigit() and suspect_lengths >> len(text) & 1]
        if len(short) > (0 if numeric else 1):
            raise ColumnError(
                f"column {self.slots[slot]!r}: expected codes with their leading zeros or plus sign, {width} long as "
                f"in the training data, found {short[0]}. {AS_TEXT}"
            )

    def _check_dates(self, slot: int, cells: Cells, column: int) -> None:
        """Refuse dates that a tool has saved again in its own way, as pandas and spreadsheets do."""
        formats = self._date_formats.get(slot)
        if self.has(slot, traits.ISO_DATE) == bool(formats):
            return
        texts = list(filter(None, cells.texts(column, _DATES_TRIED)))
        dates = list(filter((_ISO_DATE if formats else _DATE_LIKE).fullmatch, texts))
        if 2 * len(dates) > len(texts) and (formats or _fitting_formats(dates, None)):
            example = datetime.datetime(2025, 1, 22, 9, 30).strftime(formats[0] if formats else "%Y-%m-%d")
            raise ColumnError(
                f"column {self.slots[slot]!r}: expected dates written as in the training data, like {example}, "
                f"found {dates[0]}. {AS_TEXT}"
            )

    def _learn(self, cells: Cells, found: Ints, first: int) -> None:
        """Keep the traits that were `found`, and narrow down each slot's date formats."""
        with _LEARNING:
            known = self._traits[first : first + len(found)]
            # Slots that have their first ids now, some of which are long enough to be dates.
            unseen = ((known & traits.LENGTHS) == 0) & ((found & traits.LENGTHS) >> _SHORTEST_DATE != 0)
            known |= found
            doubtful = [slot - first for slot, formats in self._date_formats.items() if len(formats) > 1]
            for column in {*np.flatnonzero(unseen).tolist(), *doubtful}.intersection(range(len(found))):
                texts = [text for text in cells.texts(column, _DATES_TRIED) if _DATE_LIKE.fullmatch(text)]
                if formats := _fitting_formats(texts, self._date_formats.get(first + column)):
                    self._date_formats[first + column] = formats


class Origin(NamedTuple):
    """What a batch was read with. A model that is trained on it stores this."""

    schema: Schema
    format: str
    spelling: Spelling


def lost_digits(text: str) -> str:
    """The message for an id that has been rounded."""
    return (
        f"expected an id, found {quoted(text)}, a float that has lost its last digits, so that different ids have "
        f"become one. {AS_TEXT}, before any step that makes floats of it"
    )


def _fitting_formats(texts: Sequence[str], formats: Iterable[str] | None) -> list[str]:
    """The date formats that give back most of the texts exactly."""

    def fits(text: str, format: str) -> bool:
        try:
            return datetime.datetime.strptime(text, format.replace("%-", "%")).strftime(format) == text
        except ValueError:
            return False

    if not texts:
        return []
    if formats is None:
        clocks = _CLOCKS[1:] if ":" in texts[0] else _CLOCKS[:1]
        formats = (day + clock for day in _DAYS for clock in clocks if fits(texts[0], day + clock))
    hits = {format: sum(fits(text, format) for text in texts) for format in formats}
    return [format for format, count in hits.items() if count == max(hits.values()) > len(texts) / 2]
