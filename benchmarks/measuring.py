"""What the benchmarks share: taking turns, running a process, and printing a ratio beside its bar."""

import json
import statistics
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROUNDS = 3


def turns(contestants, rounds):
    """Run each function in turn, `rounds` times over. Each returns a dict of figures."""
    results = {name: [] for name in contestants}
    for _ in range(rounds):
        for name, run in contestants.items():
            results[name].append(run())
            print(f"  {name}: {json.dumps(results[name][-1])}", file=sys.stderr)
    return results


def median(runs):
    return {key: statistics.median(figures[key] for figures in runs) for key in runs[0]}


def medians(contestants, rounds=ROUNDS):
    return {name: median(runs) for name, runs in turns(contestants, rounds).items()}


def run(*command, **options):
    """A command's output. What it says on stderr is shown only if it fails."""
    done = subprocess.run([*map(str, command)], capture_output=True, text=True, check=False, **options)
    if done.returncode:
        sys.exit(f"{' '.join(map(str, command))} failed:\n{done.stderr[-3000:]}")
    return done.stdout


def figures(*arguments, python=sys.executable):
    """Run Python, and return the JSON on the last line of its output."""
    return json.loads(run(python, *arguments).splitlines()[-1])


def paddle(*arguments):
    """Run peer_paddle.py, in the environment that `make bench` builds for it."""
    python = HERE.parent / "build" / "paddle" / "bin" / "python"
    if not python.exists():
        sys.exit("Paddle needs an environment of its own: run `make build/paddle/installed`")
    return figures(HERE / "peer_paddle.py", *arguments, python=python)


def resident(field="VmRSS"):
    """This process's resident bytes, or with "VmHWM" their peak."""
    (line,) = [line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith(field)]
    return int(line.split()[1]) * 1024


def show(what, value, *, least=None, most=None, detail=""):
    """Print a figure, and whether it meets its bar."""
    line = f"{what}: {value:,.0f}" if abs(value) >= 1000 else f"{what}: {value:.3g}"
    if least is not None:
        line += f" (at least {least:,}: {'met' if value >= least else 'MISSED'})"
    if most is not None:
        line += f" (at most {most:,}: {'met' if value <= most else 'MISSED'})"
    print(f"{line}; {detail}" if detail else line, flush=True)
