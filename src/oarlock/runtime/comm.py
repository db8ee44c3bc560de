"""Exchanges between workers, on torch.distributed. Every wait has a deadline, and its error names who is missing.

Collectives are called from the main thread, by every worker, in the same order. Before `fleet.init`
there is one worker and they cost nothing.
"""

from oarlock.runtime.collectives import (
    all_gather_arrays,
    all_gather_json,
    all_gather_tensors,
    all_reduce,
    all_to_all,
    all_to_all_tensor,
    barrier,
    broadcast,
    exchange_messages,
    lead,
    roll_call,
    start_all_reduce,
    still_leading,
)
from oarlock.runtime.world import abort, check, index, lockstep, note_pass, note_rows, size

__all__ = [
    "abort",
    "all_gather_arrays",
    "all_gather_json",
    "all_gather_tensors",
    "all_reduce",
    "all_to_all",
    "all_to_all_tensor",
    "barrier",
    "broadcast",
    "check",
    "exchange_messages",
    "index",
    "lead",
    "lockstep",
    "note_pass",
    "note_rows",
    "roll_call",
    "size",
    "start_all_reduce",
    "still_leading",
]
