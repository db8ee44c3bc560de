"""Ways to read the numbered folders of test_workers.py. Each returns this worker's slices, on any number of workers."""

import torch
from data.rows import NUMBERED, numbers_of

from oarlock import DataError, DistributedBatchSampler, InMemoryDataset, QueueDataset
from oarlock.data import distributed_loader
from oarlock.runtime import comm

FOLDERS = {"one": [103], "uneven": [50, 1, 0, 7, 200], "two": [2], "dirty": [30, 30]}
BAD = {"dirty": {0, 7, 8, 59}}


def same_at_any_size(root):
    results = {}
    for name in FOLDERS:
        options = {
            "files": f"{root}/{name}",
            "schema": NUMBERED,
            "batch_size": 8,
            "max_bad_rows": len(BAD.get(name, ())),
        }
        shuffled = InMemoryDataset(shuffle=True, **options)
        rest, held_out = InMemoryDataset(shuffle=True, **options).split(0.3)
        datasets = {
            "stream": QueueDataset(**options),
            "filtered": QueueDataset(pipe_command="cat", **options),
            "buffer": QueueDataset(shuffle_buffer=20, **options),
            "memory": InMemoryDataset(**options),
            "memory by file": InMemoryDataset(split_by="files", shuffle=True, **options),
            "shuffled": shuffled,
            "shuffled again": shuffled,
            "rest": rest,
            "held out": held_out,
            "streamed rest": QueueDataset(**options).split(0.3)[0],
        }
        results |= {f"{name}: {kind}": numbers_of(data) for kind, data in datasets.items()}
        assert datasets["memory"].skipped == options["max_bad_rows"]
        assert datasets["stream"].skipped == options["max_bad_rows"] or not comm.lockstep()
        results[f"{name}: resumed"] = numbers_of(QueueDataset(shuffle_buffer=20, **options).batches(4))
    results["sampler"] = list(DistributedBatchSampler(range(17), 8, shuffle=True))
    results["loader"] = [batch.tolist() for batch in distributed_loader(range(17), batch_size=8, shuffle=True)]
    return results


def by_file(root):
    results = {}
    for name in FOLDERS:
        for size in (2, 8):
            options = {"batch_size": size, "split_by": "files", "shuffle_buffer": 20, "max_bad_rows": 4}
            data = QueueDataset(f"{root}/{name}", NUMBERED, **options)
            results[f"{name}: {size}"] = whole = numbers_of(data)
            data.epoch = 0
            assert numbers_of(data.batches(5)) == whole[5:]
    return results


def shares(root):
    data = InMemoryDataset(f"{root}/uneven", NUMBERED, batch_size=6)
    data.load_into_memory()
    sizes = [data.get_memory_data_size(), data.get_memory_data_size(local=True)]
    data.global_shuffle(seed=5)
    sizes.append(data.get_memory_data_size(local=True))
    plain = InMemoryDataset(f"{root}/uneven", NUMBERED, batch_size=6)
    before = numbers_of(plain)
    plain.local_shuffle()
    return {"sizes": sizes, "before": before, "after": numbers_of(plain), "head": numbers_of([data.head(3)])}


def filters_that_differ_by_worker(root):
    """Each worker's filter repeats itself, as one that reads its host's name does."""
    refused = []
    for kind in (QueueDataset, InMemoryDataset):
        try:
            list(kind(f"{root}/one", NUMBERED, pipe_command=f"cat; echo 1 0 1 {comm.index()}"))
        except DataError as error:
            refused.append(str(error))
    return refused


def shapes(root):
    schema = NUMBERED.replace(label=["label"], keep=["row"], group="row")
    [batch] = QueueDataset(f"{root}/two", schema)
    tensors = batch.label, batch.dense, batch.group, batch["row"], batch.sparse["row"].lengths
    [(image, extra)] = distributed_loader([(torch.ones(3, 1), {"name": "a", "pair": (1, 2.0)})] * 2, batch_size=4)
    return [list(each.shape) for each in (*tensors, image, *extra["pair"])] + [list(extra["name"])]
