"""Real workers, reading together."""

import gzip
import itertools
import json

import pytest
from data import readings
from data.rows import write, write_numbered
from processes import run_workers

SCRIPT = """
    import json, pathlib, sys
    from data import readings
    from oarlock import fleet
    from oarlock.data.datasets import store

    store._ROUND_BYTES = 500
    fleet.init(fleet.DistributedStrategy(mode=sys.argv[2]))
    names = "same_at_any_size", "by_file", "shares", "shapes", "filters_that_differ_by_worker"
    results = {name: getattr(readings, name)(sys.argv[1]) for name in names}
    pathlib.Path(f"{fleet.worker_index()}.json").write_text(json.dumps(results))
"""


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("data")
    for name, sizes in readings.FOLDERS.items():
        write_numbered(root / name, sizes, readings.BAD.get(name, ()))
    return root


def joined(slices):
    return list(itertools.chain.from_iterable(slices))


def good_rows(name):
    folder = name.partition(":")[0]
    return sorted(set(range(sum(readings.FOLDERS.get(folder, [17])))) - readings.BAD.get(folder, set()))


@pytest.mark.parametrize(("workers", "mode"), [(3, "sync"), (2, "async")])
def test_every_row_is_read_once_at_any_number_of_workers(root, tmp_path, workers, mode):
    run_workers(SCRIPT, tmp_path, workers, servers=int(mode == "async"), args=[root, mode])
    results = [json.loads((tmp_path / f"{worker}.json").read_text()) for worker in range(workers)]

    def steps(group, name):
        return list(zip(*(result[group][name] for result in results), strict=True))

    for name, alone in readings.same_at_any_size(root).items():
        assert list(map(joined, steps("same_at_any_size", name))) == alone, name
        if not name.endswith(("rest", "held out", "resumed")):
            assert sorted(joined(alone)) == good_rows(name), name
        for step in steps("same_at_any_size", name) if "dirty" not in name else ():
            sizes = list(map(len, step))
            assert sizes == sorted(sizes, reverse=True) and sizes[0] - sizes[-1] <= 1, name

    for result in results:  # Streaming workers in async mode never wait for each other to compare.
        refusals = result["filters_that_differ_by_worker"]
        assert len(refusals) == 1 + (mode == "sync") and all("wrote different rows" in text for text in refusals)

    for name in results[0]["by_file"]:
        batches = list(map(joined, steps("by_file", name)))
        assert sorted(joined(batches)) == good_rows(name), name
        assert max(map(len, batches)) <= int(name.partition(": ")[2])

    for shares in (result["shares"] for result in results):
        total, loaded, shuffled = shares["sizes"]
        assert total == 258 and abs(loaded - 258 / workers) <= 5 and shuffled == 258 / workers
        assert sorted(joined(shares["after"])) == joined(shares["before"]) != joined(shares["after"])
        assert shares["head"] == [[0, 1, 2]]

    for worker, result in enumerate(results):
        n = int(worker < 2)
        assert result["shapes"] == [[n, 1], [n, 0], [n], [n], [n], [n, 3, 1], [n], [n], ["a"] * n]


FAILING = """
    import json, pathlib, sys
    import oarlock
    from data.rows import NUMBERED
    from oarlock import fleet
    from oarlock.transport import deadlines

    fleet.init()
    for name, dataset, folder, options in json.loads(sys.argv[1]):
        try:
            data = getattr(oarlock, dataset)(folder, NUMBERED, batch_size=6, **options)
            if name == "loaded":
                data.load_into_memory()
            for batch in data:
                fleet.barrier_worker()
        except oarlock.DataError as error:
            pathlib.Path(f"{name}.{fleet.worker_index()}").write_text(str(error))
    # Leaving would end the others' waits by itself.
    any(len(list(pathlib.Path().glob(f"{name}.*"))) == 3 for _ in deadlines.polls(60))
"""
TOO_MANY = "bad/part-0, line 3", "one of 2 bad rows, more than max_bad_rows = 1"


@pytest.mark.parametrize(
    "cases",
    [
        {
            "total": ("QueueDataset", "bad", {"max_bad_rows": 1}, TOO_MANY),
            "loaded": ("InMemoryDataset", "bad", {"max_bad_rows": 1}, TOO_MANY),
            "row": ("QueueDataset", "one", {}, ["part-0, line 30, column 'row': expected an id"]),
        },
        {"file": ("QueueDataset", "cut", {"split_by": "files"}, ["part-1", "cut off"])},
    ],
)
def test_every_worker_gets_the_error_that_one_meets(tmp_path, cases):
    write_numbered(tmp_path / "bad", [60], bad={29, 31})
    write_numbered(tmp_path / "one", [60], bad={29})
    write(write_numbered(tmp_path / "cut", [200]) / "part-1", gzip.compress(b"1 0 1 7\n" * 50)[:-9])
    run_workers(FAILING, tmp_path, args=[json.dumps([[name, *case[:3]] for name, case in cases.items()])], check=False)
    for (name, case), worker in itertools.product(cases.items(), range(3)):
        message = (tmp_path / f"{name}.{worker}").read_text()
        assert all(part in message for part in case[3]), message
