"""What a worker keeps after each step: copies of its state, and notes in files."""

import numpy as np
import pytest
import torch

from oarlock.run.failover.copying import copied
from oarlock.run.failover.note_files import NoteFiles
from oarlock.transport.wire import Message


def note(number, size=100):
    return Message({"number": number}, {"random": np.full(size, number, np.uint8)})


def numbers(files):
    notes = files.read()
    assert all((each.arrays["random"] == each.fields["number"]).all() for each in notes)
    return [each.fields["number"] for each in notes]


def test_the_last_notes_outlive_their_writer_whatever_their_sizes(tmp_path):
    files = NoteFiles(tmp_path / "handover-0")
    for number in range(1, 8):
        files.leave(note(number, size=10_000 // number))
    again = NoteFiles(tmp_path / "handover-0")
    assert numbers(again) == [5, 6, 7]
    assert numbers(NoteFiles(tmp_path / "handover-1")) == []
    again.drop_after(5)
    again.leave(note(6))
    assert numbers(again) == [5, 6]


def test_a_note_that_a_kill_left_half_written_is_ignored(tmp_path):
    files = NoteFiles(tmp_path / "handover-0")
    for number in (1, 2, 3):
        files.leave(note(number, size=10_000))
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    files.leave(note(4, size=10_000))
    for path, old in before.items():
        path.write_bytes(path.read_bytes()[:4096] + old[4096:])
    assert numbers(files) == [2, 3]


@pytest.mark.parametrize("threads", [1, 2])
def test_a_copy_is_equal_and_shares_nothing(threads):
    large = torch.randn(300, 256)
    tensors = [large, large.T, large[1:, 3:], large.view(-1)[1:-15], large.view(-1)[:-1], large.bfloat16()]
    tensors += [large.long(), large[0, 0], torch.nn.Parameter(large), large.to_sparse()]
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        copy = copied({"tensors": tensors, "array": large.numpy()})
    finally:
        torch.set_num_threads(before)
    expected = [each.detach().clone() for each in tensors]
    large.zero_()
    torch.testing.assert_close(copy["tensors"], expected, rtol=0, atol=0)
    assert np.array_equal(copy["array"], expected[0])
