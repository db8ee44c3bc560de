"""`Elementwise`: a fused map over tensors that broadcast together."""

import functools
import numbers
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from oarlock.errors import ConfigError
from oarlock.kernels import engine
from oarlock.kernels.definitions import Function
from oarlock.kernels.functors import Functor, TorchArithmetic
from oarlock.kernels.programs import ADD, Program, state_names
from oarlock.kernels.registry import Registrar, check_dtype, check_name, check_operands, check_tensor, plain
from oarlock.kernels.tracing import check_integers, required_arguments, trace


class _Definition(NamedTuple):
    name: str
    inputs: list[str]
    function: Functor
    gradient: Functor | None
    integers: bool


class Elementwise:
    """An operator that applies `function` to each element of its arguments, in one pass.

    Arguments are tensors or numbers, and broadcast and promote as torch's do. Functors follow the rules of
    `Reduction`'s.

    Args:
        name: What errors and the profiler call it.
        function: Makes one number from one of each argument.
        gradient: Takes the same arguments, then the result `y` and its gradient `dy`, and gives the gradient
            of each argument. Those of broadcast arguments are summed for you.
        integers: Whether it takes int32 and int64 too, and computes in them.

    Examples:
        >>> hinge = kernels.Elementwise(
        ...     "hinge",
        ...     lambda score, sign: torch.relu(1 - score * sign),
        ...     gradient=lambda score, sign, y, dy: (-dy * sign * (y > 0), -dy * score * (y > 0)),
        ... )
        >>> hinge(torch.tensor([-1.0, 3.0]), torch.tensor([[1.0], [-1.0]]))
        tensor([[2., 0.],
                [0., 4.]])
    """

    def __init__(
        self, name: str, function: Function, *, gradient: Function | None = None, integers: bool = False
    ) -> None:
        check_name(name, "Elementwise")
        inputs = state_names("x", max(1, required_arguments(function)))
        forward = trace(function, inputs, f"{name}: function")
        if integers:
            check_integers({"function": forward}, name)
        where = f"{name}: gradient({', '.join(inputs)}, y, dy)"
        backward = None if gradient is None else trace(gradient, [*inputs, "y", "dy"], where, outputs=len(inputs))
        self.__setstate__(_Definition(name, inputs, forward, backward, bool(integers)))

    def __call__(self, *arguments: Tensor | float) -> Tensor:
        name = self.__name__
        tensors = [argument for argument in arguments if isinstance(argument, Tensor)]
        if len(arguments) != self._arity or not tensors:
            raise ConfigError(f"{name} takes {self._arity} arguments, at least one a tensor; it got {len(arguments)}")
        for argument in arguments:
            if not isinstance(argument, numbers.Real):
                check_tensor(name, argument)
        arguments = tuple(each if isinstance(each, Tensor) else plain(each) for each in arguments)
        dtype = _promoted(arguments)
        device = next((tensor.device for tensor in tensors if tensor.ndim or not tensor.is_cpu), tensors[0].device)
        operands = [
            each.to(each.device if each.ndim else device, dtype)
            if isinstance(each, Tensor)
            else torch.full((), each, dtype=dtype, device=device)
            for each in arguments
        ]
        return self._operator(*operands)

    def __getstate__(self) -> _Definition:
        return self._definition

    def __setstate__(self, definition: _Definition) -> None:
        self._definition = definition
        self.__name__ = definition.name
        self._arity = len(definition.inputs)
        self._operator = _Operators(definition).forward

    def __repr__(self) -> str:
        return f"<elementwise {self.__name__}>"


def _promoted(arguments: Sequence[Tensor | float]) -> torch.dtype:
    """torch's rule: 0-d tensors, and after them numbers, matter only if they alone are floating."""
    tensors = [argument for argument in arguments if isinstance(argument, Tensor)]
    tiers = [[t.dtype for t in tensors if t.ndim], [t.dtype for t in tensors if not t.ndim]]
    tiers.append([torch.get_default_dtype() for argument in arguments if isinstance(argument, float)])
    dtypes = [functools.reduce(torch.promote_types, tier) for tier in tiers if tier]
    # The first tier of the highest kind wins: complex, then floating, then integer, then bool.
    return max(dtypes, key=lambda dtype: (dtype.is_complex, dtype.is_floating_point, dtype != torch.bool))


class _Operators:
    def __init__(self, definition: _Definition) -> None:
        self._name, self._inputs, function, gradient, self._integers = definition
        self._program = Program(function)
        self._gradients = [Functor.of(gradient.steps, [output]) for output in gradient.outputs] if gradient else []
        self._read = gradient.inputs if gradient else ()
        # For an argument of the result's size, and for one that was broadcast.
        self._programs = [(Program(functor), Program(functor, ADD)) for functor in self._gradients]
        define = Registrar(self._name, definition, built_in=False).define
        schema = f"({', '.join(f'Tensor {name}' for name in self._inputs)}) -> Tensor"
        self.forward = define("", schema, self._allocate, self._apply, self._backward, self._save, self._vmap)
        schema = "(Tensor[] read, Tensor dy, int argument, SymInt[] shape) -> Tensor"
        self._gradient = define("_backward", schema, self._allocate_gradient, self._compute_gradient)

    def _allocate(self, *tensors: Tensor) -> Tensor:
        check_operands(self._name, tensors)
        check_dtype(self._name, tensors[0].dtype, self._integers)
        try:
            shape = torch.broadcast_tensors(*tensors)[0].shape
        except RuntimeError as error:
            shapes = " and ".join(str(tuple(tensor.shape)) for tensor in tensors)
            raise ConfigError(f"{self._name}: the shapes {shapes} do not broadcast") from error
        return _empty(shape, tensors)

    def _apply(self, *tensors: Tensor) -> Tensor:
        out = self._allocate(*tensors)
        engine.run(self._program, dict(zip(self._inputs, tensors, strict=True)), out, out.shape, ())
        return out

    def _vmap(self, _: object, batched: Sequence[int | None], *tensors: Tensor) -> tuple[Tensor, int]:
        moved = [t[None] if axis is None else t.movedim(axis, 0) for t, axis in zip(tensors, batched, strict=True)]
        rank = max(tensor.ndim for tensor in moved)
        return self.forward(*(t.unflatten(0, [len(t)] + [1] * (rank - t.ndim)) for t in moved)), 0

    def _save(self, ctx: Any, inputs: Sequence[Tensor], output: Tensor) -> None:
        ctx.shapes = [tensor.shape for tensor in inputs]
        named = dict(zip(self._inputs, inputs, strict=True)) | {"y": output}
        ctx.save_for_backward(*(named[name] for name in self._read if name != "dy"))

    def _named(self, read: Sequence[Tensor], dy: Tensor) -> dict[str, Tensor]:
        return dict(zip([name for name in self._read if name != "dy"], read, strict=True)) | {"dy": dy}

    def _backward(self, ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        if not self._gradients:
            raise ConfigError(f"{self._name} was defined without a gradient; give it one, or detach its inputs")
        read = ctx.saved_tensors

        def gradient(argument: int) -> Tensor:
            if not torch.is_grad_enabled():
                return self._gradient(read, dy, argument, ctx.shapes[argument])
            (terms,) = self._gradients[argument].evaluate(TorchArithmetic(dy), self._named(read, dy))
            return terms.expand(dy.shape).sum_to_size(ctx.shapes[argument])

        return tuple(gradient(argument) if needed else None for argument, needed in enumerate(ctx.needs_input_grad))

    def _allocate_gradient(self, read: Sequence[Tensor], dy: Tensor, argument: int, shape: Sequence[int]) -> Tensor:
        check_operands(f"{self._name}_backward", [*read, dy])
        check_dtype(f"{self._name}_backward", dy.dtype, integers=False)
        return _empty(shape, [*read, dy])

    def _compute_gradient(self, read: Sequence[Tensor], dy: Tensor, argument: int, shape: Sequence[int]) -> Tensor:
        out = self._allocate_gradient(read, dy, argument, shape)
        inputs = {name: tensor.expand(dy.shape) for name, tensor in self._named(read, dy).items()}
        sizes = (1,) * (dy.ndim - out.ndim) + tuple(out.shape)
        dims = [axis for axis, size in enumerate(out.expand(dy.shape).shape) if size != sizes[axis]]
        elementwise, summing = self._programs[argument]
        engine.run(summing if dims else elementwise, inputs, out, dy.shape, dims)
        return out


def _empty(shape: Sequence[int], tensors: Sequence[Tensor]) -> Tensor:
    """Laid out like the first of `tensors` that has this shape, so that channels_last, say, is kept."""
    like = next((tensor for tensor in tensors if tensor.shape == tuple(shape)), None)
    return tensors[0].new_empty(shape) if like is None else torch.empty_like(like)
