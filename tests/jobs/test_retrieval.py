"""Jobs that retrieve ids, against a search written out in NumPy."""

import tomllib

import numpy as np
import pandas as pd
import pytest
from jobs.clicks import predict
from jobs.shop import ITEMS, RETRIEVAL, make_log, train
from serving import serving_here

from oarlock import ConfigError, DataError, Predictor
from oarlock.data import Schema, from_columns
from oarlock.jobs.data import catalogue
from oarlock.serving import scoring

pytestmark = pytest.mark.usefixtures("lone_worker")
TEST = make_log(400, 1)


def resolved(run):
    return tomllib.loads((run / "job.toml").read_text())


@pytest.fixture(scope="module", params=["two_tower", "sasrec"])
def run(request, shop, tmp_path_factory):
    out = tmp_path_factory.mktemp("retrieval")
    data = RETRIEVAL | {"dense": ["hour", "price"], "sparse": ["brand", "history", "device"]}
    return out, train(shop, out, data, f"model.name={request.param}", "model.negatives=30", "model.dropout=0.1")["test"]


def test_the_top_and_its_metrics_are_those_of_a_full_search_without_the_history(run, shop):
    out, metrics = run
    predictor = Predictor(out)
    texts, vectors = predictor.item_vectors()
    assert sorted(texts) == sorted(f"商品 {k}" for k in range(ITEMS))
    queries = TEST[["history", "hour", "device"]]
    is_seen = np.array([np.isin(texts, history.split("|")) for history in TEST.history])
    scores = np.where(is_seen, -np.inf, predictor.query_vectors(queries) @ vectors.T)
    expected = np.array(texts)[np.argsort(-scores)[:, :10]]
    assert (predictor.predict(queries) == expected).mean() > 0.999  # Rounding may swap near ties.
    printed = np.array(predict(out, shop / "test.csv", top=10, keep=["liked"]))
    np.testing.assert_array_equal(printed[:, :10], predictor.predict(TEST))
    rows, ranks = np.nonzero(printed[:, :10] == printed[:, 10:])
    assert metrics["recall@10"] == pytest.approx(len(rows) / 400)
    assert metrics["ndcg@10"] == pytest.approx((1 / np.log2(ranks + 2)).sum() / 400)
    # Chance gives 0.08, knowing the kind about 0.75, and a query that saw the brand or the price over 0.9.
    assert 0.6 < metrics["recall@10"] < 0.85
    assert resolved(out)["model"]["item_features"] == ["price", "brand"]


def test_a_top_beyond_the_catalogue_is_padded_and_rows_need_no_item(run, tmp_path):
    out, _ = run
    queries = pd.DataFrame({"history": ["商品 1|商品 2|new", ""], "hour": 1, "device": "d1"})
    queries.to_csv(tmp_path / "rows.csv", index=False)
    scoring.predict_to_file(out, [str(tmp_path / "rows.csv")], tmp_path / "top.parquet", top=500)
    found = pd.read_parquet(tmp_path / "top.parquet")
    assert found.shape == (2, ITEMS) and (found == "").sum(axis=1).tolist() == [2, 0]
    assert Predictor(out).predict(queries[:0], top=3).shape == (0, 3)


def test_a_server_gives_the_top(run):
    out, _ = run
    columns = TEST[["history", "hour", "device"]][:5].to_dict("list")
    expected = Predictor(out).predict(columns)
    with serving_here(out) as client:
        assert client.predict(columns) == expected.tolist()
        assert client.call("/predict?top=2", columns) == (200, {"predictions": expected[:, :2].tolist()})
        assert client.call("/predict?top=0", columns)[0] == 400
        inputs = [
            tensor | {"shape": [5], "data": columns[tensor["name"]]}
            for tensor in client.call("/v2/models/model")[1]["inputs"]
        ]
        request = {"inputs": inputs, "parameters": {"top": 3}}
        [output] = client.call("/v2/models/model/infer", request)[1]["outputs"]
        assert (output["datatype"], output["shape"], output["data"]) == ("BYTES", [5, 3], list(expected[:, :3].flat))
        request["parameters"] = {"top": 1, "binary_data_output": True}
        binary = b"".join(len(text).to_bytes(4, "little") + text for text in map(str.encode, expected[:, 0]))
        assert client.call("/v2/models/model/infer", request)[1].endswith(b"}" + binary)


def test_the_correction_recovers_popularity_from_sampled_negatives(tmp_path):
    """Without it, the scores of in-batch negatives would be flat."""
    chances = 1 / np.arange(1, 61)
    items = np.random.default_rng(0).choice(60, 8000, p=chances / chances.sum())
    pd.DataFrame({"item": items, "all": "same"}).to_csv(tmp_path / "train.csv", index=False)
    data = {"label": "item", "sparse": ["all"], "test": None}
    settings = ["model.name=two_tower", "model.negatives=0", "model.temperature=0.25", "train.batch_size=32"]
    train(tmp_path, tmp_path / "run", data, *settings, "train.epochs=1", "train.lr=0.001")
    predictor = Predictor(tmp_path / "run")
    texts, vectors = predictor.item_vectors()
    logits = vectors @ predictor.query_vectors({"all": ["same"]})[0]
    slope = np.polyfit(np.log(np.bincount(items))[list(map(int, texts))], logits, 1)[0]
    assert slope == pytest.approx(1, abs=0.3)


@pytest.mark.parametrize("shape", ["csv", "brackets", "parquet", "multislot"])
@pytest.mark.parametrize("row_for_each_item", [True, False])
def test_sasrec_learns_an_order_from_any_shape_of_rows(tmp_path, shape, row_for_each_item):
    starts = np.random.default_rng(0).permutation(200)[:150]
    ends = range(1, 8) if row_for_each_item else [7]
    pairs = [([(start + 7 * k) % 200 for k in range(end)], (start + 7 * end) % 200) for start in starts for end in ends]
    if not row_for_each_item:  # Or one row would by chance go on from another.
        pairs = [([*history[:-2], 200 + k, history[-1]], item) for k, (history, item) in enumerate(pairs)]
    rows = pd.DataFrame(pairs, columns=["history", "item"])
    data = {"label": "item", "test": None}
    if shape == "multislot":
        lines = [f"1 {item} {len(history)} {' '.join(map(str, history))}\n" for history, item in pairs]
        (tmp_path / "train.csv").write_text("".join(lines))
        data |= {"sparse": ["history"], "format": "multislot"}
    elif shape == "parquet":
        rows.to_parquet(tmp_path / "train.csv")
    else:
        write = (lambda ids: str(list(map(str, ids)))) if shape == "brackets" else lambda ids: " ".join(map(str, ids))
        rows.assign(history=rows.history.map(write)).to_csv(tmp_path / "train.csv", index=False)
    settings = [
        "model.name=sasrec",
        "model.dim=32",
        "model.dropout=0.0",
        "model.blocks=1",
        "features.history.max_len=8",
    ]
    train(tmp_path, tmp_path / "run", data, *settings, f"train.epochs={2 if row_for_each_item else 12}", "table.lr=0.1")
    assert resolved(tmp_path / "run")["model"]["all_positions"] != row_for_each_item
    found = Predictor(tmp_path / "run").predict({"history": [[start, (start + 7) % 200] for start in starts]}, top=3)
    assert (found == ((starts[:, None] + 14) % 200).astype(str)).any(1).mean() > 0.7


def test_retrieval_beside_another_task_counts_only_clicked_rows(shop, tmp_path):
    tasks = {"item": {"loss": "softmax", "where": "click"}}
    found = train(shop, tmp_path, {"sparse": ["history"]}, "train.epochs=5", tasks=tasks)["test"]["labels"]
    assert found["item"]["rows"] == TEST.click.sum() and found["item"]["recall@10"] > 0.4
    assert found["click"]["auc"] > 0.7
    predictor = Predictor(tmp_path)
    assert predictor.predict(TEST).shape == (400,) and predictor.predict(TEST[["history"]], top=2).shape == (400, 2)


@pytest.mark.parametrize("separator", [",", " ", " , ", "[,]", "[ ]"])
def test_the_catalogue_divides_a_list_as_the_parser_does(separator):
    rng = np.random.default_rng(0)
    cells = ["".join(rng.choice(list("ab,,  \"'[]\x02"), 9)) for _ in range(2000)]
    cells += [f"[{cell}]" for cell in cells]
    parsed = from_columns(Schema(sparse=["list"], list_separator=separator), {"list": cells}, "csv").sparse
    pieces = [catalogue._pieces(cell, separator) for cell in cells]
    assert parsed.lengths.flatten().tolist() == list(map(len, pieces))
    one_each = from_columns(Schema(sparse=["list"]), {"list": [text for each in pieces for text in each]}, "csv")
    assert parsed.ids.tolist() == one_each.sparse.ids.tolist()


def test_what_cannot_be_retrieved_is_refused(shop, tmp_path):
    with pytest.raises(DataError, match="'history': expected one id in each row, found a list"):
        train(shop, tmp_path, {"label": "history", "sparse": ["device"]}, "model.name=two_tower")
    train(shop, tmp_path, {"label": "click", "sparse": ["device"]}, "train.epochs=1")
    with pytest.raises(ConfigError, match="retrieves no ids"):
        Predictor(tmp_path).predict(TEST, top=3)
