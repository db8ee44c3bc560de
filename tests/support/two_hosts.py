"""`two_hosts.py SCRIPT ...` runs a script as if each pair of workers had a host of its own."""

import runpy
import sys
from unittest import mock

from oarlock.runtime import environment, host_group, rendezvous

for module in (host_group, rendezvous):
    mock.patch.object(module, "host_number", lambda: 1 + environment.current().index // 2).start()
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
