"""A job's training loop, as every worker runs it."""

import dataclasses
import functools
import itertools
import logging
import time
from pathlib import Path
from typing import Any

import torch
from torch.nn.functional import binary_cross_entropy_with_logits

from oarlock import fleet
from oarlock.data import Batch
from oarlock.data.datasets.base import Dataset
from oarlock.errors import ConfigError
from oarlock.jobs import modules, recipe
from oarlock.jobs.config import RECORD, Job
from oarlock.jobs.data import datasets, sources
from oarlock.jobs.early_stopping import Plateau
from oarlock.jobs.evaluation import logits_of, measure
from oarlock.jobs.folder import RunFolder, fingerprints, identity
from oarlock.jobs.report.summary import figures
from oarlock.jobs.warm_start import Earlier
from oarlock.metrics import unknown_ids
from oarlock.metrics.curves import Curves
from oarlock.nn.embedding import tables_of
from oarlock.nn.handle import dense_only
from oarlock.parallel import inputs
from oarlock.profiler import diagnosis
from oarlock.run.checkpoints import Checkpoints
from oarlock.runtime import comm, tuning

log = logging.getLogger("oarlock")


def train(request: Job, out: Path) -> None:
    """Train, evaluate and save a job in `out`, going on from the last checkpoint there."""
    folder = RunFolder(out)
    request = sources.separate(request, out)
    if comm.lead(lambda: folder.holds(request), "a look at the run's folder"):
        return
    maker, files = recipe.named_class(request), fingerprints(request)
    # Before the data is opened, since workers that open it differently would wait for each other.
    _check_same_everywhere(identity(request.to_dict()), files)
    earlier = _find_earlier(request.train.init_from)
    opened = time.monotonic()
    attempt = comm.lead(folder.earlier_attempt, "a look at the last checkpoint")
    job = earlier.lend_defaults(request) if earlier else request
    job, data = datasets.open_all(_keep_defaults(job, attempt) if attempt else job)
    if maker is not None and not modules.asks_for(maker, "table"):
        job.table.lr = None
    schema, keys = job.data.to_schema(), identity(job.to_dict())
    chosen = {key: keys[key] for key in sorted(keys.keys() - identity(request.to_dict()).keys())}
    if shown := [f"{key} = {str(value).lower()}" for key, value in chosen.items() if key != "data.columns"]:
        _say(f"Chosen from the data{' and the earlier run' * bool(earlier)}: {', '.join(shown)}")

    torch.manual_seed(job.train.seed)
    if earlier is not None:
        earlier.check(job)
    inherited = earlier.meta if earlier else {}
    if record := inherited or (attempt or {}).get("transforms"):
        transforms = recipe.Transforms.stored(record, schema)
    else:
        # A checkpoint that holds no record of its transforms had them fitted to the first rows of a stream.
        first_rows = attempt is not None and not job.data.shuffle
        transforms = recipe.Transforms.fit(data.train.head(datasets.SAMPLE_ROWS) if first_rows else data.sample)
    if attempt is None or "transforms" in attempt:
        keys["transforms"] = transforms.record()
    model = recipe.build(job, transforms, maker)
    tuning.fit_matmul(model)
    if tables_of(model):
        tuning.fit_threads(model)
    fleet.distributed_model(model)
    assert job.train.lr is not None
    dense = dense_only(model.parameters())
    optimizer = fleet.distributed_optimizer(torch.optim.Adam(dense, job.train.lr, fused=True) if dense else None, model)
    plateau, meta = Plateau(), recipe.meta(job, transforms, list(chosen), files)
    every, patience = job.train.checkpoint_every, job.train.patience
    run = fleet.Run(
        out,
        model,
        optimizer,
        checkpoint_every=every,
        state={"plateau": plateau},
        # As in a script of the user's own, code may be mended between attempts.
        job=keys | {"files": files | {"model.name": None}, "the earlier run": earlier and earlier.checksum},
        tensorboard=job.train.tensorboard,
    )
    comm.lead(lambda: folder.write_job(job), "job.toml")
    state, steps_before = Checkpoints(folder.state, model, optimizer, {}, {}, 1), inherited.get("steps", 0)
    if earlier is not None and not run.step:
        _start_from(earlier, job, model, state)
    if (restored := inputs.of(model)) is not None:
        meta[RECORD]["hash"] = restored.hash  # A model keeps the hash that it began with.

    def save(valid: dict[str, Any] | None) -> None:
        meta[RECORD]["unknown_ids"] = valid["unknown_ids"] if valid else {}
        state.write(folder.state, meta | {"steps": steps_before + run.step})
        fleet.save(folder.model, model, meta=meta)

    updated = time.monotonic()
    scores = None
    for epoch in run.passes(itertools.islice(itertools.count(1), job.train.epochs)):
        # Stopping here, and not at the end of the pass before, lets that pass finish and be checkpointed.
        if patience and plateau.waited >= patience:
            break
        _train_epoch(job, run, model, optimizer, data.train, steps_before)
        updated = time.monotonic()
        if data.valid is None:
            continue
        best = plateau.record(scores := measure(model, data.valid))
        _say(f"Epoch {epoch}, validation: {figures(scores)}{' (best so far)' if best else ''}")
        if best and patience:
            # Before the checkpoint that calls this epoch the best. A kill in between repeats the epoch and the save.
            save(scores)
        if not best and job.train.lr_decay:
            for group in optimizer.param_groups:
                group["lr"] *= job.train.lr_decay

    if patience:
        fleet.load(folder.model, model)
    else:
        save(scores or (measure(model, data.valid) if data.valid is not None else None))
    seconds = run.seconds_before + updated - opened
    metrics: dict[str, Any] = {
        "rows": run.rows,
        "seconds": seconds,
        "rows_per_second": run.rows / seconds,
        "table_rows": sum(map(len, tables_of(model).values())),
        "restarts": run.restarts,
        "epochs": plateau.epochs or job.train.epochs,
    }
    if patience:
        metrics["best_epoch"] = plateau.best_epoch
    findings: dict[str, Any] = {}
    for name, title, rows in (("valid", "validation", data.valid), ("test", "test", data.test)):
        if rows is not None:
            curves = {label: Curves() for label in schema.label_names}
            metrics[name] = measure(model, rows, list(curves.values()))
            findings = {"curves_of": title, "curves": {label: curve.compute() for label, curve in curves.items()}}
    if isinstance(job.data.test, list):
        findings["warnings"] = comm.lead(lambda: _warn_of_unknown_ids(job, model, metrics), "a look at unknown ids")
    comm.lead(lambda: folder.write_results(metrics, findings | diagnosis.findings()), "metrics.json")


def _keep_defaults(job: Job, attempt: dict[str, Any]) -> Job:
    """An unfinished run keeps what it chose from its data, even if the data has been mended since."""
    job = job.model_copy(deep=True)
    job.train.batch_size = job.train.batch_size or attempt.get("train.batch_size")
    job.table.lr = job.table.lr or attempt.get("table.lr")
    job.table.pooling = job.table.pooling or attempt.get("table.pooling")
    return job


def _warn_of_unknown_ids(job: Job, model: torch.nn.Module, metrics: dict[str, Any]) -> list[str]:
    assert isinstance(job.data.test, list)
    sample = functools.partial(datasets.text_sample, job.data, job.data.test, **datasets.reading_options(job.data))
    usual = metrics["valid"]["unknown_ids"] if "valid" in metrics else {}
    lines = unknown_ids.warnings(model, metrics["test"]["unknown_ids"], usual, metrics["test"]["rows"], sample)
    for line in lines:
        log.warning("In the test data, %s", line)
    return [f"In the test data, {line}" for line in lines]


def _find_earlier(place: str | None) -> Earlier | None:
    if place is None:
        return None
    return Earlier(**comm.lead(lambda: dataclasses.asdict(Earlier.at(place)), "a look at the earlier run"))


def _start_from(earlier: Earlier, job: Job, model: torch.nn.Module, state: Checkpoints) -> None:
    if earlier.kind != "checkpoint":
        fleet.load(earlier.path, model)
        lacks = "dense weights" if earlier.kind == "tables" else "counts, as its run's folder would"
        _say(f"Starting from {earlier.path}, which holds no optimizer state and no {lacks}")
        return
    state.start_from(Path(earlier.path))
    same = earlier.meta["job"]["table"]["optimizer"] == job.table.optimizer
    _say(f"Going on from {earlier.path}{'' if same else '; table.optimizer has changed, so its state starts afresh'}")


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


def _train_epoch(
    job: Job, run: fleet.Run, model: torch.nn.Module, optimizer: torch.optim.Optimizer, data: Dataset, steps_before: int
) -> None:
    shrink_every = job.table.shrink_every
    for batch in run.batches(data):
        loss = _loss(logits_of(model, batch, data.schema), batch)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if shrink_every and (steps_before + run.step + 1) % shrink_every == 0:
            for table in tables_of(model).values():
                table.shrink(**job.table.shrink_arguments())
        run.log(loss=loss)


def _loss(logits: torch.Tensor, batch: Batch) -> torch.Tensor:
    assert batch.label is not None
    if batch.weight is None:
        return binary_cross_entropy_with_logits(logits, batch.label)
    losses = binary_cross_entropy_with_logits(logits, batch.label, reduction="none")
    return fleet.mean(losses if losses.ndim == 1 else losses.mean(1), batch.weight)


def _say(message: str) -> None:
    if fleet.is_first_worker():
        log.info("%s", message)
