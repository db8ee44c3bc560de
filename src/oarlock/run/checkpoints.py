"""A run's checkpoints: everything that training depends on, as of one step."""

import contextlib
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol

import torch

from oarlock.checkpoint import Reader, Writer, disk, manifest, tree
from oarlock.errors import ConfigError, NewerFormatError, StoreError, UnreadableError
from oarlock.log import logger
from oarlock.nn.embedding import tables_of
from oarlock.parallel import inputs
from oarlock.parallel.exchange import trees
from oarlock.parallel.optimizer import DistributedOptimizer
from oarlock.run import saving, table_parts
from oarlock.run.changes import refuse_changes
from oarlock.run.randomness import random_state, set_random_state
from oarlock.runtime import comm, environment
from oarlock.transport import storage

_NAME = re.compile(r"step-(\d+)")


class Stateful(Protocol):
    def state_dict(self) -> Mapping[str, Any]: ...
    def load_state_dict(self, state: Any, /) -> object: ...


class Checkpoints:
    """Every worker calls every method. Only worker 0 needs to see `folder`."""

    def __init__(
        self,
        folder: Path,
        model: torch.nn.Module,
        optimizer: DistributedOptimizer,
        state: Mapping[str, Stateful],
        job: Mapping[str, Any],
        keep: int,
    ) -> None:
        self.folder = folder
        self._model = model
        self._optimizer = optimizer
        self.state = state
        self._keep = keep
        tables = {name: table._backing.spec.to_json() for name, table in tables_of(model).items()}
        self._one_optimizer = optimizer._replica.mode.one_optimizer
        identity = {"job": dict(job), "tables": tables, "optimizer": optimizer._kind, "state": sorted(state)}
        self.identity = manifest.plain(identity, "fleet.Run's job")
        for name, thing in state.items():
            if not hasattr(thing, "state_dict") or not hasattr(thing, "load_state_dict"):
                raise ConfigError(f"state[{name!r}] needs the methods state_dict and load_state_dict")
            tree.pack(thing.state_dict(), f"state[{name!r}]")  # Better to fail now than at the first checkpoint.
        # Kept until the script is back at the checkpoint's place, for `restore_again`.
        self._restored: dict[str, Any] | None = None
        self._changes: list[int] = []

    def save(self, step: int, meta: Mapping[str, Any], own_state: Mapping[str, Any]) -> None:
        self.write(self.folder / f"step-{step:09}", meta, own_state)

    def write(self, path: Path, meta: Mapping[str, Any], own_state: Mapping[str, Any] | None = None) -> None:
        saving.settle(self._model, "a checkpoint")
        own = {"random": random_state(), "optimizer": self._optimizer.state_dict(), "run": own_state or {}}
        if self._one_optimizer and comm.index():
            del own["optimizer"]
        dense = saving.gather_dense(self._model)
        workers = trees.to_first(own, "a checkpoint")

        tables = {name: module._backing.table for name, module in tables_of(self._model).items()}
        what = "worker 0's writing of a checkpoint"
        with contextlib.ExitStack() as drafting:
            writers: list[Writer] = []  # Only worker 0 runs `begin` and `finish`, and so has one.

            def begin() -> str:
                about = {**meta, "identity": self.identity}
                writers.append(drafting.enter_context(Writer.open(path, "checkpoint", about)))
                return str(writers[0].draft)

            def finish() -> None:
                (writer,) = writers
                with drafting.pop_all():
                    if isinstance(stored, OSError):  # The writer turns it into a message that all workers then get.
                        raise stored
                    writer.manifest.tables = stored
                    writer.manifest.inputs = inputs.of(self._model)
                    tree.write(writer, "dense", dense)
                    tree.write(writer, "workers", workers)
                    tree.write(writer, "state", {name: thing.state_dict() for name, thing in self.state.items()})
                for old in self._listed()[self._keep :]:
                    disk.remove_folder(old)

            draft = Path(comm.lead(begin, what))
            try:
                stored: dict[str, manifest.StoredTable] | OSError = table_parts.write(draft, tables)
            except OSError as error:
                stored = error
            comm.lead(finish, what)
        environment.tell_launcher_of_progress()

    def restore(self) -> dict[str, Any] | None:
        """Load the newest checkpoint that is whole, and return its `meta`."""
        saving.settle(self._model, "fleet.Run")
        self._restored = trees.from_first(self._read_newest, "worker 0's reading of a checkpoint")
        if self._restored is None:
            return None
        self._apply(self._restored)
        return dict(self._restored["meta"])

    def newest_step(self) -> int | None:
        """On worker 0: the step of the newest checkpoint, whole or not."""
        return next((_step_of(path) for path in self._listed()), None)

    def current(self) -> dict[str, Any]:
        """The state that all workers have in common, without the tables. It shares the model's memory."""
        state = {name: thing.state_dict() for name, thing in self.state.items()}
        return {"dense": saving.own_dense(self._model), "optimizer": self._optimizer.state_dict(), "state": state}

    def take_over(self, common: Mapping[str, Any], own: Mapping[str, Any]) -> None:
        """Restore what `current` gave, and this worker's own state, beside tables that the servers have kept."""
        self._restored = {"path": None, "dense": common["dense"], "state": common["state"]}
        self._restored["workers"] = [own] * comm.size()
        self._apply(self._restored)

    def own_state(self) -> dict[str, Any]:
        """What this worker gave to `save` for the checkpoint that has just been restored."""
        if self._restored is None:
            return {}
        workers = self._restored["workers"]
        return dict(workers[comm.index() % len(workers)].get("run", {}))

    def start_from(self, path: Path, *, with_optimizer: bool = True) -> None:
        """Take over what another job wrote with `write`. Learning rates, weight decay and the like stay this job's."""
        saving.settle(self._model, "--init-from")
        own_groups = [dict(group) for group in self._optimizer.param_groups]
        restored = trees.from_first(lambda: self._read(Reader(path)), "worker 0's reading of an earlier run")
        if not with_optimizer:
            own = self._optimizer.state_dict()
            restored["workers"] = [worker | {"optimizer": own} for worker in restored["workers"]]
        self._apply(restored)
        for group, settings in zip(self._optimizer.param_groups, own_groups, strict=True):
            group.update(settings)

    def restore_again(self) -> None:
        """Undo what the script has changed on its way back to the checkpoint, which holds those changes already."""
        restored = self._restored
        self._restored = None
        if restored is not None:
            saving.settle(self._model, "resuming")
            if restored["path"] is not None and self._changes != self._count_changes():
                comm.lead(lambda: saving.read_tables(Reader(restored["path"]), self._model), "resuming")
            self._apply(restored)

    def _apply(self, restored: dict[str, Any]) -> None:
        restored = tree.unpack(tree.pack(restored, "checkpoint"))  # Optimizers keep the tensors that they are given.
        saving.set_dense(self._model, restored["dense"])
        workers = restored["workers"]
        own = workers[comm.index() % len(workers)]
        stored = own["optimizer"] if "optimizer" in own and not self._one_optimizer else workers[0]["optimizer"]
        sizes = [len(group["params"]) for group in stored["param_groups"] if group["params"]]
        if sizes == [len(group["params"]) for group in self._optimizer.param_groups if group["params"]]:
            self._optimizer.load_state_dict(stored)
        elif self._restored is None:  # Until the script is back at the checkpoint, it may still add groups.
            raise ConfigError(
                f"cannot resume from {restored['path']}: its optimizer had groups of {sizes} parameters. "
                "Add all groups before fleet.Run, with any that start later frozen"
            )
        for name, thing in self.state.items():
            thing.load_state_dict(restored["state"][name])
        if comm.index() < len(workers):  # A new worker keeps its own, and so differs from the others.
            set_random_state(own["random"])
        self._changes = self._count_changes()

    def _count_changes(self) -> list[int]:
        """A number for each table that grows whenever the table changes."""
        return [table._backing.changes + table._backing.table.step for table in tables_of(self._model).values()]

    def _listed(self) -> list[Path]:
        """The newest first."""
        found = [path for path in self.folder.glob("step-*") if _NAME.fullmatch(path.name)]
        return sorted(found, key=_step_of, reverse=True)

    def _read_newest(self) -> dict[str, Any] | None:
        disk.recover(self.folder)
        damaged: dict[Path, StoreError] = {}
        for path in storage.retrying(self._listed, self.folder):
            try:
                reader = Reader(path)
                if warning := refuse_changes(path, reader.meta["identity"], self.identity):
                    logger.warning("%s", warning)
                restored = self._read(reader)
            except (NewerFormatError, UnreadableError):  # Going back from one that is whole would lose its training.
                raise
            except StoreError as error:
                logger.warning("%s; looking for an earlier checkpoint", error)
                damaged[path] = error
                continue
            for broken in damaged:  # Out of the way of the checkpoints to come, but not deleted.
                disk.set_aside(broken, "damaged")
            return restored
        if damaged:
            raise StoreError(
                f"no checkpoint in {self.folder} is whole: {'; '.join(map(str, damaged.values()))}. "
                "Restore one from a copy, or delete that folder to train from the start"
            )
        return None

    def _read(self, reader: Reader) -> dict[str, Any]:
        dense = saving.check_fit(reader, self._model)
        saving.read_tables(reader, self._model)
        rest = {name: tree.read(reader, name) for name in ("workers", "state")}
        return {"path": str(reader.path), "meta": reader.meta, "dense": dense, **rest}


def _step_of(path: Path) -> int:
    return int(path.name.removeprefix("step-"))
