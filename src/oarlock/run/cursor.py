"""Where a script is among its passes and loops, and its way back there after a restart.

A pass is one turn of `Run.passes`, and a loop is one call of `Run.batches`. A restarted script runs from its top.
Until it reaches the checkpoint's cursor it is replaying: what was finished is skipped, and nothing is saved.
"""

import os
from collections.abc import Callable
from typing import Any, Literal

import pydantic

from oarlock.log import logger
from oarlock.run.changes import UNFINISHED_PASS, refuse_changes
from oarlock.runtime import comm

# A pass is "left" by a break, which ends its `Run.passes` too.
Ending = Literal["done", "left"]


class Cursor(pydantic.BaseModel):
    """A position in a script. A checkpoint stores it as `place`."""

    # The passes that have ended, oldest first.
    passes: list[tuple[str, Ending]] = []
    in_pass: str | None = None
    # Where each pass that is named by a path led. Another spelling of that path is the same pass.
    real_paths: dict[str, str] = {}

    # Loops that have ended in this pass, and outside any pass.
    inner_loops: int = 0
    outer_loops: int = 0
    # The paths that `fleet.save` has written between loops: in this pass, and outside any pass.
    inner_saves: list[str] = []
    outer_saves: list[str] = []

    # The fingerprint of the current loop's data. It is empty for an iterable of the user's, and None between loops.
    data: dict[str, Any] | None = None
    # The key of `data` in `epochs`. The stored `data` cannot give it, since that lacks a filter's command.
    data_key: str | None = None
    # For an iterable of the user's, the digest of its first batch over all workers.
    first_batch: int | None = None
    batches_done: int = 0
    # The next shuffle of each dataset that has been seen, or the current one of a dataset in the loop.
    epochs: dict[str, int] = {}

    @property
    def loops(self) -> int:
        """The loops that have ended at this level: in this pass, or outside any."""
        return self.outer_loops if self.in_pass is None else self.inner_loops


class Tracker:
    """Moves `cursor` along with the script. `on_arrival` is called when that catches up with `checkpoint`."""

    def __init__(self, checkpoint: Cursor | None, on_arrival: Callable[[], None], folder: object) -> None:
        self.replaying = checkpoint is not None
        self.checkpoint = checkpoint or Cursor()
        self.cursor = Cursor(**self.checkpoint.model_dump(include={"passes", "real_paths", "epochs"}))
        self._on_arrival = on_arrival
        self._folder = folder
        # A name may occur more than once, so each has a list of endings.
        self._to_skip: dict[str, list[Ending]] = {}
        for name, ending in self.checkpoint.passes:
            self._to_skip.setdefault(name, []).append(ending)
        self._stored_names = set(self._to_skip)
        if self.checkpoint.in_pass is not None:
            self._stored_names.add(self.checkpoint.in_pass)
        # Resolved here too, since the stored paths are those of worker 0's host.
        self._by_real_path = {_real_path(name): name for name in self._stored_names}
        self._by_real_path |= {path: name for name, path in self.checkpoint.real_paths.items()}

    def arrive(self) -> None:
        """The script is back at the checkpoint."""
        if self.replaying:
            self.replaying = False
            self._on_arrival()

    def refuse_change(self, what: str, before: object, now: object) -> None:
        warning = refuse_changes(self._folder, {what: before}, {what: now})
        if warning and comm.index() == 0:
            logger.warning("%s", warning)

    def is_finished(self, name: object) -> bool:
        """Whether this is one of the checkpoint's passes that ended, and has not come by again."""
        return self._stored_name(name) in self._to_skip

    def is_unfinished(self, name: object) -> bool:
        """Whether the script has yet to reach the checkpoint, which lies within this pass."""
        return self.replaying and self.checkpoint.in_pass == self._stored_name(name)

    def skip_pass(self, name: object) -> Ending | None:
        """If the pass ended before the checkpoint, move past it and say how it ended."""
        stored = self._stored_name(name)
        if stored not in self._to_skip:
            return None
        ending = self._to_skip[stored].pop(0)
        if not self._to_skip[stored]:
            del self._to_skip[stored]
        if ending == "done":
            self._arrive_if_there()
        return ending

    def enter_pass(self, name: object) -> None:
        stored = self._stored_name(name)
        if _is_path(name):
            self.cursor.real_paths[stored] = _real_path(str(name))
        if self.replaying and self.checkpoint.in_pass is not None:
            self.refuse_change(UNFINISHED_PASS, self.checkpoint.in_pass, stored)
        # A new pass also ends the replay: the script may no longer list the finished ones, so none was skipped.
        if not self.is_unfinished(name):
            self.arrive()
        self.cursor.in_pass = stored

    def leave_pass(self, ending: Ending) -> None:
        if ending == "done":
            self.arrive()
        if self.cursor.in_pass is not None:
            self.cursor.passes.append((self.cursor.in_pass, ending))
        self.cursor.in_pass = None
        self.cursor.inner_loops = 0
        self.cursor.inner_saves = []

    def skip_loop(self) -> bool:
        """If the next loop ended before the checkpoint, move past it."""
        stored = self.checkpoint.outer_loops if self.cursor.in_pass is None else self.checkpoint.inner_loops
        if not self.replaying or self.cursor.loops >= stored:
            return False
        self.leave_loop()
        self._arrive_if_there()
        return True

    def leave_loop(self) -> None:
        self.cursor.data = None
        self.cursor.data_key = None
        self.cursor.first_batch = None
        self.cursor.batches_done = 0
        if self.cursor.in_pass is None:
            self.cursor.outer_loops += 1
        else:
            self.cursor.inner_loops += 1

    def save_once(self, path: str, write: Callable[[], None]) -> None:
        """Do a `fleet.save`, unless it is being replayed: the checkpoint's model must not overwrite an earlier one."""
        outer = self.cursor.in_pass is None
        saved = self.cursor.outer_saves if outer else self.cursor.inner_saves
        stored = self.checkpoint.outer_saves if outer else self.checkpoint.inner_saves
        if not self.replaying or saved.count(path) >= stored.count(path):
            write()
        if self.cursor.data is None:  # The body of a loop is never replayed.
            saved.append(path)

    def _arrive_if_there(self) -> None:
        """A checkpoint may have been taken just after the pass or loop that has been skipped."""
        if self.checkpoint.data is not None:
            return
        if self._to_skip and self.cursor.in_pass is None:
            return
        position = ("in_pass", "inner_loops", "outer_loops")
        if all(getattr(self.cursor, key) == getattr(self.checkpoint, key) for key in position):
            self.arrive()

    def _stored_name(self, name: object) -> str:
        """The text by which the checkpoint knows a pass. It may have spelled a path in another way."""
        if str(name) in self._stored_names or not _is_path(name):
            return str(name)
        return self._by_real_path.get(_real_path(str(name)), str(name))


def _is_path(name: object) -> bool:
    return isinstance(name, os.PathLike) or (isinstance(name, str) and os.path.exists(name))  # noqa: PTH110


def _real_path(name: str) -> str:
    return os.path.realpath(name.replace("\0", ""))
