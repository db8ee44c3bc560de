"""The tour's model. It has a file of its own so that `oarlock serve --module` can import it without training."""

import torch

import oarlock


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = oarlock.SparseEmbedding(8, optimizer=oarlock.RowAdagrad(lr=0.05))
        self.head = torch.nn.Sequential(torch.nn.Linear(4 * 8 + 1, 32), torch.nn.ReLU(), torch.nn.Linear(32, 1))

    def forward(self, batch):
        vectors = self.embed(batch.sparse).flatten(1)  # 4 columns of ids, 8 floats each
        distance = batch.dense.nan_to_num() / 1000  # numbers come unscaled, and an empty cell is NaN
        return self.head(torch.cat([vectors, distance], 1)).squeeze(1)  # one logit a row
