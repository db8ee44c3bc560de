import gc
import gzip
import signal
import subprocess
import sys

import pytest
from data.rows import NUMBERED, numbers_of, rows_of, write, write_numbered
from processes import alive, wait_for

from oarlock import DataError, DataGenerator, QueueDataset, Schema
from oarlock.data.formats import lines
from oarlock.data.io import filters

GENERATOR = """
import oarlock

class Words(oarlock.DataGenerator):
    def generate_sample(self, line):
        label, price, *ids = line.strip().split(",")
        if label != "label":
            yield {"label": label == "yes", "price": float(price), "ids": map(int, ids)}

class AsInPaddle(Words):
    def generate_sample(self, line):
        def samples():
            yield None
            yield from (zip(sample, sample.values()) for sample in Words.generate_sample(self, line))
        return samples
"""


@pytest.mark.parametrize("name", ["Words", "AsInPaddle"])
def test_a_generator_turns_any_line_into_rows(tmp_path, name):
    script = write(tmp_path / "convert.py", f"{GENERATOR}\n{name}().run_from_stdin()")
    options = {"schema": Schema("label", ["price"], ["ids"]), "pipe_command": f"{sys.executable} {script}"}
    data = QueueDataset(write(tmp_path / "rows.csv", "label,price\nyes,0.5,7,8\nno,2\n"), **options)
    assert rows_of(data) == [(1, [0.5], [[7, 8]]), (0, [2], [[]])]
    with pytest.raises(DataError, match=r"(?s)exit status 1 on .*bad.*could not convert.*at line 2 of its input"):
        list(QueueDataset(write(tmp_path / "bad", "yes,1\nno,cheap\n"), **options))


def test_the_command_runs_once_a_file_after_one_trial_and_never_sees_its_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "data" / "a; touch ran $(touch ran) '\"", "1\n2\n")
    write(tmp_path / "data" / "b.gz", gzip.compress(b"3\n"))
    data = QueueDataset("data", NUMBERED, pipe_command="echo >> runs; sed 's/^/1 0 1 /'")
    assert (numbers_of(data), data.format) == ([[1, 2, 3]], "multislot")
    assert (tmp_path / "runs").read_text() == "\n" * 3 and not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("printf '1 0 1 1\\n1 0'; echo 'out of cheese' >&2; exit 3", "exit status 3 on .*part-0.*out of cheese"),
        ("printf '1 0'; kill -9 $$", "killed by signal 9"),
        ("no-such-filter | cat", "exit status 127.*no-such-filter"),
    ],
)
def test_a_dead_filter_is_not_blamed_on_the_data(tmp_path, command, message):
    with pytest.raises(DataError, match=f"(?s)^pipe_command .*{message}") as caught:
        list(QueueDataset(write_numbered(tmp_path, [5]), NUMBERED, pipe_command=command, max_bad_rows=9))
    assert command not in str(caught.value)


def test_a_filter_may_stop_reading_but_its_input_may_not_be_cut_off(tmp_path):
    packed = gzip.compress(b"1 0 1 7\n" * 200_000)
    path = write(tmp_path / "rows", packed)
    assert numbers_of(QueueDataset(path, NUMBERED, pipe_command="cat | head -2")) == [[7, 7]]
    with pytest.raises(DataError, match="cut off"):
        list(QueueDataset(write(path, packed[:-100]), NUMBERED, pipe_command="cat"))


def test_a_silent_filter_meets_the_deadline(tmp_path, monkeypatch):
    monkeypatch.setenv("OARLOCK_TIMEOUT", "0.2")
    with pytest.raises(DataError, match=r"pipe_command wrote nothing for 0\.2 s"):
        list(QueueDataset(write_numbered(tmp_path, [1]), NUMBERED, pipe_command="sleep 100"))


def test_stopping_early_ends_the_filter_and_its_children(tmp_path):
    command = f"sleep 100 & echo $! > {tmp_path}/pid; yes '1 0 1 7' | head -c 5000000; wait"
    batches = QueueDataset(write_numbered(tmp_path / "data", [1]), NUMBERED, pipe_command=command).batches()
    next(batches)
    child = int((tmp_path / "pid").read_text())
    assert alive(child)
    batches.close()
    wait_for(lambda: not alive(child), "the filter to end", 20)


@pytest.mark.parametrize(("kept", "runs"), [(1 << 30, 2), (1000, 3)])
def test_a_pass_takes_over_the_filter_that_a_look_began(tmp_path, monkeypatch, kept, runs):
    monkeypatch.setattr(filters, "_MOST_KEPT", kept)
    monkeypatch.setattr(lines, "CHUNK_BYTES", 1000)
    folder = write_numbered(tmp_path / "data", [30_000])
    data = QueueDataset(folder, NUMBERED, pipe_command="echo >> runs; cat", pipe_folder=tmp_path, batch_size=30_000)
    assert (data.format, numbers_of([data.head(2)]), data.count_rows(15_000)) == ("multislot", [[0, 1]], 15_000)
    assert numbers_of(data) == [list(range(30_000))]
    assert (tmp_path / "runs").read_text() == "\n" * runs


def test_a_filter_that_no_pass_takes_over_ends_with_its_dataset(tmp_path):
    command = "echo $$ > pid; yes '1 0 1 7'"
    data = QueueDataset(write_numbered(tmp_path / "data", [1]), NUMBERED, pipe_command=command, pipe_folder=tmp_path)
    data.head(1)
    assert alive(pid := int((tmp_path / "pid").read_text()))
    del data
    gc.collect()
    assert not alive(pid)


def test_pythons_hash_is_the_same_in_every_run(tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)
    program = "print(1, 0, 1, hash('ann'))"
    data = QueueDataset(write_numbered(tmp_path, [1]), NUMBERED, pipe_command=f'{sys.executable} -S -c "{program}"')
    plain = subprocess.check_output([sys.executable, "-S", "-c", program], env={"PYTHONHASHSEED": "0"}, timeout=60)
    assert numbers_of(data) == [[int(plain.split()[-1])]]


def test_a_filter_that_varies_is_refused_in_its_first_pass(tmp_path):
    with pytest.raises(DataError, match=r"wrote different rows in two runs on .*part-0.*Seed"):
        list(QueueDataset(write_numbered(tmp_path, [1]), NUMBERED, pipe_command="echo 1 0 1 $$"))


def test_a_filter_that_varies_late_is_refused_in_the_next_pass(tmp_path):
    data = QueueDataset(write_numbered(tmp_path, [30_000]), NUMBERED, pipe_command="cat; echo 1 0 1 $$")
    assert sum(map(len, data)) == 30_001
    with pytest.raises(DataError, match="wrote different rows in two runs"):
        list(data)


def test_a_generator_writes_bytes_as_text_and_leaves_none_out(monkeypatch, capsys):
    class Odd(DataGenerator):
        def generate_sample(self, line):
            yield {"id": b"12", "ids": [b"7", None, 8], "price": None}

    monkeypatch.setattr(sys, "stdin", ["a line"])
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    Odd().run_from_stdin()
    assert capsys.readouterr().out == "1 12 2 7 8 0\n"


def test_a_filter_outlasts_the_signal_that_slurm_sends_to_every_process(tmp_path, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    data = QueueDataset(write_numbered(tmp_path, [3]), NUMBERED, pipe_command="sh -c 'kill -TERM 0; cat'")
    assert numbers_of(data) == [[0, 1, 2]]
