"""A table in an ordinary PyTorch loop, with no wrappers. It learns which of 100 large ids are odd."""

import torch

import oarlock

torch.manual_seed(0)
ids = torch.randint(2**62, (100,))
labels = (ids % 2).float()

# region loop
model = torch.nn.Sequential(oarlock.SparseEmbedding(8), torch.nn.Linear(8, 1))
optimizer = torch.optim.Adam(model.parameters(), lr=0.05)
for _ in range(50):
    loss = torch.nn.functional.binary_cross_entropy_with_logits(model(ids).squeeze(1), labels)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()  # dense and sparse
# endregion

print(f"loss {loss.item():.4f}")
