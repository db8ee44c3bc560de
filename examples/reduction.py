"""Define a reduction with its gradient, and use it over axes and over ragged segments.

python examples/reduction.py
"""

import torch

from oarlock import kernels

# Generalised-mean pooling of positive features: between their mean and their maximum.
# region gem
gem = kernels.Reduction(
    "gem",
    transform=lambda x: x**3,
    combine=torch.add,
    identity=0,
    finish=lambda total, n: (total / n) ** (1 / 3),
    gradient=lambda x, y, dy, n: dy * (x / y) ** 2 / n,
)
# endregion

if __name__ == "__main__":
    device = "cuda" if torch.cuda.is_available() else "cpu"
    features = torch.rand(8, 64, 7, 7, device=device, requires_grad=True)
    gem(features, dim=(2, 3)).sum().backward()
    (expected,) = torch.autograd.grad(features.pow(3).mean((2, 3)).pow(1 / 3).sum(), features)
    print("the gradient differs from torch's by", (features.grad - expected).abs().max().item())

    clicks = torch.tensor([1.0, 12.0, 9.0, 10.0, 4.0], device=device)
    offsets = torch.tensor([0, 2, 4, 4, 5], device=device)
    print("one for each user:", gem.segments(clicks, offsets, empty=0))
