"""Train a click model on `clicks/multislot/train`, in one process or many.

python examples/clicks.py
oarlock launch --workers 2 --servers 1 examples/clicks.py
torchrun --standalone --nproc-per-node 2 examples/clicks.py

Bring your own data: a line has a label, 13 numbers and 26 slots of ids, in the `multislot` format of docs/files.md.
examples/tour.py needs only what `make demo` leaves.
"""

import torch

import oarlock
from oarlock import fleet

# region loop
fleet.init(fleet.DistributedStrategy(mode="sync"))  # both arguments optional: strategy, cluster

schema = oarlock.Schema(label="label", dense=["dense[13]"], sparse=["C1..C26"])
data = oarlock.QueueDataset("clicks/multislot/train", schema, format="multislot", batch_size=1024)
# endregion


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = oarlock.SparseEmbedding(16, optimizer=oarlock.RowAdagrad(lr=0.02))
        self.head = torch.nn.Linear(26 * 16 + 13, 1)

    def forward(self, batch):
        fields = self.embed(batch.sparse)  # [rows, 26, 16]
        return self.head(torch.cat([fields.flatten(1), batch.dense], 1)).squeeze(1)


# region loop
model = fleet.distributed_model(Net())
optimizer = fleet.distributed_optimizer(torch.optim.Adam(model.parameters()), model)
run = fleet.Run("run", model, optimizer, checkpoint_every=500)

for epoch in run.passes(range(2)):  # after a restart, skips what is done
    for batch in run.batches(data):  # resumes, checkpoints, shows progress
        loss = torch.nn.functional.binary_cross_entropy_with_logits(model(batch), batch.label)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()  # dense and sparse
# endregion

fleet.save("run/model", model)  # fleet.load("run/model", Net()) works in one plain process
