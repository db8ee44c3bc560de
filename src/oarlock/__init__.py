"""Distributed training for PyTorch, with embedding tables that grow without bound."""

import lazy_loader

__version__ = "0.1.0"

# Names are imported on first use, so that servers, the launcher and `--help` never import torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
