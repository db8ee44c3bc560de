"""All the tasks of one model: its loss, and what its outputs mean."""

import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from oarlock import fleet
from oarlock.data import Batch, Schema
from oarlock.errors import ConfigError
from oarlock.models.retrieval.base import Retrieved, Retriever
from oarlock.table.options import check_whole
from oarlock.tasks.kinds import CUTOFF, Binary, Figures, Regression, Retrieval, Task


class Objective:
    """The tasks, in the order of the job's labels.

    Attributes:
        valued: The tasks that have a number for each row, in the order of the schema's labels.
        retrieval: The task that has a list of ids for each row, if there is one.
    """

    def __init__(self, schema: Schema, tasks: Sequence[Task]) -> None:
        self.schema = schema
        self.tasks = list(tasks)
        self.valued = [task for task in tasks if not isinstance(task, Retrieval)]
        self.retrieval: Task | None = next((task for task in tasks if isinstance(task, Retrieval)), None)
        self.is_binary = all(isinstance(task, Binary) for task in tasks)

    @classmethod
    def of(cls, schema: Schema) -> "Objective":
        """For a model that a script has trained. Without a label, its output is taken for a logit."""
        names = schema.label_names or ("",)
        return cls(schema, [(Regression if name in schema.continuous_names else Binary)(name) for name in names])

    def loss(self, model: torch.nn.Module, batch: Batch) -> Tensor:
        """The mean over the tasks of each one's weight times its mean loss, unless the model has a `loss` method."""
        output = model(batch)
        if own_loss(model) is not None:
            return self._own_loss(model, output, batch)
        if self.is_binary and batch.weight is None and not self.schema.nullable and self.tasks[0].weight == 1:
            # Every row counts alike, which spares workers an exchange.
            assert batch.label is not None
            return functional.binary_cross_entropy_with_logits(self._values(model, output, batch), batch.label)
        terms = []
        if self.valued:
            outputs = self._values(model, output, batch).reshape(len(batch), len(self.valued))
            for task, column in zip(self.valued, outputs.unbind(1), strict=True):
                losses = task.losses(column, self.labels(batch, task.name).nan_to_num(0.0))
                terms.append(task.weight * fleet.mean(losses, self.row_weights(batch, task)))
        if self.retrieval is not None:
            weights = output.counts * self.row_weights(batch, self.retrieval, in_training=True)
            terms.append(self.retrieval.weight * fleet.mean(output.losses / output.counts.clamp(min=1), weights))
        return sum(terms[1:], terms[0]) / len(terms)

    def labels(self, batch: Batch, name: str) -> Tensor:
        assert batch.label is not None
        return batch.label.reshape(len(batch), len(self.valued))[:, self.schema.label_names.index(name)]

    def row_weights(self, batch: Batch, task: Task, *, in_training: bool = False) -> Tensor:
        """How much each row counts in a task. In training, a history may teach without the row's item."""
        weights = batch.dense.new_ones(len(batch)) if batch.weight is None else batch.weight
        if task.where is not None:
            weights = weights * (self.labels(batch, task.where) == 1)
        if task is not self.retrieval:
            return weights * ~self.labels(batch, task.name).isnan()
        return weights if in_training else weights * (batch.sparse[task.name].lengths > 0)

    @torch.no_grad()
    def run(self, model: torch.nn.Module, batch: Batch) -> Any:
        """The output of a model in `eval()` mode, for the methods below."""
        return model(batch.to(next((parameter.device for parameter in model.parameters()), "cpu")))

    def predict(self, model: torch.nn.Module, batch: Batch, top: int | None) -> NDArray[Any]:
        """The `values`, or with a number from `top_count` the `top`."""
        output = self.run(model, batch)
        return self.values(model, batch, output) if top is None else self.top(model, batch, output, top)

    def values(self, model: torch.nn.Module, batch: Batch, output: Any) -> NDArray[np.float64]:
        """Probabilities and numbers, shaped as the labels. In float32 every logit above 17 would give 1, and tie."""
        return self.predictions(self._values(model, output, batch).detach()).cpu().numpy()

    def predictions(self, outputs: Tensor) -> Tensor:
        if len(self.valued) == 1 or self.is_binary:
            return self.valued[0].predictions(outputs.double())
        columns = zip(self.valued, outputs.double().unbind(1), strict=True)
        return torch.stack([task.predictions(column) for task, column in columns], 1)

    def top(self, model: torch.nn.Module, batch: Batch, output: Any, count: int) -> NDArray[np.object_]:
        """The text of each row's best ids, `[rows, count]` or as many as there are. "" stands where none is left."""
        assert isinstance(model, Retriever)
        places = model.best(batch, output.queries, count).cpu().numpy()
        texts = model.catalogue.texts().take(pa.array(places.ravel(), mask=places.ravel() < 0)).fill_null("")
        return np.asarray(texts.to_numpy(zero_copy_only=False).reshape(places.shape))

    def top_count(self, asked: int | None) -> int | None:
        """How many ids a prediction lists. None if it is numbers."""
        if asked is None:
            return None if self.valued else CUTOFF
        if self.retrieval is None:
            raise ConfigError('this model retrieves no ids, so it has no top; that needs a task with loss = "softmax"')
        return check_whole("predict", "top", asked, 1)

    def shape(self, rows: int) -> tuple[int, ...]:
        return (rows, len(self.valued)) if self.schema.has_label_list and self.schema.label_names else (rows,)

    def error(self, scores: Figures) -> float | None:
        """One figure for all tasks, to which 1% of any task's error adds in proportion to its weight."""
        errors = [(task.weight, task.error(scores.get("labels", {}).get(task.name, scores))) for task in self.tasks]
        terms = [(weight, math.log(max(error, 1e-30))) for weight, error in errors if weight and error is not None]
        if not terms:
            return None
        return math.exp(sum(weight * term for weight, term in terms) / sum(weight for weight, _ in terms))

    def _own_loss(self, model: torch.nn.Module, output: Any, batch: Batch) -> Tensor:
        """Only the module can weigh the rows of its loss, so it must ask for their weights if they differ."""
        method: Callable[..., Tensor] = own_loss(model)
        if "weight" in inspect.signature(method).parameters:
            weights = torch.stack([task.weight * self.row_weights(batch, task) for task in self.valued], 1)
            return method(output, batch, weight=weights.reshape(self.shape(len(batch))))
        if batch.weight is not None or any(task.where is not None or task.weight != 1 for task in self.tasks):
            raise ConfigError(
                "data.weight, data.negative_rate and a task's weight and where would not reach the loss of "
                f"{type(model).__name__}. Make it loss(self, output, batch, weight), and pass that on to fleet.mean"
            )
        return method(output, batch)

    def _values(self, model: torch.nn.Module, output: Any, batch: Batch) -> Tensor:
        """The outputs in the shape of the labels. A user's module may have more or fewer dimensions of size 1."""
        output = output.values if isinstance(output, Retrieved) else output
        shape = self.shape(len(batch))
        if isinstance(output, Tensor):
            if output.shape == shape:
                return output
            if [size for size in output.shape if size != 1] == [size for size in shape if size != 1]:
                return output.reshape(shape)
        found = f"shape {list(output.shape)}" if isinstance(output, Tensor) else f"a {type(output).__name__}"
        raise ConfigError(
            f"{type(model).__name__}.forward must return a logit or value for each row and label, here of shape "
            f"{list(shape)}; it returned {found}"
        )


def own_loss(model: object) -> Any:
    """The `loss` method of a user's module. An attribute of that name, such as a torch loss, is not one."""
    return model.loss if callable(getattr(type(model), "loss", None)) else None  # type: ignore[attr-defined]
