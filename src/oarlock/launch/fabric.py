"""The doctor's checks of Gloo's and NCCL's variables against the hardware that is present."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from oarlock.runtime import environment


class Finding(NamedTuple):
    level: Literal["ok", "warn", "FAIL"]
    text: str


def infiniband_ports(root: Path = Path("/sys/class/infiniband")) -> dict[str, bool]:
    """Whether each `device:port` is active."""
    ports = {}
    for state in sorted(root.glob("*/ports/*/state")):
        with contextlib.suppress(OSError):
            ports[f"{state.parents[2].name}:{state.parent.name}"] = "ACTIVE" in state.read_text()
    return ports


def selected(setting: str, names: Sequence[str]) -> list[str]:
    """The names that an NCCL filter keeps: a list of `prefix[:port]`, inverted by ^ and made exact by =."""
    inverted = setting.startswith("^")
    exact = setting.removeprefix("^").startswith("=")

    def matches(name: str, pattern: str) -> bool:
        device, _, port = name.partition(":")
        wanted, wanted_port, *_ = f"{pattern}:".split(":")
        return (device == wanted if exact else device.startswith(wanted)) and wanted_port in ("", port)

    patterns = [pattern for pattern in setting.lstrip("^=").split(",") if pattern]
    return [name for name in names if any(matches(name, pattern) for pattern in patterns) != inverted]


def check_interfaces(up: Sequence[str], routed: str | None) -> Iterator[Finding]:
    """`routed` is the interface that leads to the other hosts, if there are any."""
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        if (setting := environment.variable(name)) is None:
            continue
        gloo = name.startswith("GLOO")  # It takes whole names, and fails on any that is absent.
        chosen = setting.split(",") if gloo else selected(setting, up)
        advice = "Unset it, and Oarlock picks the interface that leads to the master"
        if not chosen or not set(chosen) <= set(up):
            yield Finding(
                "FAIL", f"{name}={setting} does not match the interfaces that are up: {', '.join(up)}. {advice}"
            )
        elif routed is not None and routed not in chosen:
            yield Finding(
                "warn", f"{name} selects {', '.join(chosen)}, but the master is reached through {routed}. {advice}"
            )
        else:
            yield Finding("ok", f"{name} selects {', '.join(chosen)}")


def check_infiniband(ports: Mapping[str, bool]) -> Iterator[Finding]:
    active = [name for name, is_active in ports.items() if is_active]
    present = f"the active ports are {', '.join(active)}" if active else "no InfiniBand or RoCE port is active"
    setting = environment.variable("NCCL_IB_HCA")
    if environment.variable("NCCL_IB_DISABLE") not in (None, "0"):
        if active:
            yield Finding("warn", f"NCCL_IB_DISABLE makes NCCL use TCP, though {present}. Unset it for speed")
        else:
            yield Finding("ok", f"NCCL_IB_DISABLE is set, and {present}")
    elif setting is not None and not selected(setting, active):
        yield Finding("FAIL", f"NCCL_IB_HCA={setting} selects no active port: {present}. Correct it or unset it")
    elif ports and not active:
        yield Finding(
            "warn", f"{', '.join(ports)} is down, so NCCL will use TCP. Check the link, or set NCCL_IB_DISABLE=1"
        )
    else:
        yield Finding("ok", f"NCCL_IB_HCA selects {', '.join(selected(setting, active))}" if setting else present)
