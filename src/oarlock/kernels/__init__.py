"""Reductions and elementwise maps that are written once, and compiled for the CPU and the GPU."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
