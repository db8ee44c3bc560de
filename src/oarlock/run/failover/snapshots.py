"""Going on after the loss of a worker from the last step that all had finished, and not from a checkpoint.

After each step a worker keeps a snapshot of the dense model and its optimizer in memory, and leaves a small note of
its own state where that will outlive it. When one is lost, the others hand their snapshots to the launcher, and all
start again. A survivor's snapshot, everyone's notes and the servers' tables then stand in for a checkpoint.
"""

import collections
import copy
import secrets
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any, cast

import numpy as np
from torch.optim.lr_scheduler import LRScheduler

from oarlock.checkpoint import tree
from oarlock.checkpoint.manifest import Inputs
from oarlock.nn.embedding import tables_of
from oarlock.parallel import inputs
from oarlock.parallel.exchange import trees
from oarlock.parallel.job.replication import Replication
from oarlock.parallel.optimizer import DistributedOptimizer
from oarlock.profiler import phases
from oarlock.run import saving
from oarlock.run.checkpoints import Checkpoints
from oarlock.run.cursor import Cursor
from oarlock.run.failover import recovery_point
from oarlock.run.failover.copying import copied
from oarlock.run.failover.note_files import NoteFiles
from oarlock.run.failover.recovery_point import Note
from oarlock.run.randomness import PackedRandomState
from oarlock.runtime import comm, environment
from oarlock.transport.wire import Message

_WHAT = "going on after a lost worker"
Snapshot = dict[str, Any]


class Failover:
    """Every worker has one, and calls each method at the same place in its script.

    Attributes:
        finished_step: The last step that the last attempt finished on all workers and shards, if its notes say.
        owes_checkpoint: Whether this worker had stopped for a checkpoint that the loss kept from being written.
    """

    def __init__(
        self, replication: Replication, checkpoints: Checkpoints, optimizer: DistributedOptimizer, every: int | None
    ) -> None:
        self._replication = replication
        self._client = replication.client
        self._checkpoints = checkpoints
        self._optimizer = optimizer
        self._mode = optimizer._replica.mode
        self._model = optimizer._replica.model
        self._every = every
        self._identity = [str(checkpoints.folder), checkpoints.identity]
        self._takes_snapshots = replication.handover is not None and comm.size() > 1 and self._mode.can_fail_over
        # Without these, notes are left with the servers.
        self._note_files: NoteFiles | None = None
        launchers = comm.all_gather_json(replication.handover and str(replication.handover.parent), "fleet.Run")
        if replication.handover is not None and len(set(launchers)) == 1:
            self._note_files = NoteFiles(replication.handover)
        # Names the attempts that have gone on from each other. Notes and loops are numbered within it.
        self._lineage = comm.lead(lambda: secrets.token_hex(8), "fleet.Run")
        self._number = 0
        self._loop = 0
        self._rows_before = 0
        self._own_rows = 0
        # Another worker may have died before it finished the step that this one has.
        self._snapshots: collections.deque[Snapshot] = collections.deque(maxlen=2)
        # Keeps a handover from coming between a note and its snapshot.
        self._taking = threading.Lock()
        self._random = PackedRandomState()
        self._plan: dict[str, Any] | None = None
        self._repeats_until = 0
        self._has_just_arrived = False
        self.finished_step: int | None = None
        self._lost: list[int] = []
        self._lost_at: float | None = None
        self.owes_checkpoint = False
        replication.state_to_hand_over = self._pack

    @property
    def is_repeating(self) -> bool:
        """Whether this worker has yet to send again what some shard has. It must not send a part of that."""
        return self._client.pushed < self._repeats_until

    @property
    def has_notes(self) -> bool:
        return self._number > 0

    def report_to(self, record: Callable[[str, float], None]) -> None:
        """On worker 0: have `record` told of each server that is lost."""
        self._replication.record_failover = record

    def begin_loop(self, rows: int) -> None:
        """`rows` is the run's count."""
        if self._plan is None:  # Otherwise this is the loop that the last attempt was in.
            self._loop += 1
        if not self.has_notes:
            self._rows_before = rows
            self._own_rows = 0

    def count_rows(self, rows: int) -> None:
        self._own_rows += rows

    def is_ready(self, *, flush: bool) -> bool:
        """Whether no training is left only in this worker's gradients or copies. `flush` first sends the copies'."""
        if not self._takes_snapshots or self._optimizer._accumulating:
            return False
        # The last attempt may have sent a part of a period. A shard knows a repeat only if it ends at the same step.
        ends_repeat = self._client.pushed + self._mode.unsent_steps == self._repeats_until
        if ends_repeat or (flush and not self.is_repeating):
            self._mode.send_unsent()
        return not self._mode.unsent_steps

    def take(self, step: int, seconds: float, cursor: Cursor, own: Mapping[str, Any], saved: float | None) -> None:
        """Take a snapshot, and leave a note. `saved` is the time of the last checkpoint, or None if one comes next."""
        if self._has_just_arrived:  # A step that kills a worker every time must not be tried for ever.
            self._has_just_arrived = False
            environment.tell_launcher_of_progress()
        self._number += 1
        position = {"lineage": self._lineage, "number": self._number, "loop": self._loop, "step": step}
        snapshot: Snapshot = position | {"pushed": self._client.pushed, "taken": time.monotonic()}
        snapshot |= {"seconds": seconds, "rows_before": self._rows_before}
        snapshot["place"] = {name: copy.copy(value) for name, value in cursor}
        # Or a job that loses a worker every few minutes would never come to its next checkpoint.
        snapshot["unsaved_seconds"] = 0.0 if saved is None else snapshot["taken"] - saved

        state = self._checkpoints.current() | {"schedulers": own["schedulers"]}
        # The note goes first, and travels while the state is copied.
        with self._taking:
            try:
                self._leave_note(position | {"precedes_checkpoint": saved is None}, cursor, own["batches"], state)
            finally:
                if len(self._snapshots) == self._snapshots.maxlen:  # Its memory can then hold the new one.
                    self._snapshots.popleft()
                self._snapshots.append(copied(state) | snapshot)
        self._client.undo_from = self._snapshots[0]["pushed"]

    def drop_snapshots(self) -> None:
        """A checkpoint has been taken between loops. Going on from before it would reopen a pass that is finished."""
        self._snapshots.clear()
        if self._replication.handover is not None:
            self._replication.handover.unlink(missing_ok=True)

    def confirm(self) -> None:
        """In lockstep, wait until the servers have this worker's step and note, as its next lookup would anyway."""
        if self._takes_snapshots and comm.lockstep():
            with phases.during(phases.PUSH):
                self._client.confirm()

    def wait_for_first_notes(self) -> None:
        """Without lockstep, a worker that began a loop before another had a note in it might train in vain."""
        if self._takes_snapshots and not comm.lockstep():
            self._client.confirm()
            comm.barrier("the start of a loop")

    def recover(self) -> dict[str, Any] | None:
        """Restore what the last attempt has left and return its `meta`, if that is of more use than a checkpoint."""
        saving.settle(self._model, "fleet.Run")
        handed = self._unpack()
        own = [{key: each[key] for key in ("lineage", "number", "loop", "step")} for each in handed["snapshots"]]
        held = comm.all_gather_json(own, _WHAT)
        sessions = comm.all_gather_json(handed["session"], _WHAT)
        ages = comm.all_gather_json(self._replication.seconds_since_handover(), _WHAT)
        filed = [] if self._note_files is None else trees.to_first([*map(_as_note, self._note_files.read())], _WHAT)
        plan = trees.from_first(lambda: self._make_plan(held, filed), _WHAT)
        self.finished_step = plan["finished_step"]
        if "notes" not in plan:
            self._drop_filed_notes()
            if waited := [age for age in ages if age is not None]:
                self._lost = [worker for worker, age in enumerate(ages) if age is None]
                self._lost_at = time.monotonic() - max(waited)
            return None
        self._plan = plan
        self.owes_checkpoint = plan["owing"][comm.index()]
        self._lost = [worker for worker, session in enumerate(sessions) if session != sessions[plan["donor"][0]]]
        return self._restore(plan["notes"], self._snapshot_for(plan, handed))

    def arrive(self) -> tuple[str, float] | None:
        """The script is back where it was. If that ends a failover, return what was lost and the seconds it cost."""
        if self._plan is not None:
            self._resume(self._plan)
        if self._lost_at is None:
            return None
        seconds = time.monotonic() - self._lost_at
        self._lost_at = None
        return ", ".join(f"worker {index}" for index in self._lost) or "a connection", seconds

    def cancel_report(self) -> None:
        """The run has gone back to a checkpoint, which is no failover."""
        self._lost_at = None

    def _leave_note(self, position: dict[str, Any], cursor: Cursor, batches: Any, state: Snapshot) -> None:
        arrays = {"random": self._random.pack(batches)}
        if not comm.lockstep():  # The worker whose snapshot would stand in for this one's is at another step.
            arrays["schedule"] = np.frombuffer(tree.pack(self._schedule(state), _WHAT), np.uint8)
        own_position = {"batches_done": cursor.batches_done, "rows": self._own_rows}
        counts = {"pushed": self._client.pushed, "edits": list(self._client.edits)}
        note = Message(position | own_position | counts | {"is_own_data": bool(cursor.data)}, arrays)
        if self._note_files is None:
            self._client.note(note)
        else:
            self._note_files.leave(note)

    def _drop_filed_notes(self) -> None:
        """Those of steps that will be taken again."""
        if self._note_files is not None:
            self._note_files.drop_after(self._number)

    def _resume(self, plan: Mapping[str, Any]) -> None:
        saving.settle(self._model, _WHAT)  # Without lockstep, this fetches the dense weights from the servers.
        numbers = [note["number"] for note in plan["notes"]]
        comm.lead(lambda: len(self._client.ask_all("resume", {"numbers": numbers})), _WHAT)
        self._drop_filed_notes()
        note = plan["notes"][comm.index()]
        self._client.pushed = note["pushed"]
        self._client.edits = list(note["edits"])
        self._client.undo_from = note["pushed"]
        self._repeats_until = 0 if comm.lockstep() else plan["pushed"][comm.index()]
        self._plan = None
        self._has_just_arrived = True

    def _make_plan(self, held: list[list[dict[str, Any]]], filed: list[list[Note]]) -> dict[str, Any]:
        """On worker 0: choose each worker's note, and have the servers' tables go back to it."""
        keys = [table._backing.table.key for table in tables_of(self._model).values()] + self._mode.dense_keys
        journals = self._client.ask_all("recall", {"keys": keys})
        notes = [
            [_as_note(note) for shard in its_notes for note in shard.parts]
            for its_notes in zip(*(journal.parts for journal in journals), strict=False)
        ]
        if notes and filed:  # If the servers have no journals, filed notes are about other tables.
            notes = filed
        plan: dict[str, Any] = {"finished_step": recovery_point.finished_step(notes)}
        period = self._mode.replica.strategy.k_steps if self._mode.replica.strategy.mode == "geo" else 1
        settings = recovery_point.Settings(comm.lockstep(), period, self._every, self._checkpoints.newest_step())
        chosen = recovery_point.choose([each.fields for each in journals], notes, held, settings)
        if chosen is None:
            self._client.ask_all("forget", {})
            return plan
        self._client.ask_all("take_over", {"keys": keys, "back_to": chosen.notes[0]["pushed"]})
        pushed = [max(each.fields["pushed"][worker] for each in journals) for worker in range(comm.size())]
        finished_step = min(note["step"] for note in chosen.notes)
        owing = recovery_point.owing_checkpoint(chosen.notes, settings)
        return chosen._asdict() | {"pushed": pushed, "finished_step": finished_step, "owing": owing}

    def _snapshot_for(self, plan: Mapping[str, Any], handed: Mapping[str, Any]) -> Snapshot:
        """This worker's own if it has the one of its note, and otherwise the donor's."""
        own = {each["number"]: each for each in handed["snapshots"] if each["lineage"] == plan["notes"][0]["lineage"]}
        donor, number = plan["donor"]

        gift = None
        if comm.index() == donor:
            gift = own[number] | {"age": time.monotonic() - own[number]["taken"], "inputs": handed["inputs"]}
        gifts = trees.to_first(gift, _WHAT)
        given = trees.from_first(lambda: gifts[donor], _WHAT)
        self._lost_at = time.monotonic() - given["age"]
        if given["inputs"] is not None:
            inputs.restore(self._model, Inputs.model_validate_json(given["inputs"]))
        return cast(Snapshot, own.get(plan["notes"][comm.index()]["number"], given))

    def _restore(self, notes: list[Note], snapshot: Snapshot) -> dict[str, Any]:
        note = notes[comm.index()]
        self._lineage = note["lineage"]
        self._number = note["number"]
        self._loop = note["loop"]
        self._own_rows = note["rows"]
        self._rows_before = snapshot["rows_before"]
        snapshot |= {key: note[key] for key in ("number", "step", "pushed")} | {"taken": self._lost_at}
        snapshot["place"] |= {"batches_done": note["batches_done"]}
        if "schedule" in note:
            for part, values in tree.unpack(note["schedule"].tobytes()).items():
                snapshot[part] |= values
        self._snapshots.append(snapshot)

        random, batches = PackedRandomState.unpack(note["random"])
        run = {"batches": batches, "schedulers": snapshot["schedulers"]}
        rows = self._rows_before + sum(each["rows"] for each in notes)
        meta = {"step": note["step"], "rows": rows, "place": snapshot["place"]}
        meta |= {key: snapshot[key] for key in ("seconds", "unsaved_seconds")}
        self._checkpoints.take_over(snapshot, {"random": random, "optimizer": snapshot["optimizer"], "run": run})
        return meta

    def _schedule(self, snapshot: Snapshot) -> dict[str, Any]:
        """The parts of a snapshot that follow a worker's own count of steps."""
        names = [name for name, thing in self._checkpoints.state.items() if isinstance(thing, LRScheduler)]
        return {
            "optimizer": {key: value for key, value in snapshot["optimizer"].items() if key != "state"},
            "schedulers": snapshot["schedulers"],
            "state": {name: snapshot["state"][name] for name in names},
        }

    def _pack(self) -> bytes | None:
        """Called on any thread. A snapshot never changes once it has been taken."""
        with self._taking:
            snapshots = list(self._snapshots)
        if not snapshots:
            return None
        trained_on = inputs.of(self._model)
        handed = {"identity": self._identity, "session": self._replication.session, "snapshots": snapshots}
        return tree.pack(handed | {"inputs": trained_on and trained_on.model_dump_json()}, _WHAT)

    def _unpack(self) -> dict[str, Any]:
        path = self._replication.handover
        if self._takes_snapshots and path is not None and path.exists() and (data := path.read_bytes()):
            handed: dict[str, Any] = tree.unpack(data)
            if handed["identity"] == self._identity:
                return handed
        return {"snapshots": [], "session": None}


def _as_note(message: Message) -> Note:
    return {**message.fields, **message.arrays}
