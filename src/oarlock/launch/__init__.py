"""Starting a job's processes, and checking that it can start. Nothing here imports torch."""

from oarlock.launch.layout import Layout
from oarlock.launch.standby import supervise

__all__ = ["Layout", "supervise"]
