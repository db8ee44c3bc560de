"""`Reduction`: one definition, for any axes and for segments, on the CPU and the GPU."""

import numbers
import operator
from collections.abc import Sequence
from typing import Any

import torch

from oarlock.errors import ConfigError
from oarlock.kernels.definitions import Function, check_laws, define
from oarlock.kernels.registry import call, check_name, check_tensor, plain
from oarlock.kernels.slices import Operators


class Reduction:
    """An operator that computes `finish(combine(transform(x0), combine(transform(x1), ...)))` for each slice.

    Each functor is called once, here, on stand-ins for single numbers. It may use operators and the torch
    functions that docs/kernels.md lists. Nothing is compiled until the first call.

    Args:
        name: What errors and the profiler call it.
        transform: Makes a state from one element. A state is a number or a tuple. Left out, it is the element.
        combine: Joins two states. It must be associative and commutative.
        identity: The state that `combine` ignores.
        finish: Makes the result from the last state, and from the slice's size `n` if it takes two arguments.
        gradient: Gives the gradient of an element `x` from its slice's result `y`, that result's gradient `dy`
            and, if it takes four arguments, `n`. Here `value.sum()` is the sum of `value` over the slice.
        allow_empty: Whether an empty slice gives `finish(identity)`. If not, it is an error.
        integers: Whether it takes int32 and int64 too, and computes in them.

    Examples:
        >>> rms = kernels.Reduction(
        ...     "rms",
        ...     transform=torch.square,
        ...     combine=torch.add,
        ...     identity=0,
        ...     finish=lambda total, n: torch.sqrt(total / n),
        ...     gradient=lambda x, y, dy, n: dy * x / (n * y),
        ... )
        >>> rms(torch.tensor([[1.0, 7.0], [2.0, 2.0]]), dim=1)
        tensor([5., 2.])
    """

    __name__: str
    _built_in = False

    def __init__(
        self,
        name: str,
        *,
        transform: Function | None = None,
        combine: Function,
        identity: float | tuple[float, ...],
        finish: Function | None = None,
        gradient: Function | None = None,
        allow_empty: bool = True,
        integers: bool = False,
    ) -> None:
        check_name(name, "Reduction")
        definition = define(name, transform, combine, identity, finish, gradient, allow_empty, integers)
        if not self._built_in:  # Ours are made at their first use, which may be in a trace where tensors are fake.
            check_laws(definition)
        self.__setstate__(definition)

    def __call__(self, x: torch.Tensor, dim: int | Sequence[int] | None = None, keepdim: bool = False) -> torch.Tensor:
        """Reduce over the axes `dim`, or over all if it is None or empty. `keepdim` leaves them with size 1."""
        check_tensor(self.__name__, x)
        if not isinstance(keepdim, bool):
            raise ConfigError(f"{self.__name__}: keepdim is {keepdim!r}; it must be True or False")
        axes = None if dim is None else [self._axis(a) for a in (dim if isinstance(dim, tuple | list) else [dim])]
        return call(self._over_axes, x, axes, keepdim)

    def segments(self, x: torch.Tensor, offsets: torch.Tensor, *, empty: float | None = None) -> torch.Tensor:
        """Reduce ranges of rows: row i of the result is the reduction of `x[offsets[i] : offsets[i + 1]]` over axis 0.

        `offsets` rise from 0 to `len(x)`. `empty`, if given, is the result of a segment with no rows.

        Examples:
            >>> kernels.amax.segments(torch.tensor([4.0, 9.0, 2.0]), torch.tensor([0, 2, 2, 3]), empty=0)
            tensor([9., 0., 2.])
        """
        check_tensor(f"{self.__name__}.segments", x)
        check_tensor(f"{self.__name__}.segments: offsets", offsets)
        if empty is not None and not isinstance(empty, numbers.Real):
            raise ConfigError(f"{self.__name__}.segments: empty is {empty!r}; it must be a Python number")
        return call(self._over_segments, x, offsets, None if empty is None else plain(empty))

    def _axis(self, axis: Any) -> int:
        if isinstance(axis, bool) or not (isinstance(axis, int) or _is_index(axis)):
            raise ConfigError(f"{self.__name__}: dim has {axis!r}; it must be None, an int or a tuple of ints")
        return operator.index(axis)

    # A module that holds an operator can be copied and sent to another process, even if its functors were lambdas.
    def __getstate__(self) -> Any:
        return self._definition

    def __setstate__(self, definition: Any) -> None:
        self._definition = definition
        self.__name__ = definition.name
        operators = Operators(definition, self._built_in)
        self._over_axes = operators.over_axes
        self._over_segments = operators.over_segments

    def __repr__(self) -> str:
        return f"<reduction {self.__name__}>"


def _is_index(value: object) -> bool:
    return hasattr(value, "__index__") and getattr(value, "ndim", 0) == 0


class BuiltIn(Reduction):
    """One of ours, which has a docstring and a fixed name in `torch.ops.oarlock`."""

    _built_in = True

    def __init__(self, name: str, doc: str, **functors: Any) -> None:
        super().__init__(name, **functors)
        self.__doc__ = f"{name}(x, dim=None, keepdim=False)\n\n{doc}"
        self.__module__ = "oarlock.kernels"

    def __reduce__(self) -> str:
        return self.__name__
