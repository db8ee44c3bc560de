"""A network of made-up hosts, cut off from the real one. It needs root."""

import contextlib
import ctypes
import itertools
import os
import signal
import subprocess
import threading

HEAD = "10.88.0.1"
_NEW_MOUNTS, _NEW_HOST_NAME, _NEW_NETWORK = 0x20000, 0x4000000, 0x40000000


def shell(*words):
    return subprocess.run([*map(str, words)], check=True, timeout=60, stdout=subprocess.PIPE, text=True).stdout


class Network:
    """Moves this thread, and all that it starts from now on, into namespaces of its own, as the host `head`."""

    def __init__(self, folder):
        if ctypes.CDLL(None, use_errno=True).unshare(_NEW_MOUNTS | _NEW_HOST_NAME | _NEW_NETWORK):
            raise OSError(ctypes.get_errno(), "these tests need root, to make namespaces")
        shell("mount", "--make-rprivate", "/")
        shell("mount", "-t", "tmpfs", "-o", "mode=755", "none", "/run")
        self._names = folder / "hosts"
        self._names.touch()
        self.publish({})
        shell("mount", "--bind", self._names, "/etc/hosts")
        shell("hostname", "head")
        shell("ip", "link", "set", "lo", "up")
        shell("ip", "link", "add", "switch", "address", "02:00:00:00:00:01", "up", "type", "bridge")
        shell("ip", "address", "add", f"{HEAD}/16", "dev", "switch")
        self._numbers = itertools.count(2)
        self._adding = threading.Lock()

    def publish(self, addresses):
        """Stands for DNS. One write of a fixed length, so that no lookup finds the file half written."""
        lines = [
            f"{address} {name}\n" for name, address in ({"localhost": "127.0.0.1", "head": HEAD} | addresses).items()
        ]
        with self._names.open("r+b", buffering=0) as file:
            file.write("".join(lines).encode().ljust(4095) + b"\n")

    def add_host(self, name):
        with self._adding:
            return Host(name, next(self._numbers))


class Host:
    def __init__(self, name, number):
        self.name = name
        self.address = f"10.88.{number // 250}.{number % 250 + 1}"
        self._id = f"host{number}"
        shell("ip", "netns", "add", self._id)
        shell("ip", "link", "add", self._id, "type", "veth", "peer", "name", "eth0", "netns", self._id)
        shell("ip", "link", "set", self._id, "master", "switch", "up")
        shell("ip", "-n", self._id, "address", "add", f"{self.address}/16", "dev", "eth0")
        for interface in ("lo", "eth0"):
            shell("ip", "-n", self._id, "link", "set", interface, "up")

    def command(self, *words):
        """What runs these words on this host."""
        named = ["unshare", "--uts", "sh", "-c", 'hostname "$0" && exec "$@"', self.name]
        return ["nsenter", f"--net=/run/netns/{self._id}", *named, *map(str, words)]

    def remove(self):
        """As a power cut does: nobody is told."""
        shell("ip", "link", "set", self._id, "down")
        for pid in shell("ip", "netns", "pids", self._id).split():
            with contextlib.suppress(ProcessLookupError):
                os.kill(int(pid), signal.SIGKILL)
        shell("ip", "netns", "delete", self._id)


@contextlib.contextmanager
def daemon(command, log, env=None):
    with log.open("ab") as file:
        process = subprocess.Popen([*map(str, command)], stdin=subprocess.DEVNULL, stdout=file, stderr=file, env=env)
    try:
        yield process
    finally:
        process.kill()
        process.wait()
