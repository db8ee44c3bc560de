import pytest

from oarlock.jobs.early_stopping import EarlyStopping


@pytest.mark.parametrize(
    ("epochs", "bests"),
    [
        ([(0.7, 0.5), (0.8, 0.51), (0.79, 0.505)], [True, True, False]),
        ([(0.907, 0.46), (0.9, 0.3), (0.907, 0.46)], [True, True, False]),
        ([(0.907, 0.046), (0.9, 0.03), (0.907, 0.046)], [True, True, False]),
        ([(0.8, 0.5), (0.80005, 0.5)], [True, False]),
        ([(1.0, 0.5), (1.0, 0.1), (1.0, 0.0999)], [True, True, False]),
        ([(None, 0.5), (None, 0.4), (None, 0.45)], [True, True, False]),
        ([(None, None), (None, None)], [True, False]),
    ],
    ids=[
        "AUC outweighs",
        "log loss outweighs",
        "rare clicks",
        "noise is no gain",
        "perfect AUC",
        "one class",
        "no rows",
    ],
)
def test_which_epochs_are_best(epochs, bests):
    stopping = EarlyStopping()
    assert [stopping.record({"rows": 1000, "auc": auc, "logloss": loss}) for auc, loss in epochs] == bests
    assert stopping.waited == bests[::-1].index(True)


def test_log_loss_decides_on_few_rows():
    stopping = EarlyStopping()
    stopping.record({"rows": 30, "auc": 0.9, "logloss": 0.6})
    assert stopping.record({"rows": 30, "auc": 0.8, "logloss": 0.5})
