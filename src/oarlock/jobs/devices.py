"""Where a job's model runs."""

import torch

from oarlock.errors import ConfigError
from oarlock.nn.backing import has_triton
from oarlock.parallel.job import roles
from oarlock.runtime import comm

CHOICES = ("auto", "cpu", "cuda")


def choose(wanted: str | None) -> torch.device:
    """The device for one process. "auto", or None, is a GPU if there is one that tables can use."""
    if wanted is not None and wanted not in CHOICES:
        raise ConfigError(f"device is {wanted!r}; it must be one of {', '.join(CHOICES)}")
    if wanted == "cuda" and not torch.cuda.is_available():
        cause = "sees none" if torch.version.cuda else "is built for CPUs"
        raise ConfigError(f'device is "cuda", but there is no GPU to use: this torch {cause}. Try `oarlock doctor`')
    if wanted in (None, "auto"):
        wanted = "cuda" if torch.cuda.is_available() and has_triton() else "cpu"
    return torch.device(wanted)


def choose_together(wanted: str | None) -> torch.device:
    """The same for every worker. NCCL needs a GPU for each, so without that many "auto" is the CPU."""
    device = choose(wanted)
    has_own = device.type == "cuda" and roles.worker().cluster.local_index < torch.cuda.device_count()
    everyone_has = all(comm.all_gather_json(has_own, "choosing a device"))
    return device if everyone_has or wanted == "cuda" else torch.device("cpu")


def of(model: torch.nn.Module) -> torch.device:
    return next((parameter.device for parameter in model.parameters()), torch.device("cpu"))
