"""What the parsers of the text formats do with each column, as a table that a kernel can read."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from oarlock.data.parsing.plan import ParsePlan
from oarlock.data.parsing.scan import Floats, Ints, Text

SLOT, PLACE, WIDTH, SPAN, ONLY_ONE, ORIGIN = range(6)


class Roles:
    """For each column: its slot, its place and width among the numbers, its span of text, and so on. -1 is none."""

    def __init__(self, plan: ParsePlan, columns: Sequence[str]) -> None:
        self._plan = plan
        slots = {name: slot for slot, name in enumerate(plan.schema.slot_names)}
        span_of = {name: span for span, name in enumerate(dict.fromkeys(plan.texts))}
        self._spans = np.array([span_of[name] for name in plan.texts], np.int64)
        self._distinct = len(span_of)
        single = (*plan.schema.label_names, plan.schema.group)
        origin = plan.schema.origin_of
        rows = [
            (slots.get(name, -1), *plan.numbers.get(name, (-1, 1)), span_of.get(name, -1), name in single, origin(name))
            for name in columns
        ]
        self.table = np.array(rows, np.int64).reshape(len(columns), 6)

    def outputs(self, sizes: Ints) -> tuple[Floats, NDArray[np.int32], Ints, Ints]:
        """Numbers, counts, ids and spans to fill from lines of these sizes. An id takes two bytes or more."""
        rows = len(sizes)
        return (
            np.full((rows, self._plan.width), np.nan, np.float32),
            np.zeros((rows, len(self._plan.schema.slot_names)), np.int32),
            np.empty(int(sizes.sum()) // 2 + rows, np.int64),
            np.zeros((2, rows, self._distinct), np.int64),
        )

    def spans(self, text: Text, spans: Ints) -> tuple[Text, Ints, Ints]:
        """The spans that a kernel found, as the plan wants them."""
        return text, spans[0][:, self._spans], spans[1][:, self._spans]
