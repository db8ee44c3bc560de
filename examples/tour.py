"""The tour's own model and loop, on the flights that `oarlock demo` leaves in runs/demo/data.

python examples/tour.py
oarlock launch --workers 2 --servers 1 examples/tour.py
"""

# region data
import torch

import oarlock
from oarlock import fleet

fleet.init()
schema = oarlock.Schema(label="late", sparse=["carrier", "origin", "dest", "time_hour"])
train = oarlock.InMemoryDataset("runs/demo/data/train.csv", schema, batch_size=1024, shuffle=True)
test = oarlock.QueueDataset("runs/demo/data/test.csv", schema)
# endregion


# region model
class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = oarlock.SparseEmbedding(8, optimizer=oarlock.RowAdagrad(lr=0.05))
        self.head = torch.nn.Sequential(torch.nn.Linear(4 * 8, 32), torch.nn.ReLU(), torch.nn.Linear(32, 1))

    def forward(self, batch):
        return self.head(self.embed(batch.sparse).flatten(1)).squeeze(1)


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
result = auc.compute()  # over all workers

if fleet.is_first_worker():
    predictor = oarlock.Predictor("runs/tour/model", module=Net)
    flight = {"carrier": ["UA"], "origin": ["EWR"], "dest": ["SFO"], "time_hour": ["2013-07-01T21:00:00Z"]}
    print(f"AUC {result:.4f}; this flight is late with probability {predictor.predict(flight)[0]:.2f}")
# endregion
