"""`fleet.Run`: a training loop that resumes by itself."""

import contextlib
import functools
import os
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sized
from pathlib import Path
from typing import Any, TypeVar

import torch

from oarlock.data.datasets.passes import Passes
from oarlock.errors import ConfigError, PeerError
from oarlock.log import logger
from oarlock.parallel import inputs
from oarlock.parallel.job import roles
from oarlock.parallel.optimizer import DistributedOptimizer
from oarlock.profiler import phases
from oarlock.run import saving, watch
from oarlock.run.agreement import StepAgreement, check_same_pass
from oarlock.run.batches import Batches
from oarlock.run.checkpoints import Checkpoints, Stateful
from oarlock.run.cursor import Cursor, Tracker
from oarlock.run.failover import losses
from oarlock.run.failover.snapshots import Failover
from oarlock.run.folder import Folder, restarts_after
from oarlock.run.reporting import History, Progress
from oarlock.run.schedulers import Schedulers
from oarlock.run.stopping import SERVER_LEAVING, DaemonThread, StopRequest, left_by_break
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
        state: More objects to checkpoint. Each has `state_dict` and `load_state_dict`, and is the same on all
            workers. If none is a scheduler, the optimizer's schedulers are found and checkpointed too.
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
        keep = check_whole("fleet.Run", "keep", keep, 1)
        if checkpoint_every is not None:
            checkpoint_every = check_whole("fleet.Run", "checkpoint_every", checkpoint_every, 0)
        self._every = checkpoint_every
        self._path = Path(folder)
        self._model = model
        self._optimizer = optimizer
        self._worker = roles.worker()
        self._checkpoints = Checkpoints(self._path / "checkpoints", model, optimizer, state or {}, job or {}, keep)
        self._schedulers = Schedulers(optimizer, state or {})
        self._stop = StopRequest()
        self._agreement = StepAgreement(self._stop)
        self._closing = contextlib.ExitStack()
        self._worker.on_server_leaving = self._stop.note_server_leaving
        self._failover: Failover | None = None
        # Only worker 0 has these two.
        self._folder: Folder | None = None
        self._history: History | None = None
        # This worker's rows that `rows` does not count yet.
        self._own_rows = 0
        self._checkpoint_due = False
        # Whether the last loop ended with its input or by a break, and not by an error.
        self._ended_well = False
        self._finished = False

        with contextlib.ExitStack() as on_error:
            on_error.callback(self.close)
            status = comm.lead(self._open_folder, "fleet.Run")
            if (replication := self._worker.replication) is not None:
                self._failover = Failover(replication, self._checkpoints, optimizer, self._every)
            meta = (self._failover and self._failover.recover()) or self._checkpoints.restore() or {}
            if status.get("finished") and not meta:
                raise ConfigError(f"{folder} holds a finished run. To train again, delete it or choose another folder")
            if self._folder is not None:
                self._history = History(self._path, optimizer._replica.mode.engine.shard_rows, tensorboard=tensorboard)
                self._closing.callback(self._history.close)
            on_error.pop_all()
        self.step: int = meta.get("step", 0)
        self.rows: int = meta.get("rows", 0)
        self.seconds_before: float = meta.get("seconds", 0.0)
        self.restarts: int = max(environment.launcher_restarts(), restarts_after(status))
        self._stored = self._checkpoints.own_state()
        self._tracker = Tracker(Cursor(**meta["place"]) if meta else None, self._on_arrival, folder)
        self._batches = Batches(self._tracker, self._stored.get("batches", {}), self._write_owed_checkpoint)
        self._started = time.monotonic()
        self._saved = self._started - meta.get("unsaved_seconds", 0.0)
        self._closing.enter_context(saving.guarded_by(self._tracker.save_once))
        self._worker.profiling.use_folder(self._path)
        self._announce(status)
        self._worker.before_exit.append(self._finish)
        self._closing.callback(self._worker.before_exit.remove, self._finish)  # Or it would keep the model alive.
        self._batches.keep_random_state()

    def passes(self, names: Iterable[T]) -> Iterator[T]:
        """Yield those of `names` whose passes have not finished. They are compared as text.

        They may be endless, as `fleet.watch` is, and the wait for the next has no deadline. Names that have no
        `len` are therefore read on a thread of their own.
        """
        if isinstance(names, int):
            raise ConfigError(f"run.passes takes a name for each pass: write run.passes(range({names}))")
        done_before = len(self.finished_passes)
        with self._stop.catching_signals(), contextlib.closing(self._names(names)) as source:
            for name in source:
                self._tracker.enter_pass(name)
                self._batches.keep_random_state()
                try:
                    yield name
                except BaseException:
                    self._tracker.leave_pass("left")
                    self._ended_well = left_by_break()
                    raise
                self._tracker.leave_pass("done")
                self._ended_well = False
                self._pause(checkpoint=self._every != 0)
        if done_before and done_before == len(self.finished_passes) and comm.index() == 0:
            logger.info("these passes are done already; to train anew, remove %s or name another folder", self._path)
        self._batches.keep_random_state()
        self._ended_well = True

    @property
    def finished_passes(self) -> list[str]:
        """The names, as text, of the passes that have finished, oldest first. Those before a restart count."""
        return [name for name, ending in self._tracker.cursor.passes if ending == "done"]

    def batches(self, data: Iterable[T]) -> Iterator[T]:
        """Yield the batches of `data` that have not been trained on, and checkpoint between them.

        `data` is one of our datasets or loaders. Any other iterable, which may wrap one, is resumed by
        reading past what is done.
        """
        inputs.follow(self._model, data)
        if self._batches.skip(data):
            self._batches.keep_random_state()
            return
        self._ended_well = False
        with self._stop.catching_signals():
            try:
                with self._batches.loop(data) as source:
                    yield from self._train(source, data if isinstance(data, Passes) else None)
            except GeneratorExit:
                self._ended_well = left_by_break()
                self._batches.keep_random_state()
                raise
            # The async modes would train a pass differently a second time, so what it exports must be settled first.
            wanted = self._tracker.cursor.in_pass is None or not comm.lockstep()
            self._pause(checkpoint=wanted and self._every != 0)
        self._batches.keep_random_state()
        self._ended_well = True

    def log(self, **values: float | torch.Tensor) -> None:
        """Show figures, such as `loss=loss`, beside the progress, and keep them in `logs/history.jsonl`."""
        if self._history is not None:
            self._history.log(values)

    def log_now(self, values: Mapping[str, float]) -> None:
        """Keep figures of this very step, such as validation scores, in the history and TensorBoard."""
        if self._history is not None:
            self._history.log_now(self.step, values)

    def close(self) -> None:
        """Let go of the folder before the process ends."""
        self._closing.close()

    def _names(self, names: Iterable[Any]) -> Generator[Any, None, None]:
        """The names that are still to do. All workers agree on each, or stop together."""
        fetch = functools.partial(next, iter(names), _END)
        with contextlib.closing(DaemonThread()) as thread:

            def wait() -> Any:
                with watch.resuming(self._tracker):
                    name = thread.submit(fetch)
                return name.result() if self._stop.wait_for(name) else _END

            while True:
                with self._stop.telling_all():
                    name = self._skip_finished(fetch if isinstance(names, Sized) else wait)
                    self._pause(checkpoint=False, can_wait=False)
                check_same_pass("no more passes" if name is _END else f"pass {name}")
                if name is _END:
                    return
                yield name

    def _skip_finished(self, fetch: Callable[[], object]) -> object:
        while (name := fetch()) is not _END:
            ending = self._tracker.skip_pass(name)
            if ending is None:
                return name
            if ending == "left":
                break
        return _END

    def _train(self, source: Iterator[T], dataset: Passes[T] | None) -> Iterator[T]:
        """`dataset` is None unless the batches come straight from one of ours."""
        cursor = self._tracker.cursor
        progress = None
        if self._history is not None:
            title = "training" if cursor.in_pass is None else f"pass {cursor.in_pass}"
            fraction = (lambda: None) if dataset is None else dataset.progress
            progress = Progress(self._history, title, fraction, self.step, self.rows)
        if self._failover is not None:
            self._failover.begin_loop(self.rows)
            self._take_snapshot(first=True)
        try:
            for batch in phases.fetching(source) if dataset is None else source:
                slice_rows = None if dataset is None else world.rows
                if self._failover is not None:
                    self._failover.confirm()
                yield batch
                self._after_step(world.rows if slice_rows is None else slice_rows)
                if progress is not None:
                    progress.update(self.step, self.rows + self._own_rows * comm.size())
        finally:
            phases.pause()
            if progress is not None:
                progress.remove_bar()
        if self._optimizer._replica.mode.unsent_steps:
            self._take_snapshot(flush=True)
        self._optimizer._replica.settle()
        self._gather_status()
        if progress is not None:
            progress.finish(self.step, self.rows)

    def _after_step(self, rows: int) -> None:
        self._own_rows += rows
        self.step += 1
        self._tracker.cursor.batches_done += 1
        self._stop.look_for_shortage()
        overdue = self._every is None and time.monotonic() - self._saved > _CHECKPOINT_SECONDS
        agreed = self._agreement.finish_step(self.step, wanted=overdue)
        pausing = bool(agreed or self._checkpoint_due or (self._every and self.step % self._every == 0))
        self._take_snapshot(rows=rows, flush=pausing, pausing=pausing)
        if pausing:
            self._pause(checkpoint=True)

    def _take_snapshot(self, *, rows: int = 0, flush: bool = False, pausing: bool = False, first: bool = False) -> None:
        if self._failover is None or self._tracker.replaying:
            return
        self._failover.count_rows(rows)
        if self._failover.is_ready(flush=flush):
            own = {"batches": self._batches.state_dict(), "schedulers": self._schedulers.state_dict(look_again=first)}
            self._failover.take(self.step, self._seconds, self._tracker.cursor, own, None if pausing else self._saved)
        if first:
            self._failover.wait_for_first_notes()

    def _write_owed_checkpoint(self) -> None:
        if self._failover is not None and self._failover.owes_checkpoint:
            self._failover.owes_checkpoint = False
            self._pause(checkpoint=True)

    @property
    def _seconds(self) -> float:
        return self.seconds_before + time.monotonic() - self._started

    def _pause(self, *, checkpoint: bool, can_wait: bool = True) -> None:
        """All workers are here. Checkpoint if asked. If one of them has had a signal, checkpoint and exit."""
        signal, accumulating = self._gather_status()
        if not checkpoint and not signal:
            return
        if accumulating and can_wait:  # A gradient that has not been applied would be in no checkpoint.
            self._checkpoint_due = True
            return
        if not self._tracker.replaying:  # Otherwise nothing has been trained since the checkpoint that is there.
            self._save()
        if signal:
            self._exit(signal)

    def _exit(self, signal: int) -> None:
        if signal == SERVER_LEAVING:
            raise PeerError(f"a server was asked to stop, so the job has taken a checkpoint at step {self.step}")
        with contextlib.closing(self):
            self._stop.raise_for_shortage(self.step)
            if comm.index() == 0:
                logger.info("stopped at step %d with a checkpoint; run the same command to go on", self.step)
            self._worker.interrupted = True
        raise SystemExit(128 + signal)

    def _gather_status(self) -> tuple[int | None, bool]:
        """Add up the workers' rows. Return the signal that any has had, and whether any is accumulating."""
        is_repeating = self._failover is not None and self._failover.is_repeating
        own = [self._own_rows, self._stop.signal, self._optimizer._accumulating or is_repeating]
        rows, signals, accumulating = zip(*comm.all_gather_json(own, "fleet.Run"), strict=True)
        self.rows += sum(rows)
        self._own_rows = 0
        # A worker's own signal counts before a server's leaving.
        signal = min(filter(None, signals), key=lambda number: number == SERVER_LEAVING, default=None)
        return signal, any(accumulating)

    def _save(self) -> None:
        with phases.checkpoint():
            own = {"batches": self._batches.state_dict(), "schedulers": self._schedulers.state_dict()}
            place = self._tracker.cursor.model_dump()
            meta = {"step": self.step, "rows": self.rows, "seconds": self._seconds, "place": place}
            self._checkpoints.save(self.step, meta, own)
        if self._failover is not None and self._tracker.cursor.data is None:
            self._failover.drop_snapshots()
        self._checkpoint_due = False
        self._saved = time.monotonic()

    def _on_arrival(self) -> None:
        self._checkpoints.restore_again()
        self._schedulers.load_state_dict(self._stored.get("schedulers", {}))
        if self._failover is not None and (cost := self._failover.arrive()) and self._folder is not None:
            self._record_failover(*cost)
        if self._failover is not None and not self._failover.has_notes and self._tracker.cursor.data is not None:
            self._take_snapshot(first=True)  # The loop began while the script was still on its way to the checkpoint.

    def _record_failover(self, lost: str, seconds: float) -> None:
        losses.record(self._path, lost, self.step, seconds=seconds)

    def _open_folder(self) -> dict[str, Any]:
        self._folder = Folder(self._path)
        self._closing.callback(self._folder.close)
        return self._folder.last_status()

    def _announce(self, last_status: Mapping[str, Any]) -> None:
        if self._folder is None or self._history is None:
            return
        self._folder.publish(self._status)
        self._history.begin_attempt(self.step, self.seconds_before, self.restarts)
        if self._failover is not None:
            self._failover.report_to(self._record_failover)
        reached = 0 if last_status.get("finished") else last_status.get("step", 0)
        if self._failover is not None and self._failover.finished_step is not None:
            reached = self._failover.finished_step
        if reached > self.step:
            losses.record(self._path, "the job", self.step, steps_redone=reached - self.step)
            if self._failover is not None:
                self._failover.cancel_report()
        if self._tracker.replaying:
            logger.info("resuming %s from step %d", self._path, self.step)
        elif step := last_status.get("step"):
            logger.warning("%s reached step %s but has no checkpoint; training from the start", self._path, step)

    def _status(self) -> dict[str, Any]:
        status = {"step": self.step, "pids": self._worker.pids, "restarts": self.restarts, "finished": self._finished}
        if self._worker.replication is not None:
            status["shards_with_one_copy"] = self._worker.replication.shards_with_one_copy
        return status

    def _finish(self) -> None:
        self._finished = self._ended_well and self.step > 0
        self.close()
