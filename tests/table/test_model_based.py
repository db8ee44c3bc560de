"""The table against a dict, through everything that can happen to it."""

from hypothesis import settings
from table_machine import TableMachine

TestTableAgainstDict = TableMachine.TestCase
TestTableAgainstDict.settings = settings(max_examples=40, stateful_step_count=25, deadline=None, derandomize=True)


class OnDiskMachine(TableMachine):
    memory = 2000  # About 60 rows, and segments of 146.


TestTableOnDiskAgainstDict = OnDiskMachine.TestCase
TestTableOnDiskAgainstDict.settings = settings(TestTableAgainstDict.settings, max_examples=25)
