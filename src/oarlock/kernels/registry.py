"""Making operators known to torch, and the checks that all of them share."""

import functools
import hashlib
import keyword
import numbers
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.autograd import forward_ad

from oarlock.errors import ConfigError
from oarlock.kernels.programs import FLOATS, INTEGERS


@functools.cache
def _library(namespace: str) -> torch.library.Library:
    return torch.library.Library(namespace, "FRAGMENT")


class Registrar:
    """Registers the operators of one definition.

    Ours are `oarlock::NAME`. A user's are `oarlock_custom::NAME.vDIGEST`: a name can then be defined again, as
    in a notebook, and neither older objects nor torch.compile's caches confuse the two.
    """

    def __init__(self, name: str, definition: object, built_in: bool) -> None:
        self._name = name
        self._namespace = "oarlock" if built_in else "oarlock_custom"
        self._overload = "" if built_in else "v" + hashlib.sha256(repr(definition).encode()).hexdigest()[:16]

    def define(
        self,
        suffix: str,
        schema: str,
        allocate: Callable[..., torch.Tensor],
        compute: Callable[..., torch.Tensor],
        backward: Callable[..., Any] | None = None,
        save: Callable[..., None] | None = None,
        vmap: Callable[..., Any] | None = None,
    ) -> Callable[..., torch.Tensor]:
        """`allocate` checks the arguments and gives an empty result, for tracing. `compute` gives the real one."""
        name = self._name + suffix
        library = _library(self._namespace)
        if (known := self._find(name)) is not None:
            return known
        # Not `custom_op`, whose first call imports torch's compiler and takes seconds.
        full_name = f"{name}.{self._overload}" if self._overload else name
        library.define(full_name + schema, tags=[torch.Tag.pt2_compliant_tag])
        for device in ("CPU", "CUDA"):
            library.impl(full_name, compute, device)
        qualified = f"{self._namespace}::{full_name}"
        torch.library.register_fake(qualified, allocate, lib=library)
        if backward is not None:
            torch.library.register_autograd(qualified, backward, setup_context=save, lib=library)
        if vmap is not None:
            torch.library.register_vmap(qualified, vmap, lib=library)
        operator = self._find(name)
        assert operator is not None
        return operator

    def _find(self, name: str) -> Callable[..., torch.Tensor] | None:
        packet = getattr(getattr(torch.ops, self._namespace), name, None)
        return getattr(packet, self._overload or "default", None)


def call(operator: Callable[..., torch.Tensor], x: torch.Tensor, *arguments: Any) -> torch.Tensor:
    """Call an operator whose only differentiable input is `x`, past autograd's Python wrapper if that has no work."""
    if torch.compiler.is_compiling() or x.requires_grad or torch._C._are_functorch_transforms_active():
        return operator(x, *arguments)
    with torch._C._AutoDispatchBelowAutograd():
        return operator(x, *arguments)


def check_name(name: object, kind: str) -> None:
    if not (isinstance(name, str) and name.isidentifier() and name.isascii() and not name.startswith("_")):
        raise ConfigError(f"{kind}: the name is {name!r}; it must be a letter and then letters, digits or underscores")
    if keyword.iskeyword(name) or name == "name":  # torch.ops' namespaces have an attribute of that name.
        raise ConfigError(f"{kind}: the name {name!r} is reserved by Python or torch; choose another")


def plain(number: float | numbers.Real) -> float:
    """Python's own int or float for one of NumPy's, say, which torch would refuse or misread."""
    if isinstance(number, int | float):
        return number
    return int(number) if isinstance(number, numbers.Integral) else float(number)


def check_tensor(name: str, tensor: object) -> None:
    """What the dispatcher would refuse obscurely, or get wrong in silence."""
    if not isinstance(tensor, torch.Tensor):
        raise ConfigError(f"{name} takes a tensor, not {type(tensor).__name__}")
    if tensor.layout != torch.strided or tensor.is_nested:
        raise ConfigError(f"{name} takes dense tensors, not sparse or nested ones")
    if forward_ad._current_level >= 0 and forward_ad.unpack_dual(tensor).tangent is not None:
        raise ConfigError(f"{name} has no forward-mode derivative; use torch.autograd.grad or backward()")


def check_dtype(name: str, dtype: torch.dtype, integers: bool) -> None:
    allowed = FLOATS + INTEGERS if integers else FLOATS
    if dtype not in allowed:
        names = ", ".join(str(each).removeprefix("torch.") for each in allowed)
        raise ConfigError(f"{name} does not take {dtype}; convert the tensor to one of {names}")


def check_operands(name: str, tensors: Sequence[torch.Tensor | None]) -> None:
    """Kernels read raw memory, so they must not be given a mix."""
    kinds = {(tensor.dtype, tensor.device) for tensor in tensors if tensor is not None}
    if len(kinds) > 1:
        found = " and ".join(sorted(f"{dtype} on {device}" for dtype, device in kinds))
        raise ConfigError(f"{name} needs tensors of one dtype on one device, not {found}")
