"""`two_hosts.py SCRIPT ...` runs a script as if each pair of workers had a host of its own."""

import runpy
import sys

from oarlock.runtime import environment, host_group

host_group._host_number = lambda: 1 + environment.current().index // 2
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
