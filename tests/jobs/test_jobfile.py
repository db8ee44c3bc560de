import pytest

from oarlock import FTRL, ConfigError, CountFilterEntry, ProbabilityEntry, ShowClickEntry
from oarlock.jobs import jobfile

MINIMAL = '[data]\ntrain = "clicks.csv"\nlabel = "y"\n'


@pytest.fixture
def read(tmp_path):
    def read(text=MINIMAL, *overrides):
        path = tmp_path / "job.toml"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return jobfile.read(path, overrides)

    return read


def test_paths_start_from_the_file_and_urls_stay(read, tmp_path):
    data = read(MINIMAL + 'test = ["../a/*.gz", "s3://bucket/b"]\npipe_command = "./convert"').data
    assert data.train == [str(tmp_path / "clicks.csv")]
    assert data.test == [str(tmp_path.parent / "a/*.gz"), "s3://bucket/b"]
    assert data.pipe_folder == str(tmp_path)


def test_a_written_job_reads_back_the_same_from_another_folder(read, tmp_path):
    job = read(MINIMAL + 'pipe_command = "./convert"\npositive = [1, "yes"]\n[model]\nhidden = []')
    copy = tmp_path / "elsewhere" / "job.toml"
    copy.parent.mkdir()
    copy.write_text(jobfile.dumps(job))
    assert jobfile.read(copy) == job


def test_overrides_are_toml_or_bare_words(read):
    job = read(MINIMAL, "model.hidden=[]", "model.name=dcn", "train.lr = 1e-2", 'data.positive=["a=b"]')
    assert (job.model.hidden, job.model.name, job.train.lr, job.data.positive) == ([], "dcn", 0.01, ["a=b"])


def test_windows_line_ends_and_a_byte_order_mark_change_nothing(read):
    assert read(MINIMAL.replace("\n", "\r\n").encode("utf-8-sig")) == read()


def test_only_early_stopping_holds_rows_out(read):
    assert (read().data.valid, read(MINIMAL, "model.name=dnn").train.patience) == (0.1, 2)
    fixed = read(MINIMAL, "train.epochs=3")
    assert (fixed.data.valid, fixed.train.patience, fixed.train.lr_decay) == (None, None, None)
    assert read(MINIMAL, "train.epochs=3", "train.patience=1").data.valid == 0.1


def test_table_keys_reach_the_table(read):
    keys = "optimizer='ftrl'\nlr=0.5\nl1=0.25\nadmit_count=3\nadmit_probability=0.5\nshow_click=true\nmax_rows=9"
    table = read(f"{MINIMAL}[table]\n{keys}\nshrink_every=5\nshrink_max_idle=7").table
    assert table.arguments() == {
        "dtype": "float32",
        "memory": None,
        "folder": None,
        "gpu_memory": None,
        "optimizer": FTRL(0.5, l1=0.25),
        "entry": [ShowClickEntry(), CountFilterEntry(3), ProbabilityEntry(0.5)],
        "pooling": "sum",
        "init_range": 0.01,
        "max_rows": 9,
    }
    assert table.shrink_arguments() == {"max_idle": 7}


@pytest.mark.parametrize(
    ("text", "override", "words"),
    [
        (MINIMAL + "[train]\nepoch = 3", None, "job.toml: unknown key train.epoch; did you mean train.epochs?"),
        (MINIMAL + "batch_size = 3", None, "did you mean train.batch_size?"),
        (MINIMAL + "[modle]\ndim = 3", None, "unknown key modle; did you mean model?"),
        (MINIMAL + "[model]\nzzz = 3", None, "the keys of [model] are name, dim"),
        (MINIMAL + "[strategy]\nmod = 'geo'", None, "did you mean 'mode'?"),
        ("model = 'dnn'\n" + MINIMAL, None, "model must be a section"),
        ("", None, 'data.label is missing; add label = "..." under [data]'),
        (MINIMAL + "sparse = [a, b]", None, "line 4"),
        (MINIMAL + "valid =\xa00.5", None, "no-break spaces"),
        (MINIMAL.encode("utf-16"), None, "save the job file as UTF-8"),
        (MINIMAL + "valid = 1.5", None, "data.valid is 1.5; it should be less than 1"),
        (MINIMAL + "sparse = ['y']", None, "'y' is in both label and sparse"),
        (MINIMAL + "format = 'tsv'", None, "csv takes any separator"),
        (MINIMAL, "model.name=deep_fm", "--set: model.name is \"deep_fm\"; it should be 'auto', 'lr'"),
        (MINIMAL, "model.hidden=[8, 0]", "model.hidden holds 0; it should be greater than 0"),
        (MINIMAL, "train.epochs=true", "train.epochs is true; it should be a valid integer"),
        (MINIMAL, "train.lr=nan", "finite"),
        (MINIMAL, "lr=0.1", "did you mean table.lr or train.lr?"),
        (MINIMAL, "train.lr", "expected section.key=VALUE"),
        (MINIMAL, "data.sparse=[a,b]", "not valid TOML"),
        (MINIMAL, "data.label.x=1", "label is not a section"),
        (MINIMAL, "table.l1=0.1", 'belongs to optimizer = "ftrl"'),
        (MINIMAL, "table.shrink_decay=0.5", "without shrink_every"),
        pytest.param(MINIMAL + "dense = " + "[" * 5000 + "]" * 5000, None, "32 levels", id="deep lists"),
        pytest.param(MINIMAL + "[model.arguments" + ".a" * 2000 + "]", None, "32 levels", id="deep tables"),
        pytest.param(MINIMAL + "a." * 10**6 + "a = 1", None, "32 levels", id="a long dotted key"),
        pytest.param(MINIMAL + "valid = " + "9" * 5000, None, "not valid TOML", id="a long number"),
        pytest.param(MINIMAL, "data.dense=" + "[" * 5000, "32 levels", id="a deep value"),
        pytest.param(MINIMAL, "model.arguments" + ".a" * 2000 + "=1", "32 levels", id="a deep key"),
    ],
)
def test_a_mistake_is_named(read, text, override, words):
    with pytest.raises(ConfigError) as caught:
        read(text, *[override] if override else [])
    assert words in str(caught.value)
