"""Where a script is among its passes and loops, and its way back there after a restart."""

import dataclasses
import os
from collections.abc import Callable
from typing import Any

from oarlock.errors import ConfigError
from oarlock.log import logger
from oarlock.run.changes import UNFINISHED_PASS, refuse_changes
from oarlock.run.shuffles import key_of
from oarlock.runtime import comm


@dataclasses.dataclass
class Place:
    """Stored in checkpoints. A loop is one call of `Run.batches`."""

    # Each pass that has ended, and how: "done", or "left" by a break, which ended its `Run.passes` too.
    passes: list[list[str]] = dataclasses.field(default_factory=list)
    in_pass: str | None = None
    # Loops finished in this pass, and loops finished outside any pass.
    inner_loops: int = 0
    outer_loops: int = 0
    # Of the loop in progress, if there is one: its data's fingerprint, and how many batches are done.
    data: dict[str, Any] | None = None
    batches_done: int = 0
    # The paths that `fleet.save` has written outside any loop: in this pass, and outside any pass.
    inner_saves: list[str] = dataclasses.field(default_factory=list)
    outer_saves: list[str] = dataclasses.field(default_factory=list)
    # The next shuffle of each dataset that has been seen, by the digest of its fingerprint.
    epochs: dict[str, int] = dataclasses.field(default_factory=dict)
    # The key of `data` in `epochs`. It cannot be computed from `data` as stored, which lacks a filter's command.
    data_key: str | None = None
    # Where the name of each pass that is a path led. Another spelling of it is the same pass.
    real_paths: dict[str, str] = dataclasses.field(default_factory=dict)

    @classmethod
    def stored(cls, fields: dict[str, Any]) -> "Place":
        """Keys that a later release has added are ignored, as the format promises."""
        return cls(**{field.name: fields[field.name] for field in dataclasses.fields(cls) if field.name in fields})


class Tracker:
    """Follows the script in `now`. `goal` is the checkpoint's place until the script is back there, when
    `on_arrival` is called."""

    def __init__(self, goal: Place | None, on_arrival: Callable[[], None], folder: object) -> None:
        self.goal, self._on_arrival, self._folder = goal, on_arrival, folder
        self.now = (
            Place(list(goal.passes), epochs=dict(goal.epochs), real_paths=dict(goal.real_paths)) if goal else Place()
        )
        self._to_skip: dict[str, list[str]] = {}
        for name, ending in self.now.passes:
            self._to_skip.setdefault(name, []).append(ending)
        self._stored_names = {*self._to_skip, *([goal.in_pass] if goal and goal.in_pass else [])}
        # Resolved here too, since the stored paths are those of worker 0's host.
        self._by_real_path = {_real_path(name): name for name in self._stored_names}
        self._by_real_path |= {path: name for name, path in self.now.real_paths.items()}

    def stored_name(self, name: object) -> str:
        """The text by which the checkpoint knows a pass. It may have spelled a path in another way."""
        if str(name) in self._stored_names or not _is_path(name):
            return str(name)
        return self._by_real_path.get(_real_path(str(name)), str(name))

    def is_finished(self, name: object) -> bool:
        """Whether this is one of the checkpoint's passes that ended, and has not come by again."""
        return self.stored_name(name) in self._to_skip

    def is_unfinished(self, name: object) -> bool:
        """Whether the checkpoint lies within this pass."""
        return self.goal is not None and self.goal.in_pass == self.stored_name(name)

    def skip_pass(self, name: str) -> str | None:
        """How the pass ended, if it did so before the checkpoint."""
        if name not in self._to_skip:
            return None
        ending = self._to_skip[name].pop(0)
        if not self._to_skip[name]:
            del self._to_skip[name]
        return ending

    def arrive_if_there(self) -> None:
        """Call after skipping a pass or a loop, since a checkpoint may have been taken just after it."""
        goal, now = self.goal, self.now
        if goal is None or goal.data is not None or (self._to_skip and now.in_pass is None):
            return
        if (goal.in_pass, goal.inner_loops, goal.outer_loops) == (now.in_pass, now.inner_loops, now.outer_loops):
            self.arrive()

    def arrive(self) -> None:
        if self.goal is not None:
            self.goal = None
            self._on_arrival()

    def enter_pass(self, given: object) -> None:
        name = self.stored_name(given)
        if _is_path(given):
            self.now.real_paths[name] = _real_path(str(given))
        unfinished = None if self.goal is None else self.goal.in_pass
        if unfinished is not None:
            self._compare(UNFINISHED_PASS, unfinished, name)
        if unfinished != name:  # Finished passes need not be listed any more, so we may not have seen the last go by.
            self.arrive()
        self.now.in_pass = name

    def leave_pass(self, *, finished: bool) -> None:
        if finished:
            self.arrive()
        if self.now.in_pass is not None:
            self.now.passes.append([self.now.in_pass, "done" if finished else "left"])
        self.now.in_pass, self.now.inner_loops, self.now.inner_saves = None, 0, []

    def save_once(self, path: str, write: Callable[[], None]) -> None:
        """On the way back the model is the checkpoint's, and must not overwrite what was saved before that."""
        goal, now = self.goal or Place(), self.now
        done, due = (now.outer_saves, goal.outer_saves) if now.in_pass is None else (now.inner_saves, goal.inner_saves)
        if done.count(path) >= due.count(path):
            write()
        if now.data is None:  # The body of a loop is never replayed.
            done.append(path)

    def skips_loop(self) -> bool:
        goal, now = self.goal, self.now
        if goal is None:
            return False
        return now.outer_loops < goal.outer_loops if now.in_pass is None else now.inner_loops < goal.inner_loops

    def enter_loop(self, fingerprint: dict[str, Any]) -> int:
        """Return the batch to start at."""
        if self.now.data is not None:
            raise ConfigError("run.batches is already in a loop; iterate a validation set directly, without the run")
        start = 0
        if self.goal is not None and self.goal.data is not None:
            self._compare("data", self.goal.data, fingerprint)
            if (
                before := self.goal.data_key or key_of(self.goal.data)
            ) in self.goal.epochs:  # Mended data keeps its shuffle.
                self.now.epochs[key_of(fingerprint)] = self.goal.epochs[before]
            start = self.goal.batches_done
        self.now.data = fingerprint
        self.now.data_key = key_of(fingerprint)
        self.now.batches_done = start
        return start

    def leave_loop(self) -> None:
        now = self.now
        now.data, now.batches_done = None, 0
        now.inner_loops += now.in_pass is not None
        now.outer_loops += now.in_pass is None

    def _compare(self, what: str, before: object, now: object) -> None:
        if (warning := refuse_changes(self._folder, {what: before}, {what: now})) and comm.index() == 0:
            logger.warning("%s", warning)


def _is_path(name: object) -> bool:
    return isinstance(name, os.PathLike) or (isinstance(name, str) and os.path.exists(name))  # noqa: PTH110


def _real_path(name: str) -> str:
    return os.path.realpath(name.replace("\0", ""))
