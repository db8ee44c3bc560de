"""A reduction's functors, traced and checked, and the programs that compute it and its gradient."""

import dataclasses
import functools
import numbers
from collections.abc import Callable
from typing import Any

import torch

from oarlock.errors import ConfigError
from oarlock.kernels.functors import Functor, TorchArithmetic
from oarlock.kernels.programs import ADD, Fold, Program, state_names
from oarlock.kernels.tracing import check_integers, trace

Function = Callable[..., Any]


@dataclasses.dataclass(frozen=True)
class Definition:
    name: str
    forward: Program
    gradient: Functor | None
    allow_empty: bool
    integers: bool

    @functools.cached_property
    def backward(self) -> tuple[dict[str, Program], Program]:
        """A pass for each sum in the gradient, and the one that writes it."""
        assert self.gradient is not None
        terms, rest = self.gradient.split_at_sums()
        per_slice = ("y", "dy", *terms)
        return {name: Program(term, ADD, per_slice) for name, term in terms.items()}, Program(rest, None, per_slice)


def define(
    name: str,
    transform: Function | None,
    combine: Function,
    identity: float | tuple[float, ...],
    finish: Function | None,
    gradient: Function | None,
    allow_empty: bool,
    integers: bool,
) -> Definition:
    parts = identity if isinstance(identity, tuple) else (identity,)
    if not parts or not all(isinstance(part, numbers.Real) for part in parts):
        raise ConfigError(f"{name}: identity is {identity!r}; it must be a number, or a tuple of numbers")
    size = len(parts)
    if size > 1 and (transform is None or finish is None):
        raise ConfigError(f"{name}: a state of {size} numbers needs a transform that makes it and a finish")
    a = state_names("a", size)
    b = state_names("b", size)
    functors = {
        "transform": trace(_same if transform is None else transform, ["x"], f"{name}: transform(x)", outputs=size),
        "combine": trace(combine, [a, b], f"{name}: combine(a, b)", outputs=size),
        "identity": trace(lambda: parts, [], f"{name}: identity", outputs=size),
        "finish": trace(_same if finish is None else finish, [a], f"{name}: finish(state[, n])", counted=True),
    }
    if integers:
        check_integers(functors, name)
    fold = Fold(functors["combine"], functors["identity"], functors["finish"])
    where = f"{name}: gradient(x, y, dy[, n])"
    backward = None if gradient is None else trace(gradient, ["x", "y", "dy"], where, counted=True, sums=True)
    return Definition(name, Program(functors["transform"], fold), backward, bool(allow_empty), bool(integers))


def _same(x: object) -> object:
    return x


def check_laws(definition: Definition) -> None:
    """Kernels pad with the identity and combine in any order. Try that on a few numbers, or results would be wrong."""
    name = definition.name
    transform = definition.forward.transform
    fold = definition.forward.fold
    assert fold is not None
    x = torch.tensor([-3, -1.25, -0.5, 0.125, 0.25, 0.75, 1.5, 2, 5], dtype=torch.float64, device="cpu")
    arithmetic = TorchArithmetic(x)
    size = definition.forward.state_size
    names = [*state_names("a", size), *state_names("b", size)]

    def stacked(parts: list[torch.Tensor]) -> torch.Tensor:
        return torch.stack([part.expand(x.shape) for part in parts])

    def combine(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        return stacked(fold.combine.evaluate(arithmetic, dict(zip(names, [*a, *b], strict=True))))

    a = stacked(transform.evaluate(arithmetic, {"x": x}))
    identity = stacked(fold.identity.evaluate(arithmetic, {}))
    b = a.roll(1, 1)
    c = a.roll(2, 1)
    in_domain = stacked([*a, *b, *c]).isfinite().all(0)
    laws = {
        "combine(a, b) must equal combine(b, a)": (combine(a, b), combine(b, a)),
        "combine(combine(a, b), c) must equal combine(a, combine(b, c))": (
            combine(combine(a, b), c),
            combine(a, combine(b, c)),
        ),
        "combine(identity, a) must equal a": (combine(identity, a), a),
        "combine(identity, identity) must equal identity": (combine(identity, identity), identity),
    }
    for law, (left, right) in laws.items():
        broken = in_domain & ~torch.isclose(left, right, rtol=1e-6, atol=1e-9, equal_nan=True).all(0)
        if broken.any():
            got, wanted = (side[:, broken][:, 0].squeeze().tolist() for side in (left, right))
            raise ConfigError(f"{name}: {law}, but one trial gave {got} and {wanted}")
