"""`python -m oarlock.launch.probe REPORT SECONDS`: a worker that only tries an all-reduce, for `oarlock doctor`.

It never opens a session on a server, so it is safe beside a running job.
"""

import contextlib
import json
import sys
from pathlib import Path
from typing import Any

from oarlock import log
from oarlock.errors import ConfigError, OarlockError
from oarlock.runtime import environment
from oarlock.transport import deadlines


def describe_torch() -> dict[str, Any]:
    import torch
    import torch.distributed as dist

    gpus = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
    nccl = ".".join(map(str, torch.cuda.nccl.version())) if dist.is_nccl_available() else None
    return {
        "torch": str(torch.__version__),
        "cuda": torch.version.cuda,
        "rocm": torch.version.hip,
        "nccl": nccl,
        "gpus": gpus,
    }


def try_all_reduce(versions: dict[str, Any]) -> dict[str, Any]:
    import torch

    from oarlock.runtime import comm
    from oarlock.runtime.health import Peers
    from oarlock.runtime.world import world

    me = environment.current()
    peers = Peers(me, "doctor")
    world.peers = peers
    try:
        peers.connect({})
        everyone = comm.all_gather_json(versions, "the doctor's exchange of versions")
        devices = ["cpu"]
        if all(theirs["nccl"] and theirs["gpus"] for theirs in everyone):
            torch.cuda.set_device(me.local_index % torch.cuda.device_count())
            devices.append("cuda")
        worked = []
        with contextlib.suppress(ConfigError):  # Workers share a GPU, which a model on the CPU does not mind.
            for device in devices:
                values = torch.full((1 << 18,), me.index + 1.0, device=device)
                comm.all_reduce(values, what=f"the doctor's all-reduce on {device}")
                if not bool((values == me.workers * (me.workers + 1) / 2).all()):
                    return {"error": f"an all-reduce on {device} gave a wrong sum"}
                worked.append(device)
        peers.finish(stay=True)
    finally:
        peers.close()
    return {"workers": me.workers, "devices": worked, "torches": sorted({theirs["torch"] for theirs in everyone})}


def main(report: str, seconds: str) -> None:
    log.to_stderr()
    deadlines.set_timeout(float(seconds))
    found = describe_torch()
    try:
        found |= try_all_reduce(found)
    except OarlockError as error:
        found["error"] = str(error)
    if environment.current().local_index == 0 or not Path(report).exists():
        Path(report).write_text(json.dumps(found))


if __name__ == "__main__":
    main(*sys.argv[1:])
