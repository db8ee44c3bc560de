"""A job's results in words."""

from typing import Any

_TITLES = {
    "auc": "AUC",
    "grouped_auc": "grouped AUC",
    "logloss": "log loss",
    "calibration": "calibration",
    "rmse": "RMSE",
    "mae": "MAE",
    "recall@10": "recall@10",
    "ndcg@10": "NDCG@10",
}


def figures(scores: dict[str, Any]) -> str:
    """One line for what `evaluation.measure` returns."""
    words = [f"{title} {scores[key]:.4f}" for key, title in _TITLES.items() if scores.get(key) is not None]
    if not words:
        return "no rows"
    if scores.get("logloss") is not None and scores["auc"] is None:
        words.insert(0, "no AUC (one class only)")
    noun = "row" if scores["rows"] == 1 else "rows"
    kind = f"training {noun}, not held out" if scores.get("on_training_rows") else noun
    return ", ".join([*words, f"{scores['rows']:,} {kind}"])


def scalars(scores: dict[str, Any]) -> dict[str, float]:
    """Each task's metrics, as `auc`, or with several tasks as `auc/LABEL`."""
    tasks = {f"/{name}": own for name, own in scores.get("labels", {}).items()} or {"": scores}
    return {key + name: own[key] for name, own in tasks.items() for key in _TITLES if own.get(key) is not None}


def unknown_shares(shares: dict[str, float | None], most: int | None = None) -> str:
    """The slots with the largest shares first."""
    ranked = sorted(shares, key=lambda slot: -(shares[slot] or 0))
    words = [f"{slot} {'empty' if shares[slot] is None else format(shares[slot], '.1%')}" for slot in ranked[:most]]
    more = f", and {len(ranked) - len(words)} more" if len(words) < len(ranked) else ""
    return ", ".join(words) + more


def results(metrics: dict[str, Any], most_slots: int | None = 5) -> list[tuple[str, str]]:
    """Headings and lines for the content of `metrics.json`."""
    speed = f"{metrics['rows']:,} rows in {metrics['seconds']:.1f} s ({metrics['rows_per_second']:,.0f} a second)"
    kept = ""
    if "best_epoch" in metrics and metrics["valid"]["rows"]:
        kept = f", of which epoch {metrics['best_epoch']} was the best and is kept"
    elif "best_epoch" in metrics:
        kept = ", of which the last is kept, since no row was left for validation"
    lines = [("Trained", speed), ("Epochs", f"{metrics['epochs']}{kept}"), ("Table", f"{metrics['table_rows']:,} ids")]
    for key, heading in (("valid", "Validation"), ("test", "Test")):
        if key in metrics:
            lines.append((heading, figures(metrics[key])))
            kind = {"on_training_rows": metrics[key].get("on_training_rows"), "rows": metrics[key]["rows"]}
            lines += [(f"  {name}", figures(kind | own)) for name, own in metrics[key].get("labels", {}).items()]
            if metrics[key]["rows"] and (shares := metrics[key].get("unknown_ids")):
                lines.append(("Unknown ids", unknown_shares(shares, most_slots)))
    return lines
