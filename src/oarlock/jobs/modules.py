"""Models of the user's own: finding the class that `file.py:Class` names, and building it."""

import contextlib
import importlib.util
import inspect
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
import xxhash

from oarlock.errors import ConfigError
from oarlock.jobs.sections import split_class

ModuleClass = Callable[..., torch.nn.Module]


def find(name: str) -> ModuleClass:
    """Run the file and return the class. `name` must come from the user, and never from a stored model."""
    if (parts := split_class(name)) is None:
        raise ConfigError(f"a module is named as FILE.py:CLASS, such as net.py:Net, and not as {name!r}")
    path = Path(parts[0]).expanduser().absolute()
    if not path.is_file():
        raise ConfigError(f"{name}: there is no file {path}")
    # Under its own name, a file such as `models.py` could replace a module that is in use.
    spec = importlib.util.spec_from_file_location(f"_oarlock_{xxhash.xxh64_hexdigest(bytes(path))}", path)
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    sys.modules[spec.name] = module
    sys.path.insert(0, str(path.parent))  # It may import the files beside it, as a script may.
    try:
        spec.loader.exec_module(module)
    finally:
        with contextlib.suppress(ValueError):
            sys.path.remove(str(path.parent))
    if not callable(module_class := getattr(module, parts[1], None)):
        own = [key for key, value in vars(module).items() if inspect.isclass(value) and value.__module__ == spec.name]
        raise ConfigError(f"{path} has no class {parts[1]}; it defines {', '.join(own) or 'none'}")
    return module_class  # type: ignore[no-any-return]


def asks_for(module_class: ModuleClass, parameter: str) -> bool:
    return parameter in inspect.signature(module_class).parameters


def make(module_class: ModuleClass, offered: Mapping[str, Any], arguments: Mapping[str, Any]) -> torch.nn.Module:
    """Call `module_class` with all of `arguments`, and with those of `offered` that it has a parameter for."""
    title = getattr(module_class, "__name__", "the module")
    given = {key: value for key, value in offered.items() if asks_for(module_class, key)} | dict(arguments)
    try:
        inspect.signature(module_class).bind(**given)
    except TypeError as error:
        raise ConfigError(
            f"cannot build {title}: {error}. It can ask for {', '.join(offered)}, and for the keys of a job's "
            "[model.arguments]"
        ) from None
    if not isinstance(model := module_class(**given), torch.nn.Module):
        raise ConfigError(f"{title} gave a {type(model).__name__}; it must be a torch.nn.Module")
    return model
