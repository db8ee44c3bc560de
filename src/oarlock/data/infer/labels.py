"""Working out from a sample which of a label's values mean 1."""

import collections
import re
from collections.abc import Sequence

from oarlock.data.names import listed
from oarlock.data.parsing.scan import MISSING
from oarlock.data.schema import LABEL_WORDS, Schema, label_word
from oarlock.errors import DataError

_NEGATION = re.compile(r"[未不没沒无無非否负負]|失[败敗]|(no|not|non)[ _-]|neg(ative)?$|fail(ed|ure)?$")
_PREFIXES = ("no", "not", "non", "un", "dis", "in")


def with_label(file: str, label: str, cells: Sequence[str], given: Schema, notes: list[str]) -> Schema:
    """`given`, with the label and what its values mean."""
    schema = given.replace(label=label, sparse=[f"not {label}"])  # The default slot, `ids`, could be the label's name.
    counts = collections.Counter[str]()
    spellings: dict[str, str] = {}
    for text, count in collections.Counter(cells).most_common():
        if text.casefold() not in MISSING:
            counts[spellings.setdefault(label_word(text), text)] += count
    seen = listed(map(repr, counts), 8) or "nothing"
    meanings = [schema.label_value(text) for text in counts]
    # A stray value beside two common ones is a bad row, which the reader will place.
    common = [text for text, count in counts.most_common() if count > max(len(cells) / 100, 1) or len(counts) <= 2]
    if len(counts) == 1 and meanings[0] is not None:
        notes.append(f"Warning: the {len(cells):,} rows sampled have only one class, {seen}.")
    if schema.positive:
        others = [text for text in common if schema.label_value(text) != 1]
        if 1 not in meanings:
            notes.append(
                f"None of the {len(cells):,} labels sampled is {' or '.join(schema.positive)}: they are {seen}."
            )
        elif len(others) == 1 and len(counts) - meanings.count(1) <= 4 and not schema.negative:
            notes.append(f"The label {others[0]!r} means 0, and a third value is a bad row; `negative` can list more.")
            return schema.replace(negative=others)
        return schema
    if common and None not in meanings[: len(common)] and not {"0", "-1"} <= set(map(label_word, common)):
        return schema
    if len(common) != 2 or len(counts) > 5:
        raise DataError(
            f"{file}, column {label!r}: expected a label with two values, found {seen}; "
            "list those that mean 1 with `positive` (--positive). "
            f"For a job to predict the number or retrieve the id, --set tasks.{label}.loss=mse or =softmax"
        )
    zero, one = common
    why = "being rarer than"
    if _is_negative(one, zero) and not _is_negative(zero, one):
        one, zero = common
        why = "being the value other than"
    notes.append(f"The label {one!r} means 1, {why} {zero!r}; `positive` (--positive) changes that.")
    return schema.replace(positive=[one], negative=[zero])


def _is_negative(text: str, other: str) -> bool:
    """Whether a label's value says no, by itself or as `unpaid` does beside `paid`."""
    word = label_word(text)
    denies_other = word.removesuffix(label_word(other)).rstrip(" _-") in _PREFIXES
    return LABEL_WORDS.get(word) == 0 or denies_other or bool(_NEGATION.match(word))
