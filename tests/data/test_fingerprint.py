"""What a resumed run sees of a change in its files or its filter."""

import json
import os
import shutil

import pytest
from data.rows import NUMBERED, write, write_numbered

from oarlock import ConfigError, QueueDataset
from oarlock.data.io import fingerprint
from oarlock.data.io.files import File
from oarlock.run.batches import key_of
from oarlock.run.changes import refuse_changes


def recorded(files, **options):
    return {"data": json.loads(json.dumps(QueueDataset(files, NUMBERED, **options).fingerprint()))}


def test_one_byte_of_any_file_counts(tmp_path):
    folder = write_numbered(tmp_path / "data", [3] * 40)
    large = write(folder / "part-large", "1 0 1 7\n" * 1_200_000)
    before = recorded(folder)
    assert refuse_changes("run", before, recorded(shutil.copytree(folder, tmp_path / "moved"))) is None
    for path, place in ((folder / "part-1", 2), (folder / "part-38", 2), (large, 80_002)):
        original = path.read_bytes()
        write(path, original[:place] + bytes([original[place] ^ 1]) + original[place + 1 :])
        with pytest.raises(ConfigError, match=f"the content of {path.name} has changed"):
            refuse_changes("run", before, recorded(folder))
        write(path, original)


def test_of_much_data_the_large_files_are_known_by_their_dates(tmp_path, monkeypatch):
    monkeypatch.setattr(fingerprint, "_MOST_READ", 100)
    before = recorded(folder := write_numbered(tmp_path, [3, 50]))
    os.utime(folder / "part-0", (1, 1))
    assert refuse_changes("run", before, recorded(folder)) is None
    os.utime(folder / "part-1", (1, 1))
    with pytest.raises(ConfigError, match=r"(?s)part-1 has a new date.*OARLOCK_ACCEPT_CHANGED_DATA"):
        refuse_changes("run", before, recorded(folder))


@pytest.mark.parametrize("changed", ["outer.sh", "inner.sh", "words.txt"])
def test_a_filters_files_count_but_not_its_log(tmp_path, changed):
    folder = write_numbered(tmp_path / "data", [3])
    for name, text in {"outer.sh": "sh inner.sh\n", "inner.sh": "cat\n", "words.txt": "a\n"}.items():
        write(tmp_path / name, text)
    options = {"pipe_command": "date +%N >> runs; sh outer.sh --words=words.txt", "pipe_folder": tmp_path}
    before = recorded(folder, **options)
    assert refuse_changes("run", before, recorded(folder, **options)) is None
    write(tmp_path / changed, (tmp_path / changed).read_text() + "true\n")
    with pytest.raises(ConfigError, match=f"{changed}, which pipe_command uses, has changed"):
        refuse_changes("run", before, recorded(folder, **options))


def test_a_filter_that_follows_something_else_shows_in_its_output(tmp_path, monkeypatch):
    folder, options = write_numbered(tmp_path, [3]), {"pipe_command": 'sed "s/$/$SALT/"'}
    before = recorded(folder, **options)
    monkeypatch.setenv("SALT", "0")
    with pytest.raises(ConfigError, match="pipe_command writes other rows than it did"):
        refuse_changes("run", before, recorded(folder, **options))


def test_a_urls_signature_is_not_recorded_and_may_be_renewed():
    def signed(signature):
        url = f"https://localhost/day/rows.csv?Expires=1&Signature={signature}"
        return fingerprint.fingerprint([File(url, url, 4, content=b"rows")])

    assert signed("made-up")["files"] == ["rows.csv"]
    assert signed("made-up") == signed("also/made-up")


def test_a_fingerprint_without_checks_is_of_the_same_data(tmp_path):
    now = recorded(write_numbered(tmp_path, [3]), pipe_command="cat")
    before = {"data": {key: value for key, value in now["data"].items() if key != "checks"}}
    assert refuse_changes("run", before, now) is None and key_of(before["data"]) == key_of(now["data"])
