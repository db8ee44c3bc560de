"""`fleet.Run`: a training loop that resumes by itself."""

import collections
import contextlib
import dataclasses
import dis
import inspect
import itertools
import json
import os
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import torch

from oarlock.data.datasets.passes import Passes
from oarlock.errors import ConfigError, PeerError
from oarlock.fleet import inputs, runtime
from oarlock.fleet.optimizer import DistributedOptimizer
from oarlock.log import logger
from oarlock.profiler import phases
from oarlock.run import duplicates, saving, watch
from oarlock.run.checkpoints import Checkpoints, Stateful
from oarlock.run.cursor import Place, Tracker
from oarlock.run.folder import Folder
from oarlock.run.history import History
from oarlock.run.progress import Progress
from oarlock.run.shuffles import Shuffles
from oarlock.run.stopping import Gate
from oarlock.runtime import comm, environment
from oarlock.runtime.world import world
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
        tensorboard: Also write what `log` is given, the speed and the tables' size as TensorBoard scalars.

    Attributes:
        step: Batches finished.
        rows: Rows in those batches on all workers, as of the last checkpoint or the end of the last loop.
        restarts: How many times the run has been started again.
        seconds_before: The time that earlier attempts took to reach the checkpoint that this one began at.

    Examples:
        >>> model = fleet.distributed_model(torch.nn.Linear(3, 1))
        >>> optimizer = fleet.distributed_optimizer(torch.optim.Adam(model.parameters()), model)
        >>> scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        >>> data = fleet.distributed_loader(torch.randn(10, 3), batch_size=4)
        >>> run = fleet.Run("run", model, optimizer, checkpoint_every=500, state={"scheduler": scheduler})
        >>> for epoch in run.passes(range(2)):
        ...     for x in run.batches(data):
        ...         loss = model(x).square().mean()
        ...         optimizer.zero_grad()
        ...         loss.backward()
        ...         optimizer.step()
        ...         run.log(loss=loss)
        ...     scheduler.step()
        >>> run.step, run.rows
        (6, 20)
        >>> run.close()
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
        tensorboard: bool = False,
    ) -> None:
        if not isinstance(optimizer, DistributedOptimizer):
            raise ConfigError("fleet.Run takes the optimizer that fleet.distributed_optimizer returns")
        self._every = checkpoint_every and check_whole("fleet.Run", "checkpoint_every", checkpoint_every, 0)
        self._path, self._optimizer = Path(folder), optimizer
        keep = check_whole("fleet.Run", "keep", keep, 1)
        self._checkpoints = Checkpoints(self._path / "checkpoints", model, optimizer, state or {}, job or {}, keep)
        self._model = model
        self._worker, self._gate = runtime.worker(), Gate()
        self._folder: Folder | None = None
        self._history: History | None = None
        self._closing = contextlib.ExitStack()
        self._own_rows = 0
        self._due = False
        # Whether the last loop ended with its input or by a break, and not by an error.
        self._ended_well = False
        self._finished = False
        self._compared_all_rows = False

        last = comm.lead(self._open_folder, "fleet.Run")
        try:
            meta = self._checkpoints.restore() or {}
            if last.get("finished") and not meta:
                raise ConfigError(f"{folder} holds a finished run. To train again, delete it or choose another folder")
            if self._folder is not None:
                self._history = History(self._path, self._shard_rows, tensorboard=tensorboard)
        except BaseException:
            self.close()
            raise
        self.step: int = meta.get("step", 0)
        self.rows: int = meta.get("rows", 0)
        self.seconds_before: float = meta.get("seconds", 0.0)
        self.restarts: int = max(environment.launcher_restarts(), last.get("restarts", -1) + (not last.get("finished")))
        goal = Place.stored(meta["place"]) if meta else None
        self._tracker = Tracker(goal, self._checkpoints.restore_again, folder)
        self._shuffles = Shuffles(self._tracker.now.epochs)
        self._started = self._saved = time.monotonic()
        self._closing.enter_context(saving.guarded_by(self._tracker.save_once))
        self._worker.profiling.use_folder(self._path)
        if self._folder is not None and self._history is not None:
            self._folder.publish(self._status)
            self._history.begin(self.step, self.seconds_before, self.restarts)
            if meta:
                logger.info("resuming %s from step %d", folder, self.step)
            elif last.get("step"):
                logger.warning(
                    "%s reached step %s but has no checkpoint; training from the start", folder, last["step"]
                )
        self._worker.before_exit.append(self._finish)

    def passes(self, names: Iterable[T]) -> Iterator[T]:
        """Yield those of `names` whose passes have not finished. They are compared as text.

        They may be endless, as `fleet.watch` is, and the wait for the next has no deadline.
        """
        if isinstance(names, int):
            raise ConfigError(f"run.passes takes a name for each pass: write run.passes(range({names}))")
        source, finished = iter(names), False
        with self._gate.catching_signals():
            while (name := self._next_name(source)) is not _END:
                self._tracker.enter_pass(name)
                finished = False
                try:
                    yield name
                    finished = True
                finally:
                    self._tracker.leave_pass(finished=finished)
                    self._ended_well = not finished and _left_by_break()
                self._end_stage(checkpoint=self._every != 0)
        if not finished and self.finished_passes and self._folder is not None:
            logger.info("these passes are done already; to train anew, remove %s or name another folder", self._path)
        self._ended_well = True

    @property
    def finished_passes(self) -> list[str]:
        """The names, as text, of the passes that have finished, oldest first. Those before a restart count."""
        return [name for name, ending in self._tracker.now.passes if ending == "done"]

    def batches(self, data: Iterable[T]) -> Iterator[T]:
        """Yield the batches of `data` that have not been trained on, and checkpoint between them.

        `data` is one of our datasets or loaders. Any other iterable, which may wrap one, is resumed by
        reading past what is done.
        """
        inputs.follow(self._model, data)
        fingerprint = json.loads(json.dumps(data.fingerprint())) if isinstance(data, Passes) else {}
        if self._tracker.skips_loop():
            if fingerprint:
                self._shuffles.catch_up(data)
                self._shuffles.leave_loop()
            self._tracker.leave_loop()
            self._tracker.arrive_if_there()
            return
        with self._gate.catching_signals():
            start = self._tracker.enter_loop(fingerprint)
            self._ended_well = False
            try:
                with contextlib.closing(self._open(data, fingerprint, start)) as source:
                    yield from self._train(source, data.progress if fingerprint else None)  # type: ignore[attr-defined]
            except GeneratorExit:
                self._ended_well = _left_by_break()
                raise
            finally:
                self._shuffles.leave_loop()
                self._tracker.leave_loop()
            # The async modes would train a pass differently a second time, so what it exports must be settled first.
            wanted = self._tracker.now.in_pass is None or not comm.lockstep()
            self._end_stage(checkpoint=wanted and self._every != 0)
        self._ended_well = True

    def log(self, **values: float | torch.Tensor) -> None:
        """Show figures, such as `loss=loss`, beside the progress, and keep them in `logs/history.jsonl`."""
        if self._history is not None:
            self._history.record(values)

    def close(self) -> None:
        """Let go of the folder before the process ends."""
        if self._folder is not None:
            self._folder.close()
        if self._history is not None:
            self._history.close()
        self._closing.close()

    def _open(self, data: Any, fingerprint: dict[str, Any], start: int) -> Generator[Any, None, None]:
        if fingerprint:
            self._tracker.arrive()
            self._shuffles.catch_up(data, exactly=start > 0)
            yield from data.batches(start)
            return
        if comm.size() > 1:
            duplicates.check_loader(data)
        if not start:
            self._tracker.arrive()
        with self._shuffles.watching(exactly=start > 0):
            source = iter(data)
            collections.deque(itertools.islice(source, start), maxlen=0)
            self._tracker.arrive()  # Only now, because reading past those batches may draw random numbers.
            first = list(itertools.islice(source, 1))
        if start and not self._shuffles.in_loop and not isinstance(data, Sequence) and comm.index() == 0:
            logger.warning(
                "skipped %d batches of a %s. If it shuffles, rows may repeat; use fleet.distributed_loader",
                start,
                type(data).__name__,
            )
        batches: Iterable[Any] = itertools.chain(first, source)
        if comm.size() > 1 and not self._shuffles.in_loop:  # Our own datasets and samplers share the rows out.
            duplicates.check_first(first, data)
            if not start and not self._compared_all_rows:  # Once, since it reads every byte.
                self._compared_all_rows = True
                batches = duplicates.check_all(batches, data)
        yield from batches

    def _train(self, source: Iterator[T], fraction: Callable[[], float | None] | None) -> Iterator[T]:
        """`fraction` is None unless the batches come straight from one of our datasets."""
        place, rows_before = self._tracker.now, self.rows
        title = "training" if place.in_pass is None else f"pass {place.in_pass}"
        progress = Progress(title, fraction or (lambda: None)) if comm.index() == 0 else None
        if self._history is not None:
            self._history.resume(self.step, self.rows)
        try:
            for batch in source if fraction is not None else phases.fetching(source):
                noted = world.rows if fraction is not None else None
                yield batch
                self._own_rows += world.rows if noted is None else noted
                self.step += 1
                place.batches_done += 1
                self._after_step()
                if progress is not None and self._history is not None:
                    rows = self.rows + self._own_rows * comm.size()
                    progress.record(self._history.update(self.step, rows) or {})
                    progress.update(self.step, rows - rows_before)
        finally:
            phases.pause()
            if progress is not None:
                progress.close()
        self._optimizer._replica.settle()
        self._confer()
        if progress is not None and self._history is not None:
            progress.record(self._history.update(self.step, self.rows, last=True) or {})
            progress.finish(self.step, self.rows - rows_before)

    def _after_step(self) -> None:
        overdue = self._every is None and time.monotonic() - self._saved > _CHECKPOINT_SECONDS
        self._due |= self._gate.arrive(self.step, wanted=overdue) or bool(self._every and not self.step % self._every)
        if self._due:
            self._end_stage(checkpoint=True)

    def _end_stage(self, *, checkpoint: bool, can_wait: bool = True) -> None:
        """All workers are here. Checkpoint if asked, or if one of them has been told to stop, and then stop."""
        signal, accumulating = self._confer()
        if not checkpoint and not signal:
            return
        if accumulating and can_wait:  # A gradient that has not been applied is in no checkpoint.
            self._due = True
            return
        self._save()
        if signal:
            if comm.index() == 0:
                logger.info("stopped at step %d with a checkpoint; run the same command to go on", self.step)
            self._worker.before_exit.remove(self._finish)
            self._worker.interrupted = True
            self.close()
            raise SystemExit(128 + signal)

    def _confer(self) -> tuple[int | None, bool]:
        """Add up the workers' rows. Return the signal that any has had, and whether any is accumulating."""
        own = [self._own_rows, self._gate.signal, self._optimizer._accumulating]
        rows, signals, accumulating = zip(*comm.all_gather_json(own, "fleet.Run"), strict=True)
        self.rows, self._own_rows = self.rows + sum(rows), 0
        return next(filter(None, signals), None), any(accumulating)

    def _save(self) -> None:
        if self._tracker.goal is not None:  # Nothing has been trained since the checkpoint that is there.
            return
        place = self._tracker.now
        self._shuffles.record()
        seconds = self.seconds_before + time.monotonic() - self._started
        meta = {"step": self.step, "rows": self.rows, "seconds": seconds, "place": dataclasses.asdict(place)}
        with phases.checkpoint():
            self._checkpoints.save(self.step, meta)
        self._due, self._saved = False, time.monotonic()

    def _next_name(self, source: Iterator[Any]) -> Any:
        with self._gate.listening():
            while True:
                with watch.resuming(self._tracker):
                    name = self._gate.wait_for(lambda: next(source, _END), instead=_END)
                ending = None if name is _END else self._tracker.skip_pass(self._tracker.stored_name(name))
                if ending is None:
                    self._end_stage(checkpoint=False, can_wait=False)
                    _check_same_pass(name)
                    return name
                if ending == "left":
                    return _END
                self._tracker.arrive_if_there()

    def _open_folder(self) -> dict[str, Any]:
        self._folder = Folder(self._path)
        return self._folder.last_status()

    def _shard_rows(self) -> list[int]:
        tables = [backing.table for backing in self._optimizer._replica.mode.backings.values()]
        return [sum(rows) for rows in zip(*(table.shard_rows() for table in tables), strict=True)]

    def _status(self) -> dict[str, Any]:
        return {"step": self.step, "pids": self._worker.pids, "restarts": self.restarts, "finished": self._finished}

    def _finish(self) -> None:
        self._finished = self._ended_well and self.step > 0
        self.close()


def _left_by_break() -> bool:
    """Called in a generator that is being closed: whether its loop ended by `break` or `return`, or by an error.

    Python tells the generator nothing, and many scripts catch their errors. But a `break` drops the iterator with an
    instruction of its own, while an error leaves the loop's frame at the instruction that raised it.
    """
    for caller in inspect.stack(0)[2:]:
        instruction = dis.opname[caller.frame.f_code.co_code[caller.frame.f_lasti]]
        if instruction not in ("YIELD_VALUE", "RESUME"):  # A generator in between, such as tqdm's, is being closed too.
            return instruction in ("POP_TOP", "POP_ITER")
    return False


def _check_same_pass(name: object) -> None:
    """A folder that arrives late can reach two hosts in different orders. A restart puts that right."""
    first, *others = comm.all_gather_json("no more passes" if name is _END else f"pass {name}", "the next pass")
    for index, theirs in enumerate(others, 1):
        if theirs != first:
            raise PeerError(f"worker 0 has {first} and worker {index} has {theirs}; give all workers the same names")
