"""The click job on the fused CPU table of FBGEMM, which is what TorchRec runs there. Prints one line of JSON.

    python benchmarks/peer_torchrec.py FOLDER [WIDTH...]

That table has a fixed size and no reader, so parsing and renumbering the ids are done before the clock starts.
It gets the matrix library and the allocator settings that `oarlock train` would use.
"""

import itertools
import json
import sys
import time
from pathlib import Path

import clicks
import numpy as np
import torch
from fbgemm_gpu import split_table_batched_embeddings_ops_training as fbgemm
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from sklearn.metrics import roc_auc_score

from oarlock.runtime import tuning

BATCH = 1024
DIM = 16
SLOTS = len(clicks.SIZES)


class Net(torch.nn.Module):
    def __init__(self, rows, hidden):
        super().__init__()
        self.table = fbgemm.SplitTableBatchedEmbeddingBagsCodegen(
            [(rows, DIM, fbgemm.EmbeddingLocation.HOST, fbgemm.ComputeDevice.CPU)],
            feature_table_map=[0] * SLOTS,
            optimizer=EmbOptimType.EXACT_ROWWISE_ADAGRAD,
            learning_rate=0.02,
            device="cpu",
        )
        self.table.init_embedding_weights_uniform(-0.01, 0.01)
        self.tower = torch.nn.Sequential()
        for before, after in itertools.pairwise([SLOTS * DIM + 13, *hidden, 1]):
            self.tower.extend([torch.nn.Linear(before, after), torch.nn.ReLU(inplace=True)])
        del self.tower[-1]

    def forward(self, dense, ids):
        fields = self.table(ids.t().reshape(-1), torch.arange(ids.numel() + 1))
        return self.tower(torch.cat([fields, dense], 1)).squeeze(1)


def main(folder, hidden):
    (label, dense, ids), (test_label, test_dense, test_ids) = (clicks.read(folder / part) for part in ("train", "test"))
    known, numbers = np.unique(np.concatenate([ids, test_ids]), return_inverse=True)
    ids, test_ids = torch.from_numpy(numbers.reshape(-1, SLOTS)).split([len(ids), len(test_ids)])
    batches = zip(*(torch.as_tensor(column).split(BATCH) for column in (label, dense, ids)), strict=True)
    torch.manual_seed(0)
    net = Net(len(known), hidden)
    tuning.fit_matmul(net)
    optimizer = torch.optim.Adam(net.tower.parameters(), 0.001, fused=True)

    start = time.perf_counter()
    for clicked, *inputs in batches:
        torch.nn.functional.binary_cross_entropy_with_logits(net(*inputs), clicked).backward()
        optimizer.step()
        optimizer.zero_grad()
    speed = len(label) / (time.perf_counter() - start)

    with torch.no_grad():
        auc = roc_auc_score(test_label, net(torch.from_numpy(test_dense), test_ids))
    print(json.dumps({"speed": speed, "auc": auc}))


if __name__ == "__main__":
    tuning.keep_freed_memory()
    main(Path(sys.argv[1]), [*map(int, sys.argv[2:])])
