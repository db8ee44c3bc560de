"""Reductions and elementwise maps that are written once, and compiled for the CPU and the GPU."""

from typing import TYPE_CHECKING

from oarlock import _lazy

if TYPE_CHECKING:
    from oarlock.kernels.maps import Elementwise
    from oarlock.kernels.operators import amax, amin, frobenius_norm, logsumexp, mean, sum
    from oarlock.kernels.reductions import Reduction
else:
    __getattr__ = _lazy.exports(
        __name__,
        {"Elementwise": ".maps", "Reduction": ".reductions"}
        | dict.fromkeys(["amax", "amin", "frobenius_norm", "logsumexp", "mean", "sum"], ".operators"),
    )

__all__ = ["Elementwise", "Reduction", "amax", "amin", "frobenius_norm", "logsumexp", "mean", "sum"]
