"""Fits a job's transforms to its data, or takes them from a checkpoint or an earlier run."""

from typing import Any

import torch

from oarlock.checkpoint import Reader, tree
from oarlock.data import Schema
from oarlock.jobs.building import Transforms
from oarlock.jobs.config import Job
from oarlock.jobs.data import catalogue, datasets
from oarlock.jobs.warm_start import WarmStart
from oarlock.models.bins import Bins
from oarlock.models.dense import DenseTransform
from oarlock.models.retrieval.catalogue import Catalogue, Item
from oarlock.parallel.exchange import trees


def needs_carry_over(before: Job, job: Job) -> bool:
    """Whether an earlier job's weights must be moved by name, as the features or the catalogue may have changed."""
    return bool(job.target) or before.to_schema().feature_names != job.to_schema().feature_names


def transforms(
    job: Job, data: datasets.Datasets, source: WarmStart | None, checkpointed: dict[str, Any] | None
) -> Transforms:
    """A checkpoint's, or else an earlier run's, with whatever is new fitted to the sample. Every worker calls this."""
    schema = job.to_schema()
    before = source.job if source else None
    if checkpointed and "transforms" in checkpointed:
        return Transforms.stored(checkpointed["transforms"], schema)
    if source and before and not needs_carry_over(before, job):
        return Transforms.stored(source.record, schema)
    # A checkpoint that holds no record of its transforms had them fitted to the first rows of a stream.
    from_head = checkpointed is not None and not job.data.shuffle
    fitted = Transforms.fit(job, data.train.head(datasets.SAMPLE_ROWS) if from_head else data.sample)
    if source and before:
        earlier = Transforms.stored(source.record, before.to_schema())
        dense = _with_earlier_inputs(fitted.dense, schema, earlier.dense, before.to_schema())
        fitted = earlier._replace(dense=dense)
    if not job.target:
        return fitted
    items = catalogue.read(job, data.train)
    if source and before:
        for id, item in _earlier_items(source, before, job).items():
            if id not in items or not _has_features(items[id]):
                items[id] = item._replace(targets=items.get(id, item).targets)
    return fitted._replace(catalogue=Catalogue.of(items))


def _has_features(item: Item) -> bool:
    """An item that the new rows have only in histories has none."""
    return any(item.cells) or any(bits != catalogue.MISSING_BITS for bits in item.number_bits)


def _with_earlier_inputs(fitted: DenseTransform, new: Schema, earlier: DenseTransform, old: Schema) -> DenseTransform:
    """The new transform, in which each remaining column keeps its flag and its number of bins.

    The values for those columns are loaded later, with the earlier weights.
    """
    had_flag = {name: place in earlier.flagged for place, name in enumerate(old.dense_names)}
    flagged = [place for place, name in enumerate(new.dense_names) if had_flag.get(name, place in fitted.flagged)]
    counts = {}
    for axis in ("pieces", "buckets"):
        known = _bin_counts(getattr(fitted, axis), new) | _bin_counts(getattr(earlier, axis), old)
        counts[axis] = [known[name] for name in new.dense_names]
    dense = DenseTransform(new.dense_width, flagged, **counts)
    for name in dense.feature_axes():
        dense.get_buffer(name).copy_(fitted.get_buffer(name))
    added = torch.tensor([place for place, name in enumerate(new.dense_names) if name not in had_flag])
    for bins in dense.bins:
        if (own := getattr(fitted, bins.axis)) is not None:
            places = torch.isin(bins.sources, added)
            for name in bins.feature_axes():
                bins.get_buffer(name)[places] = own.get_buffer(name)[torch.isin(own.sources, added)]
    return dense


def _bin_counts(bins: Bins | None, schema: Schema) -> dict[str, int]:
    return dict(zip(schema.dense_names, bins.counts if bins else [0] * schema.dense_width, strict=True))


def _earlier_items(source: WarmStart, before: Job, job: Job) -> dict[int, Item]:
    """The earlier catalogue, with this job's features: a new one is missing. No item counts as a target yet."""

    def read() -> dict[str, Any]:
        dense = tree.read(Reader(source.path), "dense")
        return {name.removeprefix("catalogue."): each for name, each in dense.items() if name.startswith("catalogue.")}

    items = Catalogue(trees.from_first(read, "worker 0's reading of the earlier catalogue")).items()
    old_slots, old_columns = catalogue.item_features(before)
    slots, columns = catalogue.item_features(job)
    moved = {}
    for id, item in items.items():
        cells = dict(zip(old_slots, item.cells, strict=True))
        bits = dict(zip(old_columns, item.number_bits, strict=True))
        numbers = [bits.get(name, catalogue.MISSING_BITS) for name in columns]
        moved[id] = Item(item.text, 0, [cells.get(name, []) for name in slots], numbers)
    return moved
