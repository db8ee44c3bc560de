"""The easy way to write a `pipe_command`. It imports nothing heavy, since it starts once for every file."""

import abc
import signal
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from oarlock.errors import DataError

Sample = Mapping[str, Any] | Iterable[tuple[str, Any]]


class DataGenerator(abc.ABC):
    """Turns lines of any form into multislot text.

    Write `generate_sample`, end the script with `MyGenerator().run_from_stdin()`, and give the dataset
    `pipe_command="python script.py"`.
    """

    @abc.abstractmethod
    def generate_sample(self, line: str) -> Iterable[Sample | None] | Callable[[], Iterable[Sample | None]] | None:
        """Yield the samples in one line, or, as in Paddle, return a function that does.

        A sample is a dict, or a list of pairs, from a column's name to its value or its list of values. Every
        sample has the same columns in the same order, which is the schema's. A value of None is left out, and so is a
        sample of None.
        """

    def run_from_stdin(self) -> None:
        """Read lines from stdin, and write a multislot line to stdout for each sample."""
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # If the reader has gone, end without a traceback.
        names: list[str] | None = None
        for number, line in enumerate(sys.stdin, 1):
            try:
                samples = self.generate_sample(line)
                for sample in (samples() if callable(samples) else samples) or ():
                    if sample is not None:
                        names = _write(sample, names)
            except Exception as error:
                error.add_note(f"The generator was at line {number} of its input: {line[:200]!r}")
                raise
        sys.stdout.flush()


def _write(sample: Any, expected: list[str] | None) -> list[str]:
    pairs = list(sample.items() if isinstance(sample, Mapping) else sample)
    if not pairs or not all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in pairs):
        raise DataError(f"generate_sample must yield dicts, or lists of (name, values), not {sample!r}")
    names = [name for name, _ in pairs]
    if expected is not None and names != expected:
        raise DataError(f"expected the columns of the first sample, {expected}, found {names}")
    tokens = []
    for name, values in pairs:
        single = isinstance(values, str | bytes) or not isinstance(values, Iterable)
        texts = [_text(value) for value in ([values] if single else values) if value is not None]
        if " ".join(texts).split() != texts:
            raise DataError(f"column {name!r}: expected values without white space, found {texts}")
        tokens += [str(len(texts)), *texts]
    sys.stdout.write(" ".join(tokens) + "\n")
    return names


def _text(value: object) -> str:
    if isinstance(value, bytes):
        return value.decode()
    return str(int(value) if isinstance(value, bool) else value)
