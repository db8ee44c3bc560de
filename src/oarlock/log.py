"""Where Oarlock's messages go."""

import logging
import sys

logger = logging.getLogger("oarlock")


class _Stderr(logging.Handler):
    """Looks `sys.stderr` up for each message, because a progress bar stands in for it while it shows."""

    def emit(self, record: logging.LogRecord) -> None:
        # An application that has set up logging gets our records through its own handlers.
        if not logging.getLogger().handlers:
            sys.stderr.write(f"{self.format(record)}\n")
            sys.stderr.flush()


def to_stderr() -> None:
    """Show progress and messages on stderr, unless the application has set up logging itself."""
    if not any(isinstance(handler, _Stderr) for handler in logger.handlers):
        logger.addHandler(_Stderr())
        if logger.level == logging.NOTSET:
            logger.setLevel(logging.INFO)
