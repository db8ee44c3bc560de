"""What the columns of a dataset mean."""

import collections
import copy
import difflib
import inspect
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import Any

from oarlock.data import names
from oarlock.errors import ConfigError

FORMATS = ("csv", "parquet", "jsonl", "multislot", "slot", "slot_reversed", "libsvm", "libffm")
HASHED = ("csv", "parquet", "jsonl")  # These name their columns, and hash the text of an id.
WEIGHTED = ("libsvm", "libffm")

HASH_NAMES = {1: "xxh64(text, seed=xxh64(space))", 2: "xxh64(usual_spelling(text), seed=xxh64(space))"}
"""What stored models call each version of the hash that turns text into ids. A version can never change."""

LABEL_WORDS = dict.fromkeys(("1", "true", "t", "yes", "y", "是", "有", "真", "对", "對"), 1.0)
LABEL_WORDS |= dict.fromkeys(
    ("0", "-1", "false", "f", "no", "n", "否", "不是", "无", "無", "没有", "沒有", "假", "错", "錯"), 0.0
)


class Schema:
    """What the columns of a dataset mean. In any list of names, `C1..C26` stands for a range.

    Args:
        label: A name, a list of names (labels are then `[rows, n]`), or None.
        dense: Columns of numbers. `name[n]` is n wide.
        sparse: Columns of ids. With neither `dense` nor `sparse` there is one slot, `ids`, as libsvm needs.
        columns: The order of the columns in files that do not name them. By default that of the
            first file's header, or else: label, dense, sparse.
        positive: The label values that mean 1. 0/1, -1/1, true/false, t/f, yes/no, y/n and 是/否 need none.
        negative: The label values that mean 0. Left out, every value that is not `positive` does.
        continuous: The labels that are any number, such as a rating, and not 0 or 1.
        nullable: The labels that a row may lack. They are then NaN, where otherwise the row is a bad one.
        weight: The column of sample weights.
        group: The column that groups rows, for grouped AUC.
        keep: Columns to carry along as text.
        ignore: Columns to drop.
        shared: Lists of sparse columns whose ids are hashed in one space, which takes the first one's name.
        separator: What separates the fields of a CSV row, such as "::". By default each file's start decides.
        quoting: Whether `"` quotes a CSV field. By default it does, but not around what look like whole rows.
        list_separator: What separates the values in a multi-valued cell, or a dict of that for each such column.
            "[,]" is for lists in brackets, such as `['a', 'b']`.
        pad_short_rows: Whether a CSV row may leave out its empty last fields. By default each file's start decides.
        encoding: That of the text, such as "gbk". By default UTF-8. A byte-order mark overrules it.
        optional: Features that may be absent from all the files, or from a table, and are then missing values.
        origins: A whole number to subtract from each of some dense columns, so that float32 holds a Unix time well.

    Attributes:
        label_names: The labels' names, with ranges written out.
        slot_names: The same for the slots, in the order of `batch.sparse`.
        dense_names: A name for each column of `batch.dense`.
        dense_width: How many of those there are.

    Examples:
        >>> schema = oarlock.Schema(label="label", dense=["dense[13]"], sparse=["C1..C3", "user"])
        >>> schema.slot_names
        ('C1', 'C2', 'C3', 'user')
    """

    def __init__(
        self,
        label: str | Sequence[str] | None = None,
        dense: Sequence[str] = (),
        sparse: Sequence[str] = (),
        *,
        columns: Sequence[str] | None = None,
        positive: Sequence[str | float] | None = None,
        negative: Sequence[str | float] | None = None,
        continuous: Sequence[str] = (),
        nullable: Sequence[str] = (),
        weight: str | None = None,
        group: str | None = None,
        keep: Sequence[str] = (),
        ignore: Sequence[str] = (),
        shared: Sequence[Sequence[str]] = (),
        separator: str | None = None,
        quoting: bool | None = None,
        list_separator: str | Mapping[str, str] | None = None,
        pad_short_rows: bool | None = None,
        encoding: str | None = None,
        optional: Sequence[str] = (),
        origins: Mapping[str, int] | None = None,
    ) -> None:
        texts = {"weight": weight, "group": group, "separator": separator}
        if isinstance(list_separator, Mapping):
            texts |= {f"list_separator of {name!r}": text or "" for name, text in list_separator.items()}
            list_separator = dict(list_separator) or None
        else:
            texts["list_separator"] = list_separator
        for key, text in texts.items():
            if text is not None and not (isinstance(text, str) and text):
                raise ConfigError(f"{key} must be one string that is not empty, not {text!r}")
        for key, flag in {"quoting": quoting, "pad_short_rows": pad_short_rows}.items():
            if not isinstance(flag, bool | None):
                raise ConfigError(f"{key} must be True, False or None, not {flag!r}")
        self.encoding = _check_encoding(encoding)
        self.label = label if label is None or isinstance(label, str) else _entries(label)
        self.dense = _entries(dense)
        self.sparse = _entries(sparse)
        self.keep = _entries(keep)
        self.ignore = _entries(ignore)
        self.columns = _entries(columns) or None
        self.positive = list(map(str, _entries(positive))) or None
        self.negative = list(map(str, _entries(negative))) or None
        self.continuous = _entries(continuous)
        self.nullable = _entries(nullable)
        self.weight = weight
        self.group = group
        if any(isinstance(space, str) for space in _entries(shared)):
            raise ConfigError('shared is a list of lists, such as [["item", "history"]]')
        self.shared = [_entries(space) for space in _entries(shared)]
        self.separator = separator
        self.quoting = quoting
        self.list_separator = list_separator
        self.pad_short_rows = pad_short_rows
        self.optional = _entries(optional)
        self.origins = dict(origins) if origins else None

        self.label_names = names.expand("label", _entries(self.label))
        self.has_label_list = not isinstance(label, str) or len(self.label_names) > 1
        self.continuous_names = frozenset(names.expand("continuous", self.continuous))
        self.nullable_names = frozenset(names.expand("nullable", self.nullable))
        widths = [names.split_width(entry) for entry in names.expand("dense", self.dense)]
        self.dense_widths = dict(widths)
        self.dense_names = tuple(field for name, width in widths for field in names.fields_of(name, width))
        self.dense_width = len(self.dense_names)
        self.slot_names = names.expand("sparse", self.sparse) or (() if widths else ("ids",))
        self.keep_names = tuple(dict.fromkeys(names.expand("keep", self.keep)))
        self.ignore_names = names.expand("ignore", self.ignore)
        self.column_names = tuple(names.split_width(name)[0] for name in names.expand("columns", self.columns or ()))
        self.feature_names = (*(name for name, _ in widths), *self.slot_names)
        self.optional_names = frozenset(names.expand("optional", self.optional))
        features = set(self.feature_names)
        targets = (*self.label_names, self.weight, self.group)
        # The targets are the columns that training needs and scoring does not.
        self.target_names = tuple(dict.fromkeys(name for name in targets if name and name not in features))
        self.read_names = tuple(dict.fromkeys((*self.target_names, *self.feature_names, *self.keep_names)))
        self.hash_spaces = self._share_spaces()
        self._meanings = {label_word(word): 0.0 for word in self.negative or ()}
        self._meanings |= {label_word(word): 1.0 for word in self.positive or ()}
        self._check()

    def to_dict(self) -> dict[str, Any]:
        """The keyword arguments that rebuild this schema, as JSON or TOML can hold them."""
        return {key: copy.deepcopy(value) for key in _KEYS if (value := getattr(self, key)) not in (None, [])}

    def replace(self, **changes: Any) -> "Schema":
        """A copy with some arguments changed."""
        if unknown := sorted(changes.keys() - set(_KEYS)):
            near = difflib.get_close_matches(unknown[0], _KEYS, n=1, cutoff=0)
            raise ConfigError(f"a schema has no key {unknown[0]!r}. Did you mean {near[0]!r}?")
        return Schema(**self.to_dict() | changes)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Schema) and all(getattr(self, key) == getattr(other, key) for key in _KEYS)

    def __hash__(self) -> int:
        return hash(self.feature_names)

    def __repr__(self) -> str:
        return f"Schema({', '.join(f'{key}={value!r}' for key, value in self.to_dict().items())})"

    def list_separator_of(self, name: str) -> str:
        """What divides the cells of one column, or ""."""
        if isinstance(self.list_separator, Mapping):
            return self.list_separator.get(name, "")
        return self.list_separator or ""

    def origin_of(self, name: str) -> int:
        """What is subtracted from the numbers of one column."""
        return self.origins.get(name, 0) if self.origins else 0

    def label_value(self, text: str) -> float | None:
        """1.0 or 0.0 for the text of a label, and None if it means neither."""
        word = label_word(text)
        if not self.positive:
            return LABEL_WORDS.get(word)
        if word in self._meanings:
            return self._meanings[word]
        is_missing = word in ("", "?", "na", "n/a", "nan", "null")
        return None if self.negative or is_missing else 0.0

    def column_order(self, instance_id: bool = False, without: Container[str] = ()) -> tuple[str, ...]:
        """The order of the columns in a file that does not name them. Those in `without` come from elsewhere.

        With `instance_id`, one kept or ignored column that the order leaves out is taken to be the file's first.
        """
        order = tuple(
            name for name in self.column_names or (*self.label_names, *self.feature_names) if name not in without
        )
        placed = set(order)
        unplaced = [name for name in self.read_names if name not in placed and name not in without]
        leading = unplaced or [name for name in self.ignore_names if name not in placed and not self.columns]
        if instance_id and len(leading) == 1 and leading[0] in (*self.keep_names, *self.ignore_names):
            return (leading[0], *order)
        if unplaced:
            raise ConfigError(
                f"the file does not name its columns, and nothing says where {names.listed(unplaced)} would be; "
                "list every column in `columns`, in the file's order"
            )
        return order

    def _share_spaces(self) -> tuple[str, ...]:
        space_of: dict[str, str] = {}
        slots = set(self.slot_names)
        for space in self.shared:
            members = names.expand("shared", space)
            for name in members:
                if name not in slots or name in space_of:
                    problem = "twice" if name in space_of else "but sparse does not"
                    raise ConfigError(f"shared names {name!r} {problem}")
                space_of[name] = members[0]
        return tuple(space_of.get(name, name) for name in self.slot_names)

    def _check(self) -> None:
        roles = {
            "label": self.label_names,
            "dense": self.feature_names[: len(self.feature_names) - len(self.slot_names)],
            "sparse": self.slot_names,
            "weight": (self.weight,) if self.weight else (),
            "ignore": self.ignore_names,
        }
        role_of: dict[str, str] = {}
        for role, members in roles.items():
            for name in members:
                if name in role_of:
                    places = f"twice in {role}" if role_of[name] == role else f"in both {role_of[name]} and {role}"
                    raise ConfigError(f"the column {name!r} is {places}; give it one place")
                role_of[name] = role
        for name, count in collections.Counter(self.column_names).items():
            if count > 1:
                raise ConfigError(f"the column {name!r} is twice in columns; give each column a name of its own")
        for name, origin in (self.origins or {}).items():
            if self.dense_widths.get(name) != 1 or type(origin) is not int or abs(origin) >= 2**63:
                raise ConfigError(
                    f"origins gives {name!r} {origin!r}; it takes whole numbers for dense columns, 1 wide"
                )
        divided = self.list_separator if isinstance(self.list_separator, Mapping) else {}
        for key, named in (("optional", self.optional_names), ("list_separator", frozenset(divided))):
            if unknown := named - role_of.keys() - set(self.keep_names):
                raise ConfigError(f"{key} names {min(unknown)!r}, but neither dense nor sparse does")
        for key, named in (("continuous", self.continuous_names), ("nullable", self.nullable_names)):
            if unknown := named - set(self.label_names):
                raise ConfigError(f"{key} names {min(unknown)!r}, which is not a label")
        if self.separator and set(self.separator) & set('\n\r\0"'):
            raise ConfigError(f"separator cannot hold a line end, a NUL or a quote, as {self.separator!r} does")
        if self.negative and not self.positive:
            raise ConfigError("negative needs positive: list the label values that mean 1")
        if any(self._meanings[label_word(word)] for word in self.negative or ()):
            raise ConfigError("a label value is in both positive and negative")


_KEYS = tuple(inspect.signature(Schema).parameters)


def check_format(name: str | None) -> str | None:
    """Refuse a format that does not exist."""
    if name is not None and name not in FORMATS:
        hint = "; csv takes any separator" if name == "tsv" else ""
        raise ConfigError(f"there is no format {name!r}; the formats are {', '.join(FORMATS)}{hint}")
    return name


def _check_encoding(name: str | None) -> str | None:
    try:
        "".encode(name if name is not None else "utf-8")
    except (LookupError, TypeError, ValueError):
        raise ConfigError(f"encoding is {name!r}; give one that Python knows, such as gbk, cp1252 or utf-16") from None
    return name


def _entries(value: object) -> list[Any]:
    if value is None:
        return []
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]


def label_word(text: str) -> str:
    """One spelling for `>50K.` and `>50k`, and one for `+1`, `1.0` and `1,0`."""
    word = text.strip().casefold().removesuffix(".")
    try:
        return f"{float(word.replace(',', '.')) + 0.0:.17g}"
    except ValueError:
        return word
