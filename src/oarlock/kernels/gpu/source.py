"""Functors as Triton functions. Triton reads their source, so they are written to the cache folder and imported."""

import functools
import hashlib
import importlib.util
import math
import os
import sys
import threading
from collections.abc import Callable
from typing import Any

import torch

from oarlock.kernels.functors import Functor, as_dtype
from oarlock.runtime import environment

_SYMBOLS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "lt": "<", "le": "<=", "eq": "==", "and_": "&", "or_": "|"}
_TEMPLATES = {name: f"{{0}} {symbol} {{1}}" for name, symbol in _SYMBOLS.items()} | {
    **{name: f"tl.{name}({{0}})" for name in ("abs", "cos", "exp", "log", "sin", "sqrt")},
    "ne": "~({0} == {1})",
    "invert": "~{0}",
    "neg": "{0} * -1",
    "where": "tl.where({0}, {1}, {2})",
    "maximum": "tl.where(({0} < {1}) | ~({1} == {1}), {1}, {0})",
    "minimum": "tl.where(({1} < {0}) | ~({1} == {1}), {1}, {0})",
}
# Triton's plain forms of these are approximate in float32.
_FLOAT32 = {"div": "tl.div_rn({0}, {1})", "sqrt": "tl.sqrt_rn({0})"}


class _Writer:
    """Evaluates a functor into lines of source. Every value is a tile of K by R."""

    def __init__(self, dtype: torch.dtype) -> None:
        self.lines: list[str] = []
        self._dtype = dtype
        self._templates = _TEMPLATES | (_FLOAT32 if dtype == torch.float32 else {})

    def assign(self, expression: str) -> str:
        self.lines.append(f"v{len(self.lines)} = {expression}")
        return f"v{len(self.lines) - 1}"

    def constant(self, number: int | float) -> str:
        value = as_dtype(number, self._dtype)
        text = repr(value) if math.isfinite(value) else f'float("{value}")'
        return self.assign(f"tl.full((K, R), {text}, {str(self._dtype).replace('torch', 'tl')})")

    def __getattr__(self, operation: str) -> Callable[..., str]:
        return lambda *arguments: self.assign(self._templates[operation].format(*arguments))


def function(functor: Functor, dtype: torch.dtype, **parameters: str | list[str]) -> Any:
    """`functor` as a Triton function of `parameters`, K and R. Each parameter is an input, or a tuple of them."""
    writer = _Writer(dtype)
    inputs = dict[str, str]()
    for parameter, names in parameters.items():
        if isinstance(names, list):
            inputs |= {name: f"{parameter}[{index}]" for index, name in enumerate(names)}
        elif names in functor.inputs:
            inputs[names] = writer.assign(f"tl.broadcast_to({parameter}, (K, R))")
    outputs = functor.evaluate(writer, inputs)
    signature = ", ".join([*parameters, "K: tl.constexpr", "R: tl.constexpr"])
    body = "".join(f"    {line}\n" for line in [*writer.lines, f"return ({', '.join(outputs)},)"])
    return _imported(f"({signature}):\n{body}")


@functools.cache
def _imported(definition: str) -> Any:
    # Triton tells the functions in one kernel apart by name.
    name = f"functor_{hashlib.sha256(definition.encode()).hexdigest()[:24]}"
    path = environment.cache_folder() / f"{name}.py"
    draft = path.with_suffix(f".{os.getpid()}-{threading.get_ident()}")
    draft.write_text(f"import triton\nimport triton.language as tl\n\n\n@triton.jit\ndef {name}{definition}")
    draft.replace(path)
    spec = importlib.util.spec_from_file_location(f"oarlock_{name}", path)
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    sys.modules[spec.name] = module
    spec.loader.exec_module(module)
    return getattr(module, name)
