"""The one way Oarlock compiles a CPU kernel: no GIL, cached on disk, compiled once per host.

Numba's own cache goes stale when a helper in another file changes, and fails at import when the
package is read-only. Ours lives in the user's cache folder, under a digest of all the source involved.
"""

import contextlib
import fcntl
import functools
import hashlib
import inspect
import sys
from collections.abc import Callable, Iterable, Iterator
from pickle import UnpicklingError
from types import FunctionType, ModuleType
from typing import Any, TypeVar, cast

import numba
import numpy as np
from numba.core import caching
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target
from numba.core.runtime import rtsys
from numba.extending import register_jitable

from oarlock.runtime import environment
from oarlock.transport import deadlines

F = TypeVar("F", bound=Callable[..., Any])

_kernel_modules: set[str] = set()
_callbacks: list[object] = []  # An address is good only while its library lives.


def jit(function: F) -> F:
    """Compile `function` on its first call. Division by zero follows NumPy and does not raise."""
    _kernel_modules.add(function.__module__)
    kernel = numba.njit(nogil=True, error_model="numpy", no_cfunc_wrapper=True)(function)
    kernel._cache = _LateCache(function)
    compile_signature = kernel.compile

    def compile_once(signature: object) -> object:
        with _one_process_at_a_time(function):
            return compile_signature(signature)

    kernel.compile = compile_once
    return cast(F, kernel)


def helper(function: F) -> F:
    """Mark a function that kernels call and LLVM inlines. Called from Python, it runs uncompiled."""
    _kernel_modules.add(function.__module__)
    return cast(F, register_jitable(error_model="numpy", forceinline=True)(function))


def intrinsic(definition: Callable[..., Any]) -> Callable[..., Any]:
    """`numba.extending.intrinsic`, with the defining file counted in the cache key of its users."""
    _kernel_modules.add(definition.__module__)
    return cast(Callable[..., Any], numba.extending.intrinsic(definition))


def callback(function: Callable[..., None], signature: Any, key: str = "", sources: Iterable[ModuleType] = ()) -> int:
    """Compile `function` now as a C function, and return its address. It must not allocate or raise.

    For code that is generated: `key` must describe all that `function` closes over, and `sources` are
    the modules that generate it, besides its own.
    """
    key = "\n".join([key, *(_digest(module.__name__) for module in sources)])
    # The name becomes the cache's file and the symbol, which must differ between all the code in a process.
    function.__qualname__ = f"{function.__name__}_{hashlib.sha256(key.encode()).hexdigest()[:24]}"
    cache = _CallbackCache(function)
    with _one_process_at_a_time(function):
        if (code := cache.load_code(signature)) is None:
            compiled = numba.cfunc(signature, error_model="numpy", _nrt=False)(function)
            code = compiled._library, compiled.native_name
            with contextlib.suppress(OSError):
                cache.save_code(signature, *code)
        _callbacks.append(code)
        return cast(int, code[0].get_pointer_to_function(code[1]))


@functools.cache
def _digest(module_name: str) -> str:
    """Digest a module's source, the constants it imports, and every module that it takes helpers from."""
    module = sys.modules[module_name]
    parts = [inspect.getsource(module), numba.__version__, str(numba.config.BOUNDSCHECK)]
    for name, value in sorted(vars(module).items()):
        home = value.__name__ if inspect.ismodule(value) else getattr(value, "__module__", None)
        if isinstance(value, int | float | np.generic):
            parts.append(f"{name}={value!r}")
        elif home in _kernel_modules and home != module_name:
            parts.append(_digest(home))
    return hashlib.sha256("\n".join(parts).encode()).hexdigest()[:16]


class _Locator(caching._CacheLocator):  # type: ignore[misc]
    def __init__(self, function: FunctionType) -> None:
        self._function = function

    @classmethod
    def from_function(cls, function: FunctionType, path: str) -> "_Locator":
        return cls(function)

    def get_cache_path(self) -> str:
        return str(environment.cache_folder() / f"{self._function.__module__}-{self.get_source_stamp()}")

    def get_source_stamp(self) -> str:
        return _digest(self._function.__module__)

    def get_disambiguator(self) -> str:
        return str(self._function.__code__.co_firstlineno)


class _Impl(caching.CompileResultCacheImpl):  # type: ignore[misc]
    _locator_classes = (_Locator,)

    def reduce(self, compiled: Any) -> tuple[Any, ...]:
        """Leave out callees' environments. Only Python objects need them, and loading them imports the compiler."""
        return (*compiled._reduce()[:-1], ())


class _Cache(caching.FunctionCache):  # type: ignore[misc]
    _impl_class = _Impl

    @contextlib.contextmanager
    def forgetting_damage(self) -> Iterator[None]:
        """Numba does not sync its files, so a power cut can leave one short. That must not fail every later job."""
        try:
            yield
        except (EOFError, UnpicklingError):
            with contextlib.suppress(OSError):
                self.flush()


class _CallbackCache(_Cache):
    """Holds machine code alone. Numba's own loading first sets up its compiler, which takes far longer."""

    def load_code(self, signature: object) -> tuple[Any, str] | None:
        codegen = cpu_target.target_context.codegen()
        stored = None
        with self.forgetting_damage():
            stored = self._cache_file.load((str(signature), codegen.magic_tuple()))
        return None if stored is None else (codegen.unserialize_library(stored[0]), stored[1])

    def save_code(self, signature: object, library: Any, symbol: str) -> None:
        self._impl.locator.ensure_cache_path()
        key = str(signature), library.codegen.magic_tuple()
        self._cache_file.save(key, (library.serialize_using_object_code(), symbol))


class _LateCache(caching.NullCache):  # type: ignore[misc]
    """Opens the cache at the first call, when the kernel's module is complete and can be digested."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._open = functools.cache(lambda: _Cache(function))

    def load_overload(self, signature: object, context: object) -> object:
        # Numba's own method first sets up the whole compiler, for a third of a second. Loaded code needs only this.
        rtsys.initialize(context)
        with self._open().forgetting_damage():
            return self._open()._load_overload(signature, context)
        return None

    def save_overload(self, signature: object, compiled: object) -> None:
        with contextlib.suppress(OSError):  # A full disk costs a recompilation, not the job.
            self._open().save_overload(signature, compiled)


@contextlib.contextmanager
def _one_process_at_a_time(function: Callable[..., Any]) -> Iterator[None]:
    """Make other processes wait while this one compiles `function`, and then find it in the cache."""
    with global_compiler_lock, contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            path = environment.cache_folder() / f"{function.__module__}.{function.__qualname__}.lock"
            file = stack.enter_context(path.open("a"))
            # A frozen holder must not hang us: after a minute we compile without the lock.
            for _ in deadlines.polls(60):
                with contextlib.suppress(BlockingIOError):
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
        yield
