"""A job's training loop, as every worker runs it."""

import contextlib
import dataclasses
import functools
import itertools
import json
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from oarlock import fleet
from oarlock.data import HASH_NAMES
from oarlock.data.names import listed
from oarlock.errors import ConfigError
from oarlock.jobs import building, carry_over, devices, fitting, modules
from oarlock.jobs.averaging import Average, measure_norms
from oarlock.jobs.config import RECORD, Job
from oarlock.jobs.data import cells, datasets, sources
from oarlock.jobs.early_stopping import EarlyStopping
from oarlock.jobs.folder import RunFolder, fingerprints, fixed_keys
from oarlock.jobs.report.summary import figures, scalars
from oarlock.jobs.warm_start import WarmStart
from oarlock.log import logger
from oarlock.metrics import unknown_ids
from oarlock.metrics.curves import Curves
from oarlock.models.base import Model
from oarlock.nn.embedding import tables_of
from oarlock.nn.handle import dense_only
from oarlock.parallel import inputs
from oarlock.parallel.graphs import ForwardBackward
from oarlock.profiler import diagnosis
from oarlock.run.checkpoints import Checkpoints
from oarlock.run.failover import losses
from oarlock.runtime import comm, tuning
from oarlock.tasks.evaluation import measure
from oarlock.tasks.kinds import Binary

# Where a checkpoint keeps what was chosen for a job that named no model.
_AUTOMATIC = "the automatic choices"
# Chosen keys that are not worth printing.
_UNSAID = ("data.columns", "model.cross_layers", "table.init_range")
_NORM_ROWS = 32
_TIDY_EVERY = 64
# Far too small to have an effect, and far above the denormal floats.
_LEAST_WEIGHT = 1e-12
_LEAST_MOMENT = 1e-20


def train(request: Job, out: Path) -> None:
    """Train, evaluate and save a job in `out`, going on from the last checkpoint there."""
    folder = RunFolder(out)
    request = sources.separate(request, out)
    if not comm.lead(lambda: folder.has_finished(request), "a look at the run's folder"):
        trainer = Trainer(request, folder)
        trainer.report(trainer.fit())


class Trainer:
    """One attempt at a job. `request` is the job as the user gave it, and `job` has every default settled."""

    def __init__(self, request: Job, folder: RunFolder) -> None:
        self.folder = folder
        device = devices.choose_together(request.train.device)
        user_class = building.user_class(request)
        files = fingerprints(request)
        # Before the data is opened, since workers that open it differently would wait for each other.
        _check_same_everywhere(fixed_keys(request.to_dict()), files)
        warm_start = _find_warm_start(request.train.init_from)
        self.began = time.monotonic()
        checkpointed = comm.lead(folder.checkpointed_job, "a look at the last checkpoint")

        job, self.data = _settle(request, warm_start, checkpointed)
        self.job = job
        if user_class is not None and not modules.asks_for(user_class, "table"):
            job.table.lr = None
        chosen = _chosen_keys(request, job)
        self._say_choices(chosen)
        if warm_start is not None:
            warm_start.check(job)

        transforms = fitting.transforms(job, self.data, warm_start, checkpointed)
        self._build(transforms, user_class, device)
        self.early_stopping = EarlyStopping()
        self.average = self._make_average()
        self.run = fleet.Run(
            folder.path,
            self.model,
            self.optimizer,
            checkpoint_every=job.train.checkpoint_every,
            state={"plateau": self.early_stopping, **({"average": self.average} if self.average else {})},
            job=self._identity(files, transforms, warm_start, checkpointed),
            tensorboard=job.train.tensorboard,
        )
        comm.lead(lambda: folder.write_job(job), "job.toml")
        self.state = Checkpoints(folder.state, self.model, self.optimizer, state={}, job={}, keep=1)
        self.steps_before = warm_start.record.get("steps", 0) if warm_start else 0
        if warm_start is not None and not self.run.step:
            self._start_from(warm_start)
        # What is stored with the model: enough to rebuild it, and to know its job again.
        self.record = {"job": job.redacted().to_dict(), "chosen": chosen, "files": files, **transforms.record()}

    def fit(self) -> float:
        """Train, and leave the best model stored and loaded. Return the seconds to the last update, in all attempts."""
        settings = self.job.train
        last_update = time.monotonic()
        scores = None
        for epoch in self.run.passes(itertools.islice(itertools.count(1), settings.epochs)):
            # Stopping here, and not at the end of the pass before, lets that pass finish and be checkpointed.
            if settings.patience and self.early_stopping.waited >= settings.patience:
                break
            self._train_epoch()
            last_update = time.monotonic()
            with self._averaged():
                scores = self._validate()
                if scores is not None:
                    self._judge_epoch(epoch, scores)
        if not settings.patience:
            with self._averaged():
                self._save(scores or self._validate())
        if settings.patience or self.average:
            fleet.load(self.folder.model, self.model)
        return self.run.seconds_before + last_update - self.began

    def report(self, seconds: float) -> None:
        """Measure the model on the held-out rows, and write the results."""
        metrics: dict[str, Any] = {
            "rows": self.run.rows,
            "seconds": seconds,
            "rows_per_second": self.run.rows / seconds,
            "table_rows": sum(map(len, tables_of(self.model).values())),
            "restarts": self.run.restarts,
            "epochs": self.early_stopping.epochs or self.job.train.epochs,
        }
        metrics |= comm.lead(lambda: losses.totals(self.folder.path), "a look at the run's failovers")
        findings: dict[str, Any] = {}
        for name, title, rows in (("valid", "validation", self.data.valid), ("test", "test", self.data.test)):
            if rows is not None:
                curves = {task.name: Curves() for task in self.objective.tasks if isinstance(task, Binary)}
                metrics[name] = measure(self.model, self.objective, rows, curves)
                if name == "test" and self.job.data.test == self.job.data.train:
                    metrics[name]["on_training_rows"] = True
                    title = "training"
                findings = {"curves_of": title, "curves": {label: curve.compute() for label, curve in curves.items()}}
        if self.job.train.patience:
            metrics["best_epoch"] = self.early_stopping.best_epoch if metrics["valid"]["rows"] else metrics["epochs"]
        findings["warnings"] = comm.lead(lambda: self._warn_of_unknown_ids(metrics), "a look at unknown ids")
        comm.lead(lambda: self.folder.write_results(metrics, findings | diagnosis.findings()), "metrics.json")

    def _say_choices(self, chosen: list[str]) -> None:
        if self.data.choice is not None:
            _say(self.data.choice.reason)
        keys = fixed_keys(self.job.to_dict())
        if shown := [f"{key} = {_shown(keys[key])}" for key in chosen if key not in _UNSAID]:
            basis = "the data and the earlier run" if self.job.train.init_from else "the data"
            _say(f"Chosen from {basis}: {', '.join(shown)}")

    def _build(
        self, transforms: building.Transforms, user_class: modules.ModuleClass | None, device: torch.device
    ) -> None:
        """Make the objective, the model and the optimizer."""
        job = self.job
        torch.manual_seed(job.train.seed)
        model = building.build(job, transforms, user_class)
        self.objective = building.objective(job, transforms.labels, model)
        if job.model.init == "base_rate" and isinstance(model, Model):
            building.start_at_base_rates(model, self.objective, self.data.sample)
        model.to(device)
        tuning.fit_matmul(model)
        if tables_of(model):
            tuning.fit_threads(model)
        self.model = fleet.distributed_model(model)
        inner = building.dense_optimizer(job, dense_only(self.model.parameters()))
        self.optimizer = fleet.distributed_optimizer(inner, self.model)
        # A user's module may do anything on the host, and a retriever draws its negatives there.
        may_replay = user_class is None and self.objective.retrieval is None
        loss = functools.partial(self.objective.loss, self.model)
        self.forward_backward = ForwardBackward(self.optimizer, loss, self.data.train.batch_size, may_replay=may_replay)

    def _make_average(self) -> Average | None:
        if not (steps := self.job.train.average_steps):
            return None
        if not self.job.can_average:  # No error, since a run's job.toml has the key and `--set` may change the mode.
            _say('Weights are not averaged: train.average_steps needs mode "sync", without local_sgd or sharding 3')
            return None
        return Average(self.model, steps)

    def _identity(
        self,
        files: dict[str, Any],
        transforms: building.Transforms,
        warm_start: WarmStart | None,
        checkpointed: dict[str, Any] | None,
    ) -> dict[str, Any]:
        """What checkpoints store of the job. The next attempt reads its choices there, and must agree with it."""
        keys = fixed_keys(self.job.to_dict())
        if self.data.choice is not None:
            keys[_AUTOMATIC] = self.data.choice.keys
        elif checkpointed and _AUTOMATIC in checkpointed:
            keys[_AUTOMATIC] = checkpointed[_AUTOMATIC]
        if checkpointed is None or "transforms" in checkpointed:  # Older checkpoints have none.
            keys["transforms"] = transforms.record()
        # As in a script of the user's own, the model's code may be mended between attempts.
        keys["files"] = files | {"model.name": None}
        keys.pop("data.encoding", None)  # The dataset's fingerprint has it, and lets an older checkpoint gain one.
        keys["the earlier run"] = warm_start and warm_start.checksum
        return keys

    def _start_from(self, source: WarmStart) -> None:
        before = source.job
        if before is not None and fitting.needs_carry_over(before, self.job):
            afresh = carry_over.start(source, self.job, self.model, self.optimizer)
            _say(f"Going on from {source.path}. {_what_is_kept(before, self.job, afresh)}")
        elif source.kind == "checkpoint":
            self.state.start_from(Path(source.path), with_optimizer=_has_same_optimizer(before, self.job))
            _say(f"Going on from {source.path}")
        else:
            fleet.load(source.path, self.model)
        if source.kind != "checkpoint":
            lacks = "dense weights" if source.kind == "tables" else "counts, as its run's folder would"
            _say(f"Starting from {source.path}, which holds no optimizer state and no {lacks}")
        elif before is not None:
            if before.table.optimizer != self.job.table.optimizer:
                _say("table.optimizer has changed, so its state starts afresh")
            if not _has_same_optimizer(before, self.job):
                _say("train.optimizer has changed, so its state starts afresh")

    def _train_epoch(self) -> None:
        shrink_every = self.job.table.shrink_every
        device = devices.of(self.model)
        for batch in self.run.batches(self.data.train):
            loss = self.forward_backward.run(batch.to(device, non_blocking=True))
            self.optimizer.step()
            if self.average is not None:
                self.average.update()
            if self.job.train.weight_decay and self.run.step % _TIDY_EVERY == 0:
                self._zero_vanishing_weights()
            if shrink_every and (self.steps_before + self.run.step + 1) % shrink_every == 0:
                for table in tables_of(self.model).values():
                    table.shrink(**self.job.table.shrink_arguments())
            self.run.log(loss=loss)

    @torch.no_grad()
    def _zero_vanishing_weights(self) -> None:
        """Weight decay takes unused weights down to denormal floats, which make a CPU's step several times slower."""
        means = self.average.means if self.average else []
        for weights in (*dense_only(self.model.parameters()), *means):
            weights.mul_(weights.abs() > _LEAST_WEIGHT)
        for state in self.optimizer.state.values():
            for moments in filter(torch.is_tensor, state.values()):
                moments.mul_(moments.abs() > _LEAST_MOMENT)

    @contextlib.contextmanager
    def _averaged(self) -> Iterator[None]:
        """Within this, the model is the one to validate and store: with its averaged weights, if it has any."""
        if self.average is None or not self.average.taken:
            yield
            return
        with self.average.in_model():
            sample = self.data.sample
            # A few rows know less of the statistics than an earlier run does.
            if isinstance(self.model, Model) and (len(sample) >= _NORM_ROWS or not self.job.train.init_from):
                measure_norms(self.model, sample.to(devices.of(self.model)), datasets.chances_kept(self.job, sample))
            yield

    def _validate(self) -> dict[str, Any] | None:
        return None if self.data.valid is None else measure(self.model, self.objective, self.data.valid)

    def _judge_epoch(self, epoch: int, scores: dict[str, Any]) -> None:
        if self.objective.is_binary and all(task.weight == 1 for task in self.objective.tasks):
            best = self.early_stopping.record(scores)
        else:
            best = self.early_stopping.record_error(self.objective.error(scores))
        self.run.log_now({f"validation/{name}": value for name, value in scalars(scores).items()})
        _say(f"Epoch {epoch}, validation: {figures(scores)}{' (best so far)' if best and scores['rows'] else ''}")
        best = best or not scores["rows"]  # With nothing to judge by, the most trained model is the best guess.
        if best and self.job.train.patience:
            # Before the checkpoint that calls this epoch the best. A kill in between repeats the epoch and the save.
            self._save(scores)
        if not best and self.job.train.lr_decay:
            for group in self.optimizer.param_groups:
                group["lr"] *= self.job.train.lr_decay

    def _save(self, scores: dict[str, Any] | None) -> None:
        trained_on = inputs.of(self.model)
        id_hash = HASH_NAMES[max(HASH_NAMES)] if trained_on is None else trained_on.hash
        meta: dict[str, Any] = {
            RECORD: self.record | {"hash": id_hash, "unknown_ids": scores["unknown_ids"] if scores else {}}
        }
        self.state.write(self.folder.state, meta | {"steps": self.steps_before + self.run.step})
        fleet.save(self.folder.model, self.model, meta=meta)

    def _warn_of_unknown_ids(self, metrics: dict[str, Any]) -> list[str]:
        data = self.job.data
        if not isinstance(data.test, list):  # A fraction of the training rows is written as those are.
            return []
        sample = functools.partial(datasets.text_sample, self.job, data.test, **datasets.reading_options(data))
        usual = metrics["valid"]["unknown_ids"] if "valid" in metrics else {}
        test = metrics["test"]
        found = unknown_ids.warnings(self.model, test["unknown_ids"], usual, test["rows"], sample)
        lines = [f"In the test data, {line}" for line in found]
        for line in lines:
            logger.warning("%s", line)
        return lines


def _settle(
    request: Job, warm_start: WarmStart | None, checkpointed: dict[str, Any] | None
) -> tuple[Job, datasets.Datasets]:
    """Open the data, and fill in the keys that were left out: from a checkpoint, an earlier run, or else the data."""
    job = _with_earlier_choices(request, checkpointed or {})
    job = warm_start.inherit_defaults(job) if warm_start else job
    before = warm_start.job if warm_start else None
    is_settled = checkpointed or (warm_start and not before)
    return datasets.open_all(job, {} if is_settled else cells.unsettled_keys(request, before))


def _chosen_keys(request: Job, job: Job) -> list[str]:
    """The dotted keys that the user left out and that have a value now."""
    chosen = fixed_keys(job.to_dict()).keys() - fixed_keys(request.to_dict()).keys()
    return sorted(chosen | {"model.name"} if request.is_auto else chosen)


def _with_earlier_choices(job: Job, checkpointed: dict[str, Any]) -> Job:
    """An unfinished run keeps what it chose from its data, even if the data has been mended since."""
    if job.is_auto and _AUTOMATIC in checkpointed:
        job = job.filled(checkpointed[_AUTOMATIC])
    elif job.is_auto and checkpointed and "transforms" not in checkpointed:  # An older run, whose default this was.
        job = job.filled({"model.name": "dnn"})
    job = job.model_copy(deep=True)
    job.train.batch_size = job.train.batch_size or checkpointed.get("train.batch_size")
    job.table.lr = job.table.lr or checkpointed.get("table.lr")
    job.table.pooling = job.table.pooling or checkpointed.get("table.pooling")
    job.keep_cell_keys({key.removeprefix("data."): value for key, value in checkpointed.items()})
    job.data.shared = job.data.shared or checkpointed.get("data.shared")
    for key in ("history", "item_features", "all_positions"):
        if getattr(job.model, key) is None and f"model.{key}" in checkpointed:
            setattr(job.model, key, checkpointed[f"model.{key}"])
    return job


def _has_same_optimizer(before: Job | None, job: Job) -> bool:
    return before is None or before.train.optimizer_name == job.train.optimizer_name


def _what_is_kept(before: Job, job: Job, afresh: list[str]) -> str:
    old, new = (each.to_schema().feature_names for each in (before, job))
    parts = {
        "Kept": [name for name in new if name in old],
        "New" if job.model.file else "New, with no effect at first": [name for name in new if name not in old],
        "Dropped": [name for name in old if name not in new],
        "Starting afresh, as their shapes have changed": afresh,
    }
    return " ".join(f"{title}: {listed(names)}." for title, names in parts.items() if names)


def _shown(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _find_warm_start(path: str | None) -> WarmStart | None:
    if path is None:
        return None
    return WarmStart(**comm.lead(lambda: dataclasses.asdict(WarmStart.at(path)), "a look at the earlier run"))


def _check_same_everywhere(keys: dict[str, Any], files: dict[str, Any]) -> None:
    """Each host reads its own copy of the job file. Only the paths in them may differ."""
    paths = ("data.pipe_folder", "train.init_from")
    mine = {key: "files" if key in paths else value for key, value in keys.items()}
    mine["model.name"] = keys["model.name"].rpartition(":")[2]
    mine |= {f"the sizes of the files of {key}": found["sizes"] for key, found in files.items()}
    first, *others = comm.all_gather_json(mine, "comparing the workers' jobs")
    for index, theirs in enumerate(others, 1):
        if differing := [key for key in first | theirs if first.get(key) != theirs.get(key)]:
            raise ConfigError(
                f"workers 0 and {index} differ in {', '.join(differing)}; give every host the same job and data"
            )


def _say(message: str) -> None:
    if fleet.is_first_worker():
        logger.info("%s", message)
