"""The Prometheus metrics of a server, added up over its processes."""

import time
from collections.abc import Iterator
from pathlib import Path

import prometheus_client as prometheus
import psutil
from prometheus_client import multiprocess

from oarlock.data import Batch
from oarlock.serving.version import Version

CONTENT_TYPE = prometheus.CONTENT_TYPE_LATEST
_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10)
_ROWS = (1, 4, 16, 64, 256, 1024, 4096)


class Metrics:
    """With a `shared_folder`, PROMETHEUS_MULTIPROC_DIR must name it from the start of the process."""

    def __init__(self, shared_folder: Path | None) -> None:
        self._shared_folder = shared_folder
        self._registry = prometheus.CollectorRegistry()

        def counter(name: str, text: str, *labels: str) -> prometheus.Counter:
            return prometheus.Counter(f"oarlock_{name}", text, labels, registry=self._registry)

        def histogram(name: str, text: str, buckets: tuple[float, ...]) -> prometheus.Histogram:
            return prometheus.Histogram(f"oarlock_{name}", text, buckets=buckets, registry=self._registry)

        def gauge(name: str, text: str, *labels: str, largest: bool = False) -> prometheus.Gauge:
            return prometheus.Gauge(
                f"oarlock_{name}",
                text,
                labels,
                registry=self._registry,
                multiprocess_mode="livemax" if largest else "livesum",
            )

        self.requests = counter("requests", "Scoring requests, by HTTP status", "status")
        self.latency = histogram("request_seconds", "From a request's headers to its reply", _SECONDS)
        self.queue = gauge("queued_requests", "Requests that are being read, waiting or being scored")
        self.failed_updates = counter("failed_updates", "Tries to take a model that could not be served")
        self._batch_rows = histogram("batch_rows", "Rows that were scored together", _ROWS)
        self._ids = counter("ids", "Ids that were looked up", "slot")
        self._unknown_ids = counter("unknown_ids", "Ids that the model has no row for", "slot")
        self._model = gauge("model", "Processes that serve the model with this id", "id")
        self._age = gauge("model_age_seconds", "Time since the served model was written", largest=True)
        self._model_id: str | None = None

    def count_batch(self, version: Version, batch: Batch) -> None:
        self._batch_rows.observe(len(batch))
        counts = version.unknown_ids.count(batch.sparse).tolist()  # Empty for a model without a table.
        for slot, seen, unknown in zip(batch.sparse.names, *counts, strict=False):
            self._ids.labels(slot).inc(seen)
            self._unknown_ids.labels(slot).inc(unknown)

    def note_model(self, model_id: str | None, written: float) -> None:
        self._age.set(time.time() - written)
        if self._model_id not in (None, model_id):
            self._model.labels(self._model_id).set(0)
            if self._shared_folder is None:  # Labels cannot be taken out of the shared files.
                self._model.remove(self._model_id)
        self._model.labels(model_id).set(1)
        self._model_id = model_id

    def render(self) -> bytes:
        if self._shared_folder is None:
            return prometheus.generate_latest(self._registry)
        for file in self._shared_folder.glob("gauge_live*.db"):
            if not psutil.pid_exists(int(file.stem.rpartition("_")[2])):
                file.unlink(missing_ok=True)
        return prometheus.generate_latest(_Everyone(None, str(self._shared_folder)))  # type: ignore[no-untyped-call]


class _Everyone(multiprocess.MultiProcessCollector):
    """The metrics of all processes, without a series for every model that they have ever served."""

    def collect(self) -> Iterator[prometheus.Metric]:
        for family in super().collect():  # type: ignore[no-untyped-call]
            if family.name == "oarlock_model":
                family.samples = [sample for sample in family.samples if sample.value]
            yield family
