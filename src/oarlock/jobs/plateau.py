"""Decides from validation scores when to lower the learning rate and when to stop."""

import dataclasses
from typing import Any

# Smaller gains are noise, and would keep a job going for ever.
_AUC_GAIN = 1e-4
_LOSS_GAIN = 1e-3
# On fewer rows AUC jumps about, and a lucky first epoch would end the job before it has learnt anything.
_AUC_ROWS = 200


@dataclasses.dataclass
class Plateau:
    """The best epoch so far, and how many have passed since. It is part of every checkpoint."""

    epochs: int = 0
    best_epoch: int = 0
    best_auc: float | None = None
    best_logloss: float | None = None

    @property
    def waited(self) -> int:
        """Epochs since the best."""
        return self.epochs - self.best_epoch

    def record(self, scores: dict[str, Any]) -> bool:
        """Count an epoch with these validation scores, and say whether it is the new best.

        Log loss decides where AUC cannot: when it has not moved, or there are few rows or only one class.
        """
        self.epochs += 1
        auc, logloss = scores["auc"] if scores["rows"] >= _AUC_ROWS else None, scores["logloss"]
        if self.best_epoch:
            gain = 0.0 if auc is None or self.best_auc is None else auc - self.best_auc
            fall = 0.0 if logloss is None or self.best_logloss is None else self.best_logloss - logloss
            if not (gain > _AUC_GAIN or (gain >= 0 and fall > _LOSS_GAIN)):
                return False
        self.best_epoch, self.best_auc, self.best_logloss = self.epochs, auc, logloss
        return True

    def state_dict(self) -> dict[str, Any]:
        """The state, as JSON values."""
        return dataclasses.asdict(self)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take back what `state_dict` gave."""
        vars(self).update(state)
