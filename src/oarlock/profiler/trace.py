"""Joining the workers' parts into one file in Chrome's trace event format.

A part has `spans` and torch's `events`, with the `offset` that turns its clock into worker 0's.
"""

import itertools
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from oarlock.profiler import calls
from oarlock.profiler.record import Span

Event = dict[str, Any]

# The end of the arrow from a kernel's launch to the kernel.
_LANDING = ("ac2g", "f")


def offset_within(low: float, high: float) -> float:
    """The difference between two clocks, given bounds. Processes on one host share a clock, and get exactly 0."""
    return 0.0 if low <= 0 <= high else (low + high) / 2


def write(path: Path, parts: Mapping[int, dict[str, Any]]) -> None:
    trace = _Trace(min((start for part in parts.values() for start in _starts(part)), default=0.0))
    for index, part in sorted(parts.items()):
        trace.add(f"worker {index}", part)
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.tmp")
    draft.write_text(json.dumps({"displayTimeUnit": "ms", "traceEvents": trace.events}, separators=(",", ":")))
    draft.replace(path)


def _starts(part: dict[str, Any]) -> Iterator[float]:
    yield from (Span(*span).start + part["offset"] for span in part["spans"])
    yield from (part["origin"] + event["ts"] / 1e6 + part["offset"] for event in part["events"])


class _Trace:
    def __init__(self, zero: float) -> None:
        self._zero = zero
        self.events: list[Event] = []
        self._processes: dict[str, int] = {}
        self._tracks: dict[tuple[str, str], dict[str, int]] = {}
        self._flows: dict[object, int] = {}

    def add(self, worker: str, part: dict[str, Any]) -> None:
        spans = [Span(*span) for span in part["spans"]]
        offset = part["offset"]
        # An enclosing span comes before those that start with it.
        for span in sorted(spans, key=lambda span: (span.track != "phases", span.start, -span.end)):
            details = {"bytes": span.details["bytes"]} if span.details else {}
            self._slice(worker, span.track, span.name, span.start + offset, span.end + offset, details)
        asked: dict[str, list[Span]] = {}
        for span in spans:
            if span.details:
                asked.setdefault(span.details["shard"], []).append(span)
        for _, same_shard in sorted(asked.items()):
            self._serve(worker, same_shard, offset)
        self.events += self._from_torch(worker, part["events"], part["origin"] + offset)

    def _serve(self, worker: str, spans: list[Span], offset: float) -> None:
        """Add the shard's side of these calls. Each was handled after it was sent and before it returned."""
        served = [(span, span.details["shard"], span.details["served"]) for span in spans if span.details]
        low = max(span.start - times[0] for span, _, times in served)
        skew = offset_within(low, min(span.end - times[-1] for span, _, times in served))
        for span, shard, times in served:
            # Clocks drift, so over a long window no one offset may fit every call.
            shift = offset + min(max(skew, span.start - times[0]), span.end - times[-1])
            times = [time + shift for time in times]
            track = f"for {worker}"
            self._slice(shard, track, span.name, times[0], times[-1])
            for name, (start, end) in zip(calls.parts(span.name), itertools.pairwise(times), strict=True):
                self._slice(shard, track, name, start, end)
            arrow = {"cat": "call", "name": span.name, "id": self._flow(object())}
            leaves = self._time(span.start + offset)
            lands = self._time(times[0])
            self.events.append(arrow | self._track(worker, span.track) | {"ph": "s", "ts": leaves})
            self.events.append(arrow | self._track(shard, track) | {"ph": "f", "bp": "e", "ts": lands})

    def _from_torch(self, worker: str, events: list[Event], origin: float) -> Iterator[Event]:
        for event in sorted(_without_loose_arrows(events), key=lambda event: (event["ts"], -event.get("dur", 0))):
            on_gpu = event.get("cat", "").startswith(("kernel", "gpu_")) or (event.get("cat"), event["ph"]) == _LANDING
            track = f"GPU {event['pid']} stream {event['tid']}" if on_gpu else f"torch thread {event['tid']}"
            moved = event | self._track(worker, track) | {"ts": self._time(origin + event["ts"] / 1e6)}
            if "dur" in event:
                moved["dur"] = self._time(origin + (event["ts"] + event["dur"]) / 1e6) - moved["ts"]
            if "id" in event:
                moved["id"] = self._flow((worker, event.get("cat"), event["id"]))
            if event["name"] == "[memory]":
                name = "CPU tensors" if event["args"].get("Device Type") == 0 else "GPU tensors"
                size = {"bytes": event["args"].get("Total Allocated", 0)}
                moved = {"ph": "C", "name": name, "pid": moved["pid"], "ts": moved["ts"], "args": size}
            yield moved

    def _slice(self, process: str, track: str, name: str, start: float, end: float, details: Any = None) -> None:
        first = self._time(start)
        last = self._time(end)
        event = {"ph": "X", "cat": "oarlock", "name": name, "ts": first, "dur": last - first, "args": details or {}}
        self.events.append(event | self._track(process, track))

    def _time(self, seconds: float) -> float:
        """Microseconds, in eighths. Those add up exactly, so spans that touch do not come to overlap."""
        return round((seconds - self._zero) * 8e6) / 8

    def _flow(self, key: object) -> int:
        return self._flows.setdefault(key, len(self._flows) + 1)

    def _track(self, process: str, name: str) -> dict[str, int]:
        if process not in self._processes:
            pid = len(self._processes) + 1
            self._processes[process] = pid
            self.events.append({"ph": "M", "name": "process_name", "pid": pid, "args": {"name": process}})
        if (process, name) not in self._tracks:
            where = {"pid": self._processes[process], "tid": 1000 + len(self._tracks)}
            self._tracks[process, name] = where
            self.events.append({"ph": "M", "name": "thread_name", "args": {"name": name}} | where)
        return self._tracks[process, name]


def _without_loose_arrows(events: list[Event]) -> list[Event]:
    """Torch writes an arrow's end for every call to CUDA, and a start only for those that launch something."""
    ends: dict[tuple[object, object], list[Event]] = {}
    for event in events:
        if event["ph"] in ("s", "f"):
            ends.setdefault((event.get("cat"), event["id"]), []).append(event)
    kept = [event for event in events if event["ph"] not in ("s", "f")]
    for found in ends.values():
        starts = [event for event in found if event["ph"] == "s"]
        last = max(found, key=lambda event: (event["ts"], event["ph"] == "f"))
        if starts and last["ph"] == "f":
            kept += [starts[0], last]
    return kept
