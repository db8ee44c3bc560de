"""A strict reader of Chrome's trace event format, as far as Perfetto's importer relies on it."""

import collections
import json
import math
from typing import NamedTuple


class Slice(NamedTuple):
    process: str
    name: str
    start: float
    end: float

    def holds(self, other):
        return self.start <= other.start and other.end <= self.end


class Trace:
    def __init__(self, path):
        events = json.loads(path.read_text(), parse_constant=lambda word: 1 / 0)["traceEvents"]
        kinds = collections.defaultdict(list)
        for event in events:
            assert event["ph"] in ("M", "X", "C", "s", "f", "i") and isinstance(event["name"], str), event
            assert type(event["pid"]) is int and type(event.get("tid", 0)) is int, event
            assert event["ph"] == "M" or (math.isfinite(event["ts"]) and event["ts"] >= 0), event
            kinds[event["ph"]].append(event)
        names = {e["pid"]: e["args"]["name"] for e in kinds["M"] if e["name"] == "process_name"}
        self.processes = set(names.values())
        self._tracks = {(e["pid"], e["tid"]): [] for e in kinds["M"] if e["name"] == "thread_name"}
        for e in sorted(kinds["X"], key=lambda event: event["ts"]):
            assert e["dur"] >= 0, e
            self._tracks[e["pid"], e["tid"]].append(Slice(names[e["pid"]], e["name"], e["ts"], e["ts"] + e["dur"]))
        for track in self._tracks.values():
            enclosing = []
            for piece in track:
                enclosing = [outer for outer in enclosing if outer.end > piece.start]
                assert all(outer.holds(piece) for outer in enclosing), f"{piece} overlaps {enclosing[-1]}"
                enclosing.append(piece)
        assert all(type(value) in (int, float) for event in kinds["C"] for value in event["args"].values())
        self.counters = {event["name"] for event in kinds["C"]}
        starts, ends = ({e["id"]: e for e in kinds[kind]} for kind in "sf")
        assert starts.keys() == ends.keys() and len(starts) == len(kinds["s"]) == len(kinds["f"])
        assert all(starts[id]["ts"] <= ends[id]["ts"] for id in starts)
        self.arrows = [(self._under(starts[id]), self._under(ends[id])) for id in starts if ends[id]["cat"] == "call"]

    def slices(self, process, name):
        return [piece for track in self._tracks.values() for piece in track if piece[:2] == (process, name)]

    def _under(self, event):
        """The outermost slice that an arrow's end is bound to."""
        track = self._tracks[event["pid"], event["tid"]]
        return next(piece for piece in track if piece.start <= event["ts"] < piece.end)
