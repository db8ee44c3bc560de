"""Decides from validation scores when to lower the learning rate and when to stop."""

import dataclasses
import math
from typing import Any

# Smaller gains are noise, and would keep a job going for ever.
_AUC_GAIN = 1e-4
_LOSS_GAIN = 1e-3
_ERROR_GAIN = 1e-3
# When the two disagree, 1% of log loss weighs as much as 0.0025 of AUC.
_LOSS_WEIGHT = 0.25
# On fewer rows AUC jumps about, and a lucky first epoch would end the job before it has learnt anything.
_AUC_ROWS = 200


@dataclasses.dataclass
class EarlyStopping:
    """The best epoch so far, and how many have passed since. It is part of every checkpoint."""

    epochs: int = 0
    best_epoch: int = 0
    best_auc: float | None = None
    best_logloss: float | None = None
    best_error: float | None = None

    @property
    def waited(self) -> int:
        """Epochs since the best."""
        return self.epochs - self.best_epoch

    def record(self, scores: dict[str, Any]) -> bool:
        """Count an epoch with these validation scores, and say whether it is the new best.

        One of AUC and log loss must gain, and by more than the other loses. With few rows or only one class, log loss
        decides alone.
        """
        self.epochs += 1
        auc = scores["auc"] if scores["rows"] >= _AUC_ROWS else None
        if self.best_epoch and not self._is_better(auc, scores["logloss"]):
            return False
        self.best_epoch = self.epochs
        self.best_auc = auc
        self.best_logloss = scores["logloss"]
        return True

    def record_error(self, error: float | None) -> bool:
        """Like `record`, for tasks that are not all binary, with one error for them all."""
        self.epochs += 1
        if self.best_epoch and not (error and self.best_error and error < self.best_error * (1 - _ERROR_GAIN)):
            return False
        self.best_epoch = self.epochs
        self.best_error = error
        return True

    def _is_better(self, auc: float | None, logloss: float | None) -> bool:
        if not logloss or not self.best_logloss:
            return False
        gain = 0.0 if auc is None or self.best_auc is None else auc - self.best_auc
        if gain <= _AUC_GAIN and self.best_logloss - logloss <= _LOSS_GAIN:
            return False
        return gain + _LOSS_WEIGHT * math.log(self.best_logloss / logloss) > 0

    def state_dict(self) -> dict[str, Any]:
        """The state, as JSON values."""
        return dataclasses.asdict(self)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take back what `state_dict` gave."""
        vars(self).update(state)
