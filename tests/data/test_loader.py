import pytest
import torch

from oarlock import ConfigError, DistributedBatchSampler
from oarlock.data import distributed_loader


def test_a_sampler_reshuffles_by_itself():
    assert list(DistributedBatchSampler(range(5), 2)) == [[0, 1], [2, 3], [4]]
    sampler = DistributedBatchSampler(range(50), batch_size=50, shuffle=True)
    [first], [second] = list(sampler), list(sampler)
    assert sorted(first) == sorted(second) == list(range(50)) != first != second
    sampler.epoch = 0
    assert list(sampler) == [first]


def test_a_loader_resumes_without_loading_earlier_rows_or_drawing_random_numbers():
    class Rows(list):
        def __getitem__(self, index):
            loaded.append(index)
            return index

    loaded, state = [], torch.get_rng_state()
    loader = distributed_loader(Rows(range(23)), batch_size=5, shuffle=True, seed=3)
    whole = [batch.tolist() for batch in loader]
    assert (len(loader), loader.epoch, sorted(loaded)) == (5, 1, list(range(23)))
    loader.epoch, loaded = 0, []
    assert [batch.tolist() for batch in loader.batches(3)] == whole[3:]
    assert loaded == whole[3] + whole[4]
    assert torch.equal(state, torch.get_rng_state())


def test_what_would_change_the_batches_is_refused():
    with pytest.raises(ConfigError, match="drop_last"):
        distributed_loader([1], batch_size=1, drop_last=True)
    with pytest.raises(ConfigError, match="length of the dataset"):
        DistributedBatchSampler(-5)
    with pytest.raises(ConfigError, match="map-style"):
        distributed_loader(iter([1]), batch_size=1)
