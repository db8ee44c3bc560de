"""The tour's own model and loop, on the flights that `oarlock demo` leaves in runs/demo/data.

python examples/tour.py
oarlock launch --workers 2 --servers 1 examples/tour.py
"""

# region data
import torch
from tour_net import Net

import oarlock
from oarlock import fleet

fleet.init()
schema = oarlock.Schema(label="late", sparse=["carrier", "origin", "dest", "time_hour"], dense=["distance"])
train = oarlock.InMemoryDataset("runs/demo/data/train.csv", schema, batch_size=1024, shuffle=True)
test = oarlock.QueueDataset("runs/demo/data/test.csv", schema)
# endregion

# region loop
torch.manual_seed(0)
model = fleet.distributed_model(Net())
optimizer = fleet.distributed_optimizer(torch.optim.Adam(model.parameters(), lr=0.01), model)
run = fleet.Run("runs/tour", model, optimizer)

for epoch in run.passes(range(2)):
    for batch in run.batches(train):
        loss = torch.nn.functional.binary_cross_entropy_with_logits(model(batch), batch.label)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()  # dense and sparse
        run.log(loss=loss)
fleet.save("runs/tour/model", model)
# endregion

# region score
auc = fleet.AUC()
model.eval()
with torch.no_grad():
    for batch in test:
        auc.update(model(batch), batch.label)
result = auc.compute()  # every worker calls it

if fleet.is_first_worker():
    print(f"AUC {result:.4f}")
# endregion
