import json
import sys

import pytest
from processes import run

from oarlock import ConfigError, Schema


def test_ranges_and_widths_are_written_out():
    schema = Schema("y", ["I1..I2", "v[2]"], ["C08..C10", "9..11"])
    assert schema.slot_names == ("C08", "C09", "C10", "9", "10", "11")
    assert (schema.dense_names, schema.dense_width) == (("I1", "I2", "v[0]", "v[1]"), 4)
    assert Schema("y").slot_names == ("ids",)
    assert Schema("y", ["x"]).slot_names == ()


def test_a_schema_survives_json():
    schema = Schema(["y", "z"], ["x"], ["a", "b"], shared=[("b", "a")], positive=[3], weight="w", pad_short_rows=False)
    again = Schema(**json.loads(json.dumps(schema.to_dict())))
    assert again == schema
    assert (again.hash_spaces, again.positive, again.pad_short_rows) == (("b", "b"), ["3"], False)
    assert schema.replace(label=None).label_names == ()
    with pytest.raises(ConfigError, match="Did you mean 'sparse'"):
        schema.replace(spares=[])


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"sparse": ["C3..C1"]}, "counts up"),
        ({"sparse": ["C1..D3"]}, "counts up"),
        ({"sparse": ["C1..C999999999"]}, "counts up"),
        ({"sparse": ["C1..C3", "C2"]}, "'C2' is twice in sparse"),
        ({"sparse": ["y"]}, "both label and sparse"),
        ({"dense": ["a"], "ignore": ["a"]}, "both dense and ignore"),
        ({"dense": ["a[0]"]}, "width"),
        ({"sparse": [1]}, "a column name is a string"),
        ({"sparse": ["a"], "shared": [["a", "b"]]}, "'b' but sparse does not"),
        ({"sparse": ["a", "b"], "shared": ["a", "b"]}, "list of lists"),
        ({"positive": ["a"], "negative": ["A"]}, "both positive and negative"),
        ({"quoting": "false"}, "quoting must be True, False or None"),
        ({"list_separator": ""}, "list_separator"),
    ],
)
def test_mistakes_are_named(keys, message):
    with pytest.raises(ConfigError, match=message):
        Schema("y", **keys)


def test_light_names_import_nothing_heavy():
    script = """
import sys
from oarlock import DataGenerator, Schema
assert not {"torch", "numba", "pyarrow", "numpy"} & set(sys.modules)
from oarlock.data import infer_schema
assert not {"torch", "pyarrow"} & set(sys.modules)
"""
    run([sys.executable, "-c", script])
