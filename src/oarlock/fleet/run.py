"""`fleet.Run`: a training loop that resumes by itself."""

import collections
import contextlib
import dataclasses
import itertools
import json
import os
import time
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

import torch
import xxhash

from oarlock import cluster, comm
from oarlock.comm.world import world
from oarlock.errors import ConfigError
from oarlock.fleet import runtime
from oarlock.fleet.checkpoints import Checkpoints, Stateful
from oarlock.fleet.folder import Folder
from oarlock.fleet.gate import Gate
from oarlock.fleet.optimizer import DistributedOptimizer
from oarlock.fleet.place import Place, Tracker
from oarlock.fleet.progress import Progress
from oarlock.log import logger
from oarlock.table.options import check_whole

T = TypeVar("T")

_CHECKPOINT_SECONDS = 300.0
_END = object()


class Run:
    """Checkpoints a training loop in `folder`, and resumes it from there. Every worker makes one.

    It restores the last checkpoint at once. The script then runs as it did before, and `passes` and
    `batches` skip what is done. On SIGTERM or Ctrl-C it checkpoints and exits.

    Args:
        checkpoint_every: Steps between checkpoints; each pass ends with one too. None is every five
            minutes. 0 is only when asked to stop.
        state: More objects to checkpoint, such as a scheduler. Each has `state_dict` and `load_state_dict`,
            and is the same on all workers.
        job: JSON that describes the job. Resuming is refused if it has changed.
        keep: How many checkpoints to keep.

    Attributes:
        step: Batches finished.
        rows: Rows in those batches on all workers, as of the last checkpoint or the end of the last loop.
        restarts: How many times the run has been started again.
        seconds_before: The time that earlier attempts took to reach the checkpoint that this one began at.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        model: torch.nn.Module,
        optimizer: torch.optim.Optimizer,
        *,
        checkpoint_every: int | None = None,
        state: Mapping[str, Stateful] | None = None,
        job: Mapping[str, Any] | None = None,
        keep: int = 3,
    ) -> None:
        if not isinstance(optimizer, DistributedOptimizer):
            raise ConfigError("fleet.Run takes the optimizer that fleet.distributed_optimizer returns")
        self._every = checkpoint_every and check_whole("fleet.Run", "checkpoint_every", checkpoint_every, 0)
        self._path, self._optimizer = Path(folder), optimizer
        keep = check_whole("fleet.Run", "keep", keep, 1)
        self._checkpoints = Checkpoints(self._path / "checkpoints", model, optimizer, state or {}, job or {}, keep)
        self._worker, self._gate = runtime.worker(), Gate()
        self._folder: Folder | None = None
        self._progress: Progress | None = None
        self._datasets: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
        self._own_rows, self._due, self._finished = 0, False, False

        last = comm.lead(self._open_folder, "fleet.Run")
        try:
            meta = self._checkpoints.restore() or {}
            if last.get("finished") and meta.get("step") != last.get("step"):
                raise ConfigError(f"{folder} holds a finished run. To train again, delete it or choose another folder")
        except BaseException:
            self.close()
            raise
        self.step: int = meta.get("step", 0)
        self.rows: int = meta.get("rows", 0)
        self.seconds_before: float = meta.get("seconds", 0.0)
        self.restarts: int = max(cluster.launcher_restarts(), last.get("restarts", -1) + (not last.get("finished")))
        self._tracker = Tracker(Place(**meta["place"]) if meta else None, self._checkpoints.restore_again, folder)
        self._started = self._saved = time.monotonic()
        if self._folder is not None:
            self._folder.publish(self._status)
            if meta:
                logger.info("resuming %s from step %d", folder, self.step)
        self._worker.before_exit.append(self._finish)

    def passes(self, names: Iterable[T]) -> Iterator[T]:
        """Yield those of `names` whose passes have not finished. They may be endless, and are compared as text."""
        source = iter(names)
        with self._gate.catching_signals():
            while (name := self._next_name(source)) is not _END:
                self._tracker.enter_pass(str(name))
                finished = False
                try:
                    yield name
                    finished = True
                finally:
                    self._tracker.leave_pass(finished=finished)
                self._end_stage(checkpoint=self._every != 0)

    def batches(self, data: Iterable[T]) -> Iterator[T]:
        """Yield the batches of `data` that have not been trained on, and checkpoint between them.

        `data` is one of our datasets or loaders. Any other iterable is resumed by reading past what is done.
        """
        fingerprint = json.loads(json.dumps(data.fingerprint())) if hasattr(data, "fingerprint") else {}
        if self._tracker.skips_loop():
            if fingerprint:
                self._set_epoch(data, fingerprint, exactly=False)
            self._tracker.leave_loop()
            self._tracker.arrive_if_there()
            return
        with self._gate.catching_signals():
            start = self._tracker.enter_loop(fingerprint)
            try:
                with contextlib.closing(self._open(data, fingerprint, start)) as source:
                    yield from self._train(source, getattr(data, "progress", lambda: None))
            finally:
                self._tracker.leave_loop()
            self._end_stage(checkpoint=self._tracker.now.in_pass is None and self._every != 0)

    def log(self, **values: float | torch.Tensor) -> None:
        """Show figures, such as `loss=loss`, beside the progress."""
        if self._progress is not None:
            self._progress.record(values)

    def close(self) -> None:
        """Let go of the folder before the process ends."""
        if self._folder is not None:
            self._folder.close()

    def _open(self, data: Any, fingerprint: dict[str, Any], start: int) -> Generator[Any, None, None]:
        if not fingerprint:
            source = iter(data)
            collections.deque(itertools.islice(source, start), maxlen=0)
            self._tracker.arrive()  # Only now, because reading past those batches may draw random numbers.
            yield from source
            return
        self._tracker.arrive()
        key = self._set_epoch(data, fingerprint, exactly=start > 0)
        try:
            yield from data.batches(start)
        finally:
            self._tracker.now.epochs[key] = data.epoch

    def _set_epoch(self, data: Any, fingerprint: dict[str, Any], *, exactly: bool) -> str:
        """A script that skips work has not advanced its datasets' shuffles, so the run remembers them."""
        key = xxhash.xxh3_64_hexdigest(json.dumps(fingerprint, sort_keys=True).encode())
        remembered = self._tracker.now.epochs.get(key, 0)
        data.epoch = remembered if exactly else max(data.epoch, remembered)
        self._datasets[key] = data
        return key

    def _train(self, source: Iterator[T], fraction: Callable[[], float | None]) -> Iterator[T]:
        place, rows_before = self._tracker.now, self.rows
        title = "training" if place.in_pass is None else f"pass {place.in_pass}"
        self._progress = progress = Progress(title, fraction) if comm.index() == 0 else None
        try:
            for batch in source:
                noted = world.rows if world.rows_noted else None
                yield batch
                self._own_rows += world.rows if noted is None else noted
                self.step += 1
                place.batches_done += 1
                self._after_step()
                if progress is not None:
                    progress.update(self.step, self.rows - rows_before + self._own_rows * comm.size())
        finally:
            self._progress = None
            if progress is not None:
                progress.close()
        self._optimizer._replica.settle()
        self._count_rows()
        if progress is not None:
            progress.finish(self.step, self.rows - rows_before)

    def _after_step(self) -> None:
        overdue = self._every is None and time.monotonic() - self._saved > _CHECKPOINT_SECONDS
        self._due |= self._gate.arrive(self.step, wanted=overdue) or bool(self._every and not self.step % self._every)
        # A gradient that is still being accumulated is in no checkpoint, so we wait for its step.
        if self._due and not self._optimizer._accumulating:
            self._end_stage(checkpoint=True)

    def _end_stage(self, *, checkpoint: bool) -> None:
        """All workers are here. Checkpoint if asked, or if one of them has been told to stop, and then stop."""
        signal = self._count_rows()
        if checkpoint or signal:
            self._save()
        if signal:
            if comm.index() == 0:
                logger.info("stopped at step %d with a checkpoint; run the same command to go on", self.step)
            self._worker.before_exit.remove(self._finish)
            self._worker.interrupted = True
            self.close()
            raise SystemExit(128 + signal)

    def _count_rows(self) -> int | None:
        """Add up the workers' rows, and return the signal that any of them has had."""
        answers = comm.all_gather_json([self._own_rows, self._gate.signal], "fleet.Run")
        self.rows, self._own_rows = self.rows + sum(rows for rows, _ in answers), 0
        return next((signal for _, signal in answers if signal), None)

    def _save(self) -> None:
        if self._tracker.goal is not None:  # Nothing has been trained since the checkpoint that is there.
            return
        place = self._tracker.now
        place.epochs |= {key: data.epoch for key, data in self._datasets.items()}
        seconds = self.seconds_before + time.monotonic() - self._started
        meta = {"step": self.step, "rows": self.rows, "seconds": seconds, "place": dataclasses.asdict(place)}
        self._checkpoints.save(self.step, meta)
        self._due, self._saved = False, time.monotonic()

    def _next_name(self, source: Iterator[Any]) -> Any:
        while True:
            name = self._gate.wait_for(lambda: next(source, _END), instead=_END)
            if name is _END or not self._tracker.skips_pass(str(name)):
                self._end_stage(checkpoint=False)
                return name
            self._tracker.arrive_if_there()

    def _open_folder(self) -> dict[str, Any]:
        self._folder = Folder(self._path)
        return self._folder.last_status()

    def _status(self) -> dict[str, Any]:
        return {"step": self.step, "pids": self._worker.pids, "restarts": self.restarts, "finished": self._finished}

    def _finish(self) -> None:
        self._finished = self._tracker.now.data is None and self.step > 0
        self.close()
