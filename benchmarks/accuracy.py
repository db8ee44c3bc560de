"""AUC and log loss of the default settings, beside LightGBM's defaults and tuned logistic regression.

    python benchmarks/accuracy.py FOLDER [TASK...]

FOLDER holds adult.data, adult.test and bank.csv from UCI, and beauty.txt as in retrieval.py. The tasks are adult, bank,
flights, clicks and beauty. Each figure is a mean over three seeds. The peers train on all the training rows, while
Oarlock holds out a tenth of them to stop early.
"""

import functools
import sys
import tempfile
import time
from pathlib import Path

import clicks
import lightgbm
import measuring
import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss, roc_auc_score
from sklearn.preprocessing import OneHotEncoder, StandardScaler

import oarlock
from oarlock.jobs.data import demo

SEEDS = (0, 1, 2)
STRENGTHS = (0.01, 0.03, 0.1, 0.3, 1, 3)
LIST = "history"


def adult(folder):
    def read(name, skip):
        rows = pd.read_csv(folder / name, header=None, skiprows=skip, skipinitialspace=True).add_prefix("c")
        return rows.assign(label=rows.pop("c14").str.startswith(">"))

    return [(read("adult.data", 0), read("adult.test", 1))]


def bank(folder):
    """One test set of so few rows is too noisy. Each seed cuts them into quarters, and each of those is tested."""
    rows = pd.read_csv(folder / "bank.csv", sep=";")
    rows["label"] = rows.pop("y") == "yes"
    shuffles = [rows.sample(frac=1, random_state=seed) for seed in SEEDS]
    tests = [shuffled.iloc[quarter::4] for shuffled in shuffles for quarter in range(4)]
    return [(rows.drop(test.index), test) for test in tests]


def flights(_):
    with tempfile.TemporaryDirectory() as folder:
        data = demo.prepare(Path(folder)).data
        as_text = dict.fromkeys(data.sparse, str)
        parts = [pd.read_csv(file, dtype=as_text) for (file,) in (data.train, data.test)]
    return [tuple(part.rename(columns={"late": "label"}) for part in parts)]


def reference_clicks(_):
    def read(name):
        labels, dense, ids = clicks.read(clicks.job().parent / name)
        columns = [pd.DataFrame(dense).add_prefix("I"), pd.DataFrame(ids).add_prefix("C").astype("category")]
        return pd.concat(columns, axis=1).assign(label=labels > 0)

    return [(read("train"), read("test"))]


def beauty(folder):
    """Will a user buy this item next? Beside each purchase is a random item. Each user's last is the test."""
    users = [line.split()[1:] for line in (folder / "beauty.txt").read_text().splitlines()]
    items = sorted({item for own in users for item in own})
    random = np.random.default_rng(0)

    def rows(ends):
        bought = pd.DataFrame(
            [(" ".join(own[:end][-20:]), own[end]) for own in users for end in ends], columns=[LIST, "item"]
        )
        others = bought.assign(item=random.choice(items, len(bought)))
        return pd.concat([bought.assign(label=True), others.assign(label=False)], ignore_index=True)

    return [(rows([-4, -3, -2]), rows([-1]))]


TASKS = {"adult": adult, "bank": bank, "flights": flights, "clicks": reference_clicks, "beauty": beauty}


def numbers_and_ids(rows):
    numbers = list(rows.drop(columns="label").select_dtypes("number"))
    return numbers, [name for name in rows if name not in (*numbers, "label")]


def scores(test, predictions):
    return {"auc": roc_auc_score(test.label, predictions), "logloss": log_loss(test.label, predictions)}


def boosted_trees(train, test):
    """A tree takes no list, so it gets a history's last item."""
    both = pd.concat([train, test]).drop(columns="label")
    if LIST in both:
        both[LIST] = both[LIST].str.rpartition(" ")[2]
    both = both.astype(dict.fromkeys(numbers_and_ids(train)[1], "category"))
    model = lightgbm.LGBMClassifier(verbose=-1).fit(both[: len(train)], train.label)
    return scores(test, model.predict_proba(both[len(train) :])[:, 1])


def logistic_regression(train, test):
    """On one-hot ids, and on numbers and their logarithms. A tenth of the training rows chooses the penalty."""
    numbers, ids = numbers_and_ids(train)
    both = pd.concat([train, test])
    parts = [OneHotEncoder().fit_transform(both[[name for name in ids if name != LIST]].astype(object))]
    if LIST in ids:
        parts.append(CountVectorizer(analyzer=str.split).fit_transform(both[LIST]))
    if numbers:
        values = both[numbers].to_numpy(float)
        parts.append(StandardScaler().fit_transform(np.hstack([values, np.sign(values) * np.log1p(abs(values))])))
    features = sparse.hstack(parts, "csr")
    labels = train.label.to_numpy()
    order = np.random.default_rng(0).permutation(len(train))
    valid, rest = np.split(order, [len(train) // 10])

    def fit(strength, rows):
        return LogisticRegression(C=strength, solver="newton-cg", tol=1e-5).fit(features[rows], labels[rows])

    @functools.cache
    def error(strength):
        return log_loss(labels[valid], fit(strength, rest).predict_proba(features[valid])[:, 1])

    best = STRENGTHS[0]
    for strength in STRENGTHS[1:]:
        if error(strength) > error(best):  # The weaker penalties would be worse still, and slow to fit.
            break
        best = strength
    return scores(test, fit(best, order).predict_proba(features[len(train) :])[:, 1])


def defaults(train, test, seed):
    numbers, ids = numbers_and_ids(train)
    with tempfile.TemporaryDirectory() as out:
        began = time.perf_counter()
        found = oarlock.train(train, "label", test, out, seed=seed, dense=numbers, sparse=ids).metrics["test"]
    return {key: found[key] for key in ("auc", "logloss", "calibration")} | {"seconds": time.perf_counter() - began}


def mean(runs):
    return pd.DataFrame(runs).mean()


def main(folder, *names):
    for name in names or TASKS:
        splits = TASKS[name](Path(folder))
        ours = mean(defaults(*splits[seed % len(splits)], seed) for seed in range(max(len(SEEDS), len(splits))))
        peers = {"LightGBM": boosted_trees, "logistic regression": logistic_regression}
        theirs = {peer: mean(run(*split) for split in splits) for peer, run in peers.items()}
        show = "{0} {1.auc:.4f}, log loss {1.logloss:.4f}".format
        print(f"{name}: AUC of {'; '.join(show(*each) for each in {'Oarlock': ours, **theirs}.items())}")
        best = pd.DataFrame(theirs).T
        detail = f"calibration {ours.calibration:.3f}, {ours.seconds:.0f} s a run"
        measuring.show("  AUC above the better peer's", ours.auc - best.auc.max(), least=-0.002)
        measuring.show("  Log loss over the better peer's", ours.logloss / best.logloss.min(), most=1.02, detail=detail)


if __name__ == "__main__":
    main(*sys.argv[1:])
