"""CSV files whose header is missing or renamed, and whose separators and quotes are unusual."""

import pytest
from data.rows import hashed, read, rows_of, write

from oarlock import ConfigError, DataError, QueueDataset, Schema
from oarlock.data import infer_schema
from oarlock.data.formats import lines

IDS = Schema("y", sparse=["a", "b"])


def row(label, a, b):
    return label, [], [[hashed("a", a)] if a else [], [hashed("b", b)] if b else []]


@pytest.mark.parametrize("options", [{}, {"shuffle_buffer": 1, "seed": 1}, {"pipe_command": "cat"}])
def test_parts_without_a_header_follow_the_first(tmp_path, options):
    for name, text in {"x0": "", "x1": "B,more,Y,a\nq1,-,1,p1\n", "x2": "q2,-,0,p2\n", "x3": "q3,-,1,p3\n"}.items():
        write(tmp_path / name, text)
    rows = rows_of(QueueDataset(tmp_path, IDS, **options))
    assert sorted(rows) == sorted([row(1, "p1", "q1"), row(0, "p2", "q2"), row(1, "p3", "q3")])
    assert QueueDataset(tmp_path, IDS).columns == ["b", "more", "y", "a"]


@pytest.mark.parametrize(("named", "columns"), [("x0", ["y", "a", "b"]), ("x2", None)])
def test_two_possible_orders_are_refused(tmp_path, named, columns):
    write(tmp_path / named, "y,b,a\n1,q,p\n")
    write(tmp_path / "x1", "0,q,p\n")
    with pytest.raises(
        DataError, match=rf"x1, line 1: there is no header.* y, a, b, or as in .*{named}, line 1, y, b, a"
    ):
        list(QueueDataset(tmp_path, IDS.replace(columns=columns)))


def test_any_header_becomes_columns(tmp_path):
    schema = Schema("y", ["v[2]"])
    header, body = ",v[0],v[1],x,x,C1..C3,y\n", "0,1,2,3,4,5,1\n"
    columns = QueueDataset(write(tmp_path / "named", header + body), schema).columns
    assert columns == ["column1", "v", "x", "column5", "column6", "y"]
    assert read(tmp_path / "bare", body, schema.replace(columns=columns)) == [(1, [1, 2], [])]
    scattered = QueueDataset(write(tmp_path / "named", "v[1],y,v[0]\n2,1,1\n"), schema).columns
    with pytest.raises(DataError, match="expected a header with y, v"):
        read(tmp_path / "bare", "2,1,1\n", schema.replace(columns=scattered))


@pytest.mark.parametrize(
    ("text", "is_header"),
    [
        ("uid,iid\nu1,i1\n", True),
        ("f1,f2\n17,4\n", True),
        ("c1,c2\nu1,i1\nu2,i2\nu3,i3\n", True),
        ("home_city,web_browser\nOslo,Firefox\n", True),
        ("town,agent\n" + "Oslo,Firefox\nRome,Safari\n" * 10, True),
        ("Oslo,Firefox\n", False),
        ("Oslo,Firefox\nRome,Safari\nBern,Edge\n", False),
        ("Bern,Firefox\n" + "Oslo,Firefox\nRome,Safari\n" * 10, False),
        ("city1,browser1\ncity2,browser2\n", False),
        ("guest,7\nu1,8\nu2,9\n", False),
        ("NA,unknown\n1,8\n2,9\n", False),
    ],
)
def test_a_renamed_header_is_told_from_a_row(tmp_path, text, is_header):
    data = QueueDataset(write(tmp_path / "rows.csv", text), Schema("y", sparse=["city", "browser"]), labels="optional")
    if is_header:
        with pytest.raises(DataError, match="looks like a header, but it has none of the columns city, browser"):
            list(data)
    else:
        assert len(rows_of(data)) == text.count("\n")


def test_a_title_is_skipped_in_scoring_only_where_it_cannot_be_a_row(tmp_path):
    schema = Schema("y", ["x"], ["a", "b"])
    for top, rows in {"Report,,\n1,p,q\n": 1, "NA,,\n1,p,q\n": 2, "Report,,,\nyes,,,\nno,1,p,q\n": 2}.items():
        assert len(read(tmp_path / "rows", top, schema, labels="optional")) == rows
    with pytest.raises(DataError, match="line 1, column 'b': expected 2 fields, found 1"):
        read(tmp_path / "rows", "alice\np1,q1\np1,q2\n", IDS, labels="optional")


@pytest.mark.parametrize("separator", "\t,")
@pytest.mark.parametrize("between", [[], ["", "1,p,q"]])
def test_stray_quotes_never_swallow_rows(tmp_path, separator, between):
    text = "\n".join(["y,a,b", '1,"big nails,q', *between, '0,nails 5",q', '1,5" nails,q']).replace(",", separator)
    rest = [row(1, "p", "q")] * bool(between) + [row(0, 'nails 5"', "q"), row(1, '5" nails', "q")]
    with pytest.raises(DataError, match=r"line 2, column 'a': expected a closing quote.*quoting = false"):
        read(tmp_path / "rows", text, IDS)
    assert read(tmp_path / "rows", text, IDS, max_bad_rows=1) == rest
    assert read(tmp_path / "rows", text, IDS.replace(quoting=False)) == [row(1, '"big nails', "q"), *rest]
    assert len(read(tmp_path / "rows", text, IDS.replace(quoting=True))) == 2


@pytest.mark.parametrize("separator", ["::", "^", "~", ":", "§", "<->"])
def test_any_separator(tmp_path, separator, monkeypatch):
    text = 'y,a,b\n1,p; q,7\n0,"x,y",\n1,,é\n'.replace(",", separator)
    expected = [row(1, "p; q", "7"), row(0, f"x{separator}y", ""), row(1, "", "é")]
    for size in range(1, 20):
        monkeypatch.setattr(lines, "CHUNK_BYTES", size)
        assert read(tmp_path / "rows", text, IDS.replace(separator=separator)) == expected
    assert infer_schema(tmp_path / "rows", "y", separator=separator, sparse=["b"]).schema == IDS.replace(
        separator=separator
    )


def test_an_unknown_separator_is_asked_for(tmp_path):
    with pytest.raises(DataError, match="give it as `separator`"):
        read(tmp_path / "rows", "y^a^b\n1^2^3\n", IDS)
    with pytest.raises(DataError, match="give it as `separator`"):
        infer_schema(tmp_path / "rows", "y")
    with pytest.raises(ConfigError, match="separator cannot hold"):
        IDS.replace(separator='"')
