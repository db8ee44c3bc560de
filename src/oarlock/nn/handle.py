"""The parameter that stands for a table in `model.parameters()`, so that PyTorch's usual calls reach the table."""

from collections import OrderedDict
from collections.abc import Callable, Iterable
from typing import Any, Self

import numpy as np
import torch
from torch.utils._pytree import tree_leaves
from torch.utils.hooks import RemovableHandle

from oarlock.errors import ConfigError
from oarlock.nn import capture
from oarlock.nn.updates import merge, on_gpu, to_host, without_fillers
from oarlock.runtime import comm
from oarlock.table import columns
from oarlock.table.columns import Columns

# The writes allowed before the first lookup. A loop that initialises every parameter makes a few, which do no harm.
_INITIAL_WRITES = 16
# The attribute in which a CUDA graph's gradient carries its ids and counts.
_CAPTURED = "_oarlock_update"


class Handle(torch.nn.Parameter):
    """A placeholder that holds one zero. It is a 1 by 1 matrix, because initialisers expect a weight to be a matrix.

    Its `requires_grad` is the table's, and its `grad` is that of the rows that were looked up.

    The gradient has a row for each distinct id, and is the very memory that the step applies. So whatever
    clips, scales or clears `grad` does so to the table's gradient.

    Attributes:
        partial: Whether each worker has only its part of the gradient.
        is_gathered: Whether those parts have since been put together, for something that reads `grad`.
        backward_passes: How many have added to the gradient since it was last taken or cleared.
        read_in_eval: Whether the last lookup that could have had a gradient was in `eval()` mode.
    """

    def __new__(cls, data: torch.Tensor | None = None, requires_grad: bool = True) -> Self:
        handle = super().__new__(cls, torch.full((1, 1), -0.0) if data is None else data)
        torch.Tensor.register_hook(handle, _refuse_penalty)  # type: ignore[no-untyped-call]
        return handle.requires_grad_(requires_grad)  # type: ignore[return-value]

    def __init__(self, data: torch.Tensor | None = None, requires_grad: bool = True) -> None:
        self.partial = False
        self.is_gathered = False
        self.backward_passes = 0
        self.read_in_eval = False
        self._unmerged: list[Columns] = []
        self._hooks: OrderedDict[int, Callable[[torch.Tensor], torch.Tensor | None]] = OrderedDict()
        # The backward pass that last added to the gradient.
        self._task = -1
        # The ids and counts that go with `grad`.
        self._tally: Columns | None = None
        # The gradient that a CUDA graph's replays fill. Like a dense one, it lasts until it is set to None.
        self._captured: Columns | None = None
        self._was_ever_captured = False
        self._allowed_version = _INITIAL_WRITES if data is None else self._version

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return Handle, (self.detach(), self.requires_grad)

    @property
    def data(self) -> torch.Tensor:
        """Unlike torch's own, this lets us notice a write, such as a hand-written moving average makes."""
        return self.detach()

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        # `model.to(...)` assigns too, but either the same memory or another type or device.
        if (value.dtype, value.device) == (self.dtype, self.device) and value.data_ptr() != self.data_ptr():
            torch.autograd.graph.increment_version(self)
        torch.Tensor.data.__set__(self, value)  # type: ignore[attr-defined]

    @property
    def grad(self) -> torch.Tensor | None:
        return super().grad

    @grad.setter
    def grad(self, value: torch.Tensor | None) -> None:
        if value is not None and value is self.grad:  # As `grad /= 2` assigns it.
            return
        if value is None:
            self._captured = None
        elif _CAPTURED in vars(value):  # A loop with several graphs hands each one's gradients back.
            self._captured = vars(value)[_CAPTURED]
            self.set_gradient(vars(value)[_CAPTURED])
            return
        # Assigning to `grad` insists on the parameter's own shape, and replacing the data afterwards does not.
        holder = None if value is None else torch.zeros_like(self)
        torch.Tensor.grad.__set__(self, holder)  # type: ignore[union-attr]
        if holder is not None and value is not None:
            holder.data = value

    def register_hook(self, hook: Callable[[torch.Tensor], torch.Tensor | None]) -> RemovableHandle:
        """The hook is given each lookup's gradient, which autograd never sees."""
        removable = RemovableHandle(self._hooks)
        self._hooks[removable.id] = hook
        return removable

    def refuse_writes(self, table: str) -> None:
        """Raise if something has tried to change the rows by writing to this parameter."""
        # A handle starts as minus zero, which no initialiser writes. So a write that left it so copied another handle.
        copied = 0 < self._version < self._allowed_version and bool(((self == 0) & self.signbit()).all())
        if copied or self._version > self._allowed_version:
            raise ConfigError(
                f"the parameter that stands for table {table!r}, or the copy of its rows in a state dict, was written "
                "to, as AveragedModel, moving averages and clamping do. That cannot reach the table: leave it out of "
                "the loop, or set its rows with write_rows or load_state_dict"
            )
        self.forget_writes()

    def watched(self, rows: torch.Tensor) -> torch.Tensor:
        """The same tensor, but a write to it counts as one to this parameter."""
        alias = self.detach()
        alias.data = rows
        return alias

    def forget_writes(self) -> None:
        self._allowed_version = self._version

    def add_gradient(self, update: Columns) -> None:
        """Called in backward with one lookup's gradient."""
        if self._hooks:
            update = without_fillers(update)
        for hook in self._hooks.values():
            if (changed := hook(torch.as_tensor(update["gradient"]))) is not None:
                update = _with_gradient(update, changed)
        task = torch._C._current_graph_task_id()
        if task != self._task:
            if self.own_gradient() is None:
                self.clear_gradient()
            self.backward_passes += 1
        if self._tally is None:
            self.set_gradient(update)
        else:
            # Merging each at once would take time quadratic in the number of lookups.
            self._unmerged.append(update)
            torch.autograd.Variable._execution_engine.queue_callback(self._merge)
        self._task = task

    def set_gradient(self, update: Columns) -> None:
        """Make `update` the gradient."""
        self.grad = torch.as_tensor(update["gradient"]).to(self.device)
        self._tally = update
        self.is_gathered = False
        if capture.is_capturing():
            self._captured = update
            self._was_ever_captured = True
        if update is self._captured:
            vars(self.grad)[_CAPTURED] = update
        if self.partial:
            _PartialGradient.convert(self.grad, self._gather)

    def own_gradient(self) -> Columns | None:
        """This worker's part of the gradient, as the user's code has left it."""
        if self.grad is None or self._tally is None:
            return None
        with torch._C.DisableTorchFunctionSubclass():
            gradient = self.grad.detach()
        fits = gradient.shape == self._tally["gradient"].shape
        if (gradient._version or not fits) and not gradient.any():  # As by zero_grad(set_to_none=False).
            return None
        if not fits:
            raise ConfigError("a table's gradient has a row for each id, and was replaced by one of another shape")
        update = _with_gradient(self._tally, gradient)
        if self.is_gathered:
            return columns.take(update, np.arange(comm.index(), len(gradient), comm.size()))
        return update

    def take_gradient(self) -> Columns | None:
        update = self.own_gradient()
        self.clear_gradient()
        return update

    @property
    def has_hooks(self) -> bool:
        return bool(self._hooks)

    def refuse_parted_graph(self, table: str) -> None:
        """Called before a step. Raise if a replay may have left a gradient that this no longer holds."""
        if self._was_ever_captured and self._captured is None and self.grad is None and self.requires_grad:
            raise ConfigError(
                f"zero_grad() has parted table {table!r} from its CUDA graph, so this step would not train it. "
                "Capture again, and from then on leave zero_grad out or give it set_to_none=False"
            )

    def renew_captured(self) -> None:
        """Make ready for the next replay of a CUDA graph, if one has held a backward pass."""
        if self._captured is not None and self.grad is None:
            self.set_gradient(self._captured)

    def zero_captured(self, *, set_to_none: bool) -> None:
        if self._captured is None or self.grad is None:
            return
        if set_to_none:
            self.grad = None
        else:
            self.grad.zero_()

    def clear_gradient(self) -> None:
        torch.Tensor.grad.__set__(self, None)  # type: ignore[union-attr]
        self.backward_passes = 0
        self._tally = None
        self._unmerged = []

    def _merge(self) -> None:
        updates = self._unmerged
        self._unmerged = []
        if updates:
            earlier = self.own_gradient()
            self.set_gradient(merge(updates if earlier is None else [earlier, *updates]))

    def _gather(self) -> None:
        """Give every worker the whole gradient, as one process would have it. Each later applies a part of it."""
        if self._tally is None or self.grad is None:
            return
        with torch._C.DisableTorchFunctionSubclass():
            own = to_host(_with_gradient(self._tally, self.grad.detach()))
        what = "reading a table's gradient, which all workers must do"
        pieces = {name: comm.all_gather_arrays(array.reshape(-1), what) for name, array in own.items()}
        parts = [
            {name: pieces[name][worker].reshape(-1, *array.shape[1:]) for name, array in own.items()}
            for worker in range(comm.size())
        ]
        self._tally = columns.merge(parts)
        self.is_gathered = True
        with torch._C.DisableTorchFunctionSubclass():
            self.grad.data = torch.from_numpy(self._tally["gradient"]).to(self.device)


def dense_only(parameters: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    return [parameter for parameter in parameters if not isinstance(parameter, Handle)]


def _with_gradient(update: Columns, gradient: torch.Tensor) -> Columns:
    kept: Any = gradient.float() if on_gpu(update) else gradient.to("cpu", torch.float32).numpy()
    return {**update, "gradient": kept}


def _refuse_penalty(gradient: torch.Tensor | None) -> None:
    if gradient is not None:
        raise ConfigError(
            "this loss uses the parameter that stands for a table, and a penalty on it cannot reach the rows. Take "
            "the penalty over the dense modules' parameters, and give the table's own optimizer a weight_decay"
        )


# What `zero_grad` does to a gradient, and whatever else does not look at its values.
_BLIND_METHODS = {"zero_", "_foreach_zero_", "detach_", "requires_grad_", "__hash__"}
_BLIND_ATTRIBUTES = {"grad_fn", "requires_grad", "device", "dtype", "layout", "is_sparse", "is_cuda", "is_cpu"}


class _PartialGradient(torch.Tensor):
    """A worker's part of a gradient, which becomes the whole when something reads it. Most steps never pay for that."""

    @classmethod
    def convert(cls, gradient: torch.Tensor, gather: Callable[[], None]) -> None:
        gradient.__class__ = cls
        vars(gradient)["gather"] = gather

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function.__name__ == "__get__":
            blind = function.__self__.__name__ in _BLIND_ATTRIBUTES
        else:
            blind = function.__name__ in _BLIND_METHODS
        if not blind:
            for leaf in tree_leaves((args, kwargs)):
                if isinstance(leaf, _PartialGradient) and "gather" in vars(leaf):
                    vars(leaf).pop("gather")()
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args, **(kwargs or {}))
