"""One training loop, written with Oarlock and with plain DDP. Each takes a model's class and a torch dataset."""

import torch
import torch.distributed as dist
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Adam
from torch.utils.data import DataLoader, DistributedSampler

from oarlock import fleet


def with_oarlock(Net, data):
    # region oarlock
    fleet.init()
    model = fleet.distributed_model(Net())
    optimizer = fleet.distributed_optimizer(Adam(model.parameters()), model)
    loader = fleet.distributed_loader(data, batch_size=512, shuffle=True)
    for epoch in range(10):
        for x, y in loader:
            loss = cross_entropy(model(x), y)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    fleet.save("model", model)
    # endregion


def with_ddp(Net, data):
    # region ddp
    dist.init_process_group("gloo")
    model = DistributedDataParallel(Net())
    optimizer = Adam(model.parameters())
    sampler = DistributedSampler(data)
    size = 512 // dist.get_world_size()
    loader = DataLoader(data, size, sampler=sampler)
    for epoch in range(10):
        sampler.set_epoch(epoch)
        for x, y in loader:
            loss = cross_entropy(model(x), y)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    if dist.get_rank() == 0:
        torch.save(model.module.state_dict(), "model.pt")
    dist.destroy_process_group()
    # endregion
