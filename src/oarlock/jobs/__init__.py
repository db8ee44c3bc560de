"""From a job file to a trained model, and from a trained model to scores."""

from typing import TYPE_CHECKING

from oarlock import _lazy

if TYPE_CHECKING:
    from oarlock.jobs.predictor import Predictor
else:
    __getattr__ = _lazy.exports(__name__, {"Predictor": ".predictor"})

__all__ = ["Predictor"]
