"""What all modes have in common."""

import abc
import weakref

import torch

from oarlock.nn.context import Backward
from oarlock.nn.engine import Engine, Rates, no_update
from oarlock.parallel.exchange import finite
from oarlock.parallel.replica import Replica
from oarlock.profiler import phases
from oarlock.runtime import comm
from oarlock.table.columns import Columns


class Mode(abc.ABC):
    """A step is `review`, then `commit` unless the step is skipped, then `end_step`.

    Attributes:
        updates: The tables' gradients and counts, from `review` to the end of the step. A table that has none takes
            no step, like any other parameter, and so its rows do not age.
    """

    # Whether the dense optimizer's state is the same on every worker.
    one_optimizer = False

    def __init__(self, replica: Replica, engine: Engine) -> None:
        self.replica = replica
        self.engine = engine
        self.updates: dict[str, Columns] = {}
        self._has_gradients = False
        engine.is_distributed = True
        engine.on_gradient = self.on_gradient

    @property
    def accumulating(self) -> bool:
        """Whether this worker has training that a checkpoint taken now would miss."""
        merger = self.replica.merger
        return self._has_gradients or bool(merger and merger.batches)

    @property
    def can_fail_over(self) -> bool:
        """Whether another worker's dense state could stand in for this one's."""
        return False

    @property
    def dense_keys(self) -> list[str]:
        """What the servers call the dense weights that they hold."""
        return []

    @property
    def unsent_steps(self) -> int:
        """How many steps this worker has taken that the servers have yet to be sent."""
        return 0

    def send_unsent(self) -> None:  # noqa: B027
        """Start to send them."""

    def adopt(self, parameters: dict[str, torch.Tensor]) -> None:
        """Take on more parameters. They are equal on all workers."""
        self.replica.add(parameters)
        # The collector cannot see through a hook, so a strong one would keep the model alive for ever.
        method = weakref.WeakMethod(self.on_gradient)

        def hook(parameter: torch.Tensor) -> None:
            if (alive := method()) is not None:
                alive(parameter)

        for parameter in parameters.values():
            if parameter.is_floating_point() or parameter.is_complex():
                # A frozen parameter takes no hook, and may be thawed later.
                frozen = not parameter.requires_grad
                parameter.requires_grad_(True).register_post_accumulate_grad_hook(hook)
                parameter.requires_grad_(not frozen)

    def on_gradient(self, parameter: torch.Tensor | None = None) -> None:
        """Called in backward, for a parameter or for a table."""
        if not self._has_gradients:
            time_backward()
            self.replica.note_rows(self.replica.last_rows())
        self._has_gradients = True

    def review(self, merged: Backward | None) -> str | None:
        """Finish the gradients, which may be `merged` ones. If some are not finite, say which worker's and where."""
        self.collect(merged)
        fault = finite.bad_table(self.updates) or finite.bad_parameter(self.replica.parameters)
        return fault and f"{fault} on worker {comm.index()}"

    def collect(self, merged: Backward | None) -> None:
        """`review` without the check, for gradients that stay with this worker."""
        has_rows = self.replica.has_rows if merged is None else merged.rows
        if not has_rows:  # The loss of an empty slice is NaN.
            self.discard()
            for parameter in (*self.replica.parameters.values(), *self.replica.handles.values()):
                parameter.grad = None
        self._take_updates()

    def sparse_squares(self, rates: Rates) -> float:
        """The squared norm of the tables' gradients. `commit` must follow."""
        return self.engine.squared_norm(self.updates, rates) if self.updates else 0.0

    def commit(self, rates: Rates, scale: float) -> None:
        """Step the tables at these learning rates, on gradients times `scale`."""
        if self.replica.tables:  # Even with no updates, the engine fetches rows ahead.
            with phases.during(phases.PUSH):
                self.engine.commit(self.updates, rates, scale)

    @abc.abstractmethod
    def end_step(self) -> None: ...

    @abc.abstractmethod
    def settle(self) -> None:
        """Bring all workers and shards to one model. Every worker calls this."""

    @abc.abstractmethod
    def reloaded(self) -> None:
        """The parameters were overwritten, alike on all workers. Every worker calls this."""

    def discard(self) -> None:
        """Forget the gradients that have not been applied."""
        self._has_gradients = False
        self.updates = {}
        for handle in self.replica.handles.values():
            handle.clear_gradient()
            handle.renew_captured()

    def _take_updates(self) -> None:
        """Move the tables' gradients from their handles, where the dense optimizer must not find them."""
        for name, table in self.replica.tables.items():
            if table.handle.grad is not None:
                self.updates[name] = table.handle.take_gradient() or self._no_update(name)

    def _no_update(self, table: str) -> Columns:
        return no_update(self.replica.tables[table]._backing.table)


def time_backward(*_: object) -> None:
    """Have the profiler count from now to the end of this backward pass. Any later call in the pass does nothing."""
    if phases.begin_backward():
        torch.autograd.Variable._execution_engine.queue_callback(lambda: phases.switch(phases.OTHER))
