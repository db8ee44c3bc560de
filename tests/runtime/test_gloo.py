"""On one host, Gloo is there for a script that calls it, and has no port before that."""

from processes import run_workers

SCRIPT = """
    import psutil
    import torch
    import torch.distributed as dist
    from torch.distributed.tensor import DTensor, Partial, init_device_mesh

    import oarlock
    from oarlock import fleet

    def ports():
        return sum(each.status == psutil.CONN_LISTEN for each in psutil.Process().net_connections())

    model = fleet.distributed_model(torch.nn.Sequential(oarlock.SparseEmbedding(4), torch.nn.Linear(4, 1)))
    optimizer = fleet.distributed_optimizer(torch.optim.SGD(model.parameters(), 0.1), model)
    model(torch.arange(8)).mean().backward()
    optimizer.step()
    fleet.save("model", model)
    rank = dist.get_rank()
    large = fleet.all_gather(torch.full((1 << 20,), float(rank)))
    assert large.sum() == 1 << 20
    assert ports() == 1, "only the one behind the token"

    mesh = init_device_mesh("cpu", (2,))
    total = DTensor.from_local(torch.tensor([rank + 1.0]), mesh, [Partial()]).full_tensor()
    assert total == 3 and ports() > 1
    dist.all_reduce(total)
    assert total == 6
    names = [None, None]
    dist.all_gather_object(names, rank)
    assert names == [0, 1]
    layer = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1), process_group=dist.new_group())
    layer(torch.tensor([[float(rank)]])).sum().backward()
    assert layer.module.weight.grad == 0.5
    dist.barrier()
    dist.monitored_barrier()
    print("passed")
"""


def test_no_port_is_open_without_a_token_until_the_script_calls_torch_distributed(tmp_path):
    assert run_workers(SCRIPT, tmp_path, workers=2).stdout.count("passed") == 2


TWO_OF_THREE = """
    import torch
    import torch.distributed as dist

    from oarlock import fleet

    fleet.init()
    assert dist.get_backend() == "gloo"
    number = torch.tensor([dist.get_rank() + 1.0])
    if dist.get_rank() == 0:
        dist.send(number, 1)
    elif dist.get_rank() == 1:
        assert dist.recv(number) == 0 and number == 1
    fleet.all_gather(number)
    print("passed")
"""


def test_two_workers_can_talk_while_a_third_never_calls_torch_distributed(tmp_path):
    assert run_workers(TWO_OF_THREE, tmp_path, workers=3, env={"OARLOCK_TIMEOUT": 60}).stdout.count("passed") == 3
