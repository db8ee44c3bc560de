"""The errors that Oarlock raises on purpose. The command line prints them without a traceback."""

# The exit code EX_TEMPFAIL: another process was lost, and running again can help.
RETRY = 75


class OarlockError(Exception):
    """The base of every error below."""


class ConfigError(OarlockError, ValueError):
    """An argument, a job file or an environment variable is wrong."""


class DataError(OarlockError, ValueError):
    """Input cannot be read. The message gives the file, the line and the column."""


class StoreError(OarlockError):
    """A model or checkpoint is missing, damaged, cannot be written, or needs a later release."""


class NewerFormatError(StoreError):
    """What is stored is whole, but needs a later release. Users catch it as a `StoreError`."""


class UnreadableError(StoreError):
    """What is stored may be whole, but this process may not read it. Users catch it as a `StoreError`."""


class NonFiniteError(OarlockError, ArithmeticError):
    """A gradient holds NaN or infinity. Nothing was updated."""


class PeerError(OarlockError):
    """Another process is missing, frozen or dead, or storage does not answer. Restarting the job can cure it."""


class PeerScriptError(PeerError):
    """Another worker's script raised, and would again after a restart. Users catch it as a `PeerError`."""


def exit_code(error: OarlockError) -> int:
    return RETRY if isinstance(error, PeerError) and not isinstance(error, PeerScriptError) else 1


def from_name(kind: str, message: str) -> OarlockError:
    """Rebuild an error that another process described. Kinds that are not ours become a `PeerError`."""
    known = (ConfigError, DataError, StoreError, NewerFormatError, UnreadableError, NonFiniteError, PeerScriptError)
    return {error.__name__: error for error in known}.get(kind, PeerError)(message)
