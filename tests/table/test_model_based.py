"""The table against a dict, through everything that can happen to it."""

from hypothesis import settings
from table_machine import TableMachine

TestTableAgainstDict = TableMachine.TestCase
TestTableAgainstDict.settings = settings(max_examples=40, stateful_step_count=25, deadline=None, derandomize=True)
