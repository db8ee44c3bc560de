"""Running real processes from tests, each with a deadline."""

import contextlib
import os
import select
import signal
import socket
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import psutil

DEADLINE = 240
OARLOCK = [sys.executable, "-m", "oarlock"]


def environment(extra=None):
    """Scripts can import the tests' helpers, and no wait in them lasts long."""
    path = [str(Path(__file__).parent), os.environ.get("PYTHONPATH")]
    base = {"OARLOCK_TIMEOUT": "120", "OMP_NUM_THREADS": "1", "PYTHONPATH": os.pathsep.join(filter(None, path))}
    return os.environ | base | {name: str(value) for name, value in (extra or {}).items()}


@contextlib.contextmanager
def started(command, cwd=None, env=None):
    """A process with its output piped, killed with its group on the way out."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(
        [*map(str, command)], cwd=cwd, env=environment(env), start_new_session=True, **pipes
    ) as process:
        try:
            yield process
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def finish(process, check=True):
    stdout, stderr = process.communicate(timeout=DEADLINE)
    assert not check or process.returncode == 0, f"exit {process.returncode}\n{stdout}\n{stderr}"
    return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)


def run(command, cwd=None, env=None, check=True):
    with started(command, cwd, env) as process:
        return finish(process, check)


def oarlock(*args, cwd=None, env=None, check=True):
    return run([*OARLOCK, *args], cwd, env, check)


def write_script(text, folder):
    path = Path(folder) / "script.py"
    path.write_text(textwrap.dedent(text))
    return path


def run_workers(script_text, tmp_path, workers=3, servers=0, args=(), env=None, check=True):
    script = write_script(script_text, tmp_path)
    layout = ["--workers", workers, "--servers", servers]
    return oarlock("launch", *layout, script, *args, cwd=tmp_path, env=env, check=check)


def scenario_name(scenario):
    function, *arguments = scenario
    return "-".join([function.__name__, *map(str, arguments)])


def run_scenarios(scenarios):
    """Run each `(function, *arguments)` in this worker. They share a launch, since that takes seconds."""
    for scenario in scenarios:
        function, *arguments = scenario
        function(*arguments)
        os.write(1, f"passed {scenario_name(scenario)}\n".encode())  # One write, so that workers' lines do not mix.


def assert_passed(scenario, result, workers):
    """A failure ends the launch, so the first of several failing scenarios is the one to look at."""
    assert result.stdout.splitlines().count(f"passed {scenario_name(scenario)}") == workers, result.stderr


def wait_for_words(process, words):
    """Read a process's stderr until it says this. Bytes are read singly, so that the rest stays for `finish`."""
    said = b""
    deadline = time.monotonic() + DEADLINE
    while not said.endswith(words.encode()):
        ready, _, _ = select.select([process.stderr], [], [], max(deadline - time.monotonic(), 0))
        byte = os.read(process.stderr.fileno(), 1) if ready else b""
        assert byte, f"it never said {words!r}, only {said}"
        said += byte
    return said.decode()


def wait_for(condition, what, seconds=DEADLINE):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"timed out waiting for {what}"
        time.sleep(0.02)
    return result


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as holder:
        return holder.getsockname()[1]


def alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@contextlib.contextmanager
def running_server(address="127.0.0.1:0", env=None):
    """A parameter server that has begun to listen, and its address."""
    with started([*OARLOCK, "server", "--listen", address], env=env) as server:
        assert select.select([server.stderr], [], [], DEADLINE)[0], "the server did not start"
        line = server.stderr.readline()
        assert line.startswith("server listening on "), line
        yield server, line.split()[-1]


def plant(folder, *faults):
    """Plant faults for resumable.py."""
    (folder / "faults").mkdir(exist_ok=True)
    for fault in faults:
        (folder / "faults" / fault).touch()


def stored_bytes(folder):
    return {path.name: path.read_bytes() for path in folder.glob("*.safetensors")}
