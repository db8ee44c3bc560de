"""Recall of the retrieval models with their default settings, beside popularity.

    python benchmarks/retrieval.py FILE [MODEL...]

Each line of FILE is a user and then that user's items in time order, as in Amazon Beauty prepared for S3-Rec (Zhou and
others, CIKM 2020). A user's last item is the test, and the one before it validation. Both are ranked against all items
but the user's own. The training rows are `history,item`: one for each purchase, or one for each user.
"""

import collections
import sys
import tempfile
import time
from pathlib import Path

import measuring
import pyarrow as pa

import oarlock

# The published recall@10 of SASRec on Beauty, and twice that of popularity.
BARS = {"sasrec": 0.0605, "two_tower": 0.0304}


def rows(pairs):
    histories, items = zip(*((" ".join(sequence[:end]), sequence[end]) for sequence, end in pairs), strict=True)
    return pa.table({"history": histories, "item": items})


def popularity(users):
    ranked = [item for item, _ in collections.Counter(item for own in users for item in own[:-2]).most_common(1000)]
    return sum(own[-1] in [item for item in ranked if item not in own[:-1]][:10] for own in users) / len(users)


def main(file, *models):
    users = [line.split()[1:] for line in Path(file).read_text().splitlines()]
    held_out = {"valid": rows((own, -2) for own in users), "test": rows((own, -1) for own in users)}
    layouts = {
        "a row for each user": rows((own, -3) for own in users),
        "a row for each purchase": rows((own, end) for own in users for end in range(1, len(own) - 2)),
    }
    measuring.show("Popularity, recall@10", popularity(users))
    for model in models or BARS:
        for layout, train in layouts.items():
            with tempfile.TemporaryDirectory() as out:
                began = time.perf_counter()
                metrics = oarlock.train(train, "item", out=out, model=model, **held_out).metrics
            test = metrics["test"]
            detail = f"NDCG@10 {test['ndcg@10']:.4f}, {metrics['epochs']} epochs, {time.perf_counter() - began:.0f} s"
            measuring.show(f"{model}, {layout}, recall@10", test["recall@10"], least=BARS[model], detail=detail)


if __name__ == "__main__":
    main(*sys.argv[1:])
