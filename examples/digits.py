"""Train a small residual network on scikit-learn's digits. The four lines marked `# +` make it distributed.

python examples/digits.py
oarlock launch --workers 2 examples/digits.py
"""

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import TensorDataset

from oarlock import fleet

EPOCHS = 6


class Block(nn.Sequential):
    def __init__(self, width):
        super().__init__(
            nn.Conv2d(width, width, 3, padding=1),
            nn.GroupNorm(4, width),
            nn.ReLU(),
            nn.Conv2d(width, width, 3, padding=1),
            nn.GroupNorm(4, width),
        )

    def forward(self, x):
        return (x + super().forward(x)).relu()


fleet.init()  # +
torch.manual_seed(0)
digits = load_digits()
images, labels = torch.tensor(digits.images).float()[:, None] / 16, torch.tensor(digits.target)
held_out = torch.arange(len(labels)) % 4 == 0

model = nn.Sequential(nn.Conv2d(1, 16, 3, padding=1), Block(16), Block(16), nn.Flatten(), nn.Linear(16 * 64, 10))
model = fleet.distributed_model(model)  # +
optimizer = fleet.distributed_optimizer(torch.optim.Adam(model.parameters(), 0.003), model)  # +
loader = fleet.distributed_loader(TensorDataset(images[~held_out], labels[~held_out]), batch_size=64, shuffle=True)  # +
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, EPOCHS * len(loader))

for epoch in range(EPOCHS):
    for x, y in loader:
        loss = nn.functional.cross_entropy(model(x), y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        scheduler.step()

with torch.no_grad():
    right = model.eval()(images[held_out]).argmax(1) == labels[held_out]
if fleet.is_first_worker():
    print(f"accuracy {right.float().mean():.4f}")
