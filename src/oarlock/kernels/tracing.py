"""From a Python function to a `Functor`: call it once on stand-ins that record what is done to them."""

import inspect
import math
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import torch

from oarlock.errors import ConfigError
from oarlock.kernels.functors import CONDITIONS, Functor, Step


class _Tape:
    """The steps so far. A repeated step is recorded once."""

    def __init__(self) -> None:
        self.steps: list[Step] = []
        self._places: dict[Step, int] = {}

    def record(self, operation: str, *arguments: "Value", text: str = "") -> "Value":
        step = Step(operation, tuple(argument._place for argument in arguments), text)
        if step not in self._places:
            self._places[step] = len(self.steps)
            self.steps.append(step)
        return Value(self, self._places[step])

    def number(self, value: object) -> "Value":
        """`value` as a number on this tape. A condition counts as 1 or 0."""
        if isinstance(value, Value):
            if value._tape is not self:
                raise TypeError("it uses a value that it kept from another functor")
            return self.record("where", value, self.number(1), self.number(0)) if value._is_condition else value
        if isinstance(value, torch.Tensor):
            raise TypeError("it uses a tensor that is not one of its arguments; constants must be Python numbers")
        if not isinstance(value, numbers.Real):
            raise TypeError(f"it gives {value!r} where a number is needed")
        return self.record("constant", text=repr(int(value) if isinstance(value, numbers.Integral) else float(value)))

    def condition(self, value: object) -> "Value":
        if not (isinstance(value, Value) and value._is_condition and value._tape is self):
            raise TypeError("torch.where, &, | and ~ need a condition, such as x > 0")
        return value


def _primitive(operation: str) -> Callable[..., "Value"]:
    def record(*arguments: object) -> "Value":
        tape = next(argument._tape for argument in arguments if isinstance(argument, Value))
        # How many of its first arguments are conditions. The rest are numbers.
        conditions = {"where": 1, "and_": 2, "or_": 2, "invert": 1}.get(operation, 0)
        return tape.record(
            operation, *map(tape.condition, arguments[:conditions]), *map(tape.number, arguments[conditions:])
        )

    return record


def _unary(operation: str) -> Callable[[Any], "Value"]:
    return lambda x: _primitive(operation)(x)


def _binary(operation: str) -> Callable[[Any, Any], "Value"]:
    return lambda a, b: _primitive(operation)(a, b)


def _swapped(function: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    return lambda a, b: function(b, a)


def _where(condition: Any, a: Any, b: Any) -> Any:
    return _primitive("where")(condition, a, b)


def _pow(base: Any, exponent: Any) -> Any:
    if isinstance(exponent, Value):
        if isinstance(base, Value) or base <= 0:
            raise TypeError("a power needs a constant exponent or a constant positive base")
        return (exponent * math.log(base)).exp()
    if exponent < 0:
        return 1 / _pow(base, -exponent)
    if exponent != int(exponent):
        return base.sqrt() if exponent == 0.5 else (base.log() * exponent).exp()
    if exponent <= 1:
        return base if exponent else base._tape.number(1)
    half = _pow(base, exponent // 2)
    return half * half * base if exponent % 2 else half * half


def _clamp(x: Any, min: Any = None, max: Any = None) -> Any:
    x = x if min is None else x.maximum(min)
    return x if max is None else x.minimum(max)


def _relu(x: Any, inplace: bool = False) -> Any:
    """torch.nn.functional.relu always passes `inplace`."""
    if inplace:
        raise TypeError("it cannot change a value in place")
    return x.maximum(0)


# In these two, the rounding error of `u` cancels in the quotient (Kahan's method).
def _log1p(x: Any) -> Any:
    u = 1 + x
    return _where((u == 1) | (u == math.inf), x, u.log() * (x / (u - 1)))


def _expm1(x: Any) -> Any:
    u = x.exp()
    return _where(u == 1, x, _where(abs(x) > 1, u - 1, (u - 1) * (x / u.log())))


def _tanh(x: Any) -> Any:
    e = _expm1(-2 * abs(x))
    return -x.sign() * e / (e + 2)


# What a functor may call, as `torch.name(x)` or `x.name()`.
FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: _unary(name) for name in ("abs", "cos", "exp", "log", "neg", "sin", "sqrt")},
    **{name: _binary(name) for name in ("add", "div", "maximum", "minimum", "mul", "sub")},
    "clamp": _clamp,
    "expm1": _expm1,
    "isfinite": lambda x: abs(x) < math.inf,
    "isinf": lambda x: abs(x) == math.inf,
    "isnan": lambda x: x != x,
    "log1p": _log1p,
    "pow": _pow,
    "reciprocal": lambda x: 1 / x,
    "relu": _relu,
    "rsqrt": lambda x: 1 / x.sqrt(),
    "sigmoid": lambda x: 1 / (1 + (-x).exp()),
    "sign": lambda x: (x > 0) - (x < 0),
    "square": lambda x: x * x,
    "tanh": _tanh,
    "where": _where,
}


def _function(name: str) -> Callable[..., Any]:
    if name not in FUNCTIONS:
        raise TypeError(f"{name} is not among the functions that a functor can use: {', '.join(sorted(FUNCTIONS))}")
    return FUNCTIONS[name]


class Value:
    """Stands for one element while a functor is traced."""

    def __init__(self, tape: _Tape, place: int) -> None:
        self._tape = tape
        self._place = place
        self._is_condition = tape.steps[place].operation in CONDITIONS

    __add__, __sub__, __mul__, __truediv__ = map(_binary, ("add", "sub", "mul", "div"))
    __radd__, __rsub__, __rmul__, __rtruediv__ = map(_swapped, (__add__, __sub__, __mul__, __truediv__))
    __lt__, __le__, __eq__, __ne__ = map(_binary, ("lt", "le", "eq", "ne"))  # type: ignore[assignment]
    __gt__, __ge__, __rpow__ = map(_swapped, (__lt__, __le__, _pow))
    __and__ = _binary("and_")
    __or__ = _binary("or_")
    __pow__ = _pow
    __neg__, __abs__, __invert__ = map(_unary, ("neg", "abs", "invert"))
    __array_ufunc__ = None  # So that a NumPy scalar on the left of an operator defers to us.

    def __repr__(self) -> str:
        return "<number>"

    def sum(self, *arguments: object, **options: object) -> "Value":
        if arguments or options:
            raise TypeError("sum() takes no arguments, and is for gradients; add two values with + or torch.add")
        return _primitive("sum")(self)

    def where(self, condition: object, other: object) -> Any:
        return _where(condition, self, other)

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name.startswith("_"):
            raise AttributeError(name)
        function = _function(name)
        return lambda *arguments, **options: function(self, *arguments, **options)

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], _: object, arguments: Sequence[Any] = (), options: Any = None
    ) -> Any:
        if function is torch.sum:
            return cls.sum(*arguments, **options or {})
        return _function(function.__name__)(*arguments, **options or {})

    def __bool__(self) -> NoReturn:
        raise TypeError(
            "if, and, or, max() and min() cannot see its arguments; "
            "use torch.where, &, |, torch.maximum and torch.minimum"
        )

    def __float__(self) -> NoReturn:
        raise TypeError("math's functions cannot see its arguments; use torch's, such as torch.exp")


def required_arguments(function: Callable[..., Any]) -> int:
    """How many positional arguments `function` needs. torch's own do not say, so our stand-in for it is asked."""
    if inspect.isbuiltin(function):
        function = FUNCTIONS.get(function.__name__, function)
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return 1
    return sum(p.default is p.empty and p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD) for p in parameters)


def trace(
    function: Callable[..., Any],
    arguments: Sequence[str | Sequence[str]],
    where: str,
    *,
    outputs: int = 1,
    counted: bool = False,
    sums: bool = False,
) -> Functor:
    """Record `function`.

    Args:
        arguments: The inputs' names. Several names in one place are passed as a tuple.
        where: What errors call the function.
        outputs: How many numbers it must return.
        counted: Whether it may ask for one more argument, the count `n`.
        sums: Whether it may call `.sum()`.
    """
    if not callable(function):
        raise ConfigError(f"{where} is {function!r}; it must be a function")
    if counted and required_arguments(function) > len(arguments):
        arguments = [*arguments, "n"]
    tape = _Tape()

    def stand_in(names: str | Sequence[str]) -> object:
        if isinstance(names, str):
            return tape.record("input", text=names)
        return stand_in(names[0]) if len(names) == 1 else tuple(map(stand_in, names))

    try:
        result = function(*map(stand_in, arguments))
        results = [tape.number(value) for value in (result if isinstance(result, tuple | list) else [result])]
    except Exception as error:
        raise ConfigError(f"{where} cannot be compiled: {error}") from error
    if len(results) != outputs:
        raise ConfigError(f"{where} returns {len(results)} values; it must return {outputs}")
    functor = Functor.of(tape.steps, [value._place for value in results])
    if "sum" in functor.operations and not sums:
        raise ConfigError(f"{where} calls sum(), which only the gradient of a reduction can")
    return functor


def check_integers(functors: Mapping[str, Functor], owner: str) -> None:
    """Refuse `integers=True` for functors that leave the integers."""
    for name, functor in functors.items():
        constants = [step.number for step in functor.steps if step.operation == "constant"]
        fractions = [str(number) for number in constants if number % 1 and not math.isinf(number)]
        if found := sorted(functor.operations & {"cos", "div", "exp", "log", "sin", "sqrt"}) + fractions:
            raise ConfigError(f"{owner} has integers=True, but its {name} uses {found[0]}")
