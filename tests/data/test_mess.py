"""Ordinary mess gives the clean file's result, and bad input a message that says where and what."""

import gzip
import re

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from data.rows import NUMBERED, hashed, read, write

from oarlock import ConfigError, DataError, QueueDataset, Schema
from oarlock.data.formats import lines
from oarlock.data.parsing.scan import MAX_LINE_BYTES, MAX_ROW_IDS

SCHEMA = Schema("label", ["unit_price"], ["city", "tag"])
CSV = "label,unit_price,city,tag\n1,0.00001,Köln,7\n0,,Oslo,\n0,12.5,New York,007\n1,3,,\n"
ROWS = [
    (1, [9.999999747378752e-06], [[hashed("city", "Köln")], [hashed("tag", "7")]]),
    (0, [None], [[hashed("city", "Oslo")], []]),
    (0, [12.5], [[hashed("city", "New York")], [hashed("tag", "007")]]),
    (1, [3], [[], []]),
]


def each_row(change, text=CSV):
    return "".join(",".join(change(line.split(","))) + "\n" for line in text.splitlines())


ANY_TEXT = {
    "clean": lambda text: text,
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-32": lambda text: text.encode("utf-32"),
    "blank lines": lambda text: "\n" + text.replace("\n", "\n  \n\n"),
    "no last newline": lambda text: text[:-1],
    "exponent": lambda text: text.replace("0.00001", "1e-05"),
}
ONLY_CSV = {
    "tabs": CSV.replace(",", "\t"),
    "bars": CSV.replace(",", "|"),
    "decimal commas": CSV.replace(",", ";").replace(".", ","),
    "decimal commas, no header": CSV.replace(",", ";").replace(".", ",").partition("\n")[2],
    "spaces after commas": CSV.replace(",", ", "),
    "runs of spaces": each_row(lambda row: [f'"{cell}"' for cell in row]).replace(",", "   "),
    "quotes": each_row(lambda row: [f' "{cell}"' for cell in row]),
    "title": "Clicks, by city\n\n" + CSV,
    "padded title": "Report,,,\n,,,\n# Exported today\n" + CSV,
    "title, no header": "|1x3 Cross validator\n" + CSV.partition("\n")[2],
    "sep line": "sep=;\n" + CSV.replace(",", ";"),
    "header case": CSV.replace("label,unit_price,city", "LABEL,Unit Price ,City"),
    "column order": each_row(lambda row: row[::-1]),
    "extra column": each_row(lambda row: ["more", *row]),
    "trailing separator": each_row(lambda row: [*row, ""]),
    "trailing separator, no header": CSV.replace("\n", ",\n").replace(",", ", ").partition("\n")[2],
    "rows of separators": CSV + ",,,\n,,,\n",
    "NA": CSV.replace("0,,", "0,NA,"),
    "?": CSV.replace("0,,", "0, ?,"),
    "stripped": re.sub(r",+\n", "\n", CSV),
    "stripped tabs, no header": re.sub(r",+\n", "\n", CSV).replace(",", "\t").partition("\n")[2],
    "+1": CSV.replace("\n1,", "\n+1,").replace("\n0,", "\n-1,"),
    "words": CSV.replace("\n1,", "\nTrue,").replace("\n0,", "\nNO,"),
    "7.0": CSV.replace(",7\n", ",7.0\n"),
}


@pytest.mark.parametrize("name", [*ANY_TEXT, *ONLY_CSV])
def test_messy_csv(tmp_path, name):
    assert read(tmp_path / "rows", ONLY_CSV.get(name) or ANY_TEXT[name](CSV), SCHEMA) == ROWS


@pytest.mark.parametrize("name", ANY_TEXT)
def test_messy_slots(tmp_path, name):
    text = "label:+1 unit_price:0.00001 città:-1\nlabel:0\tunit_price:?   città:4\n"
    rows = read(tmp_path / "rows", ANY_TEXT[name](text), SCHEMA.replace(sparse=["città"]))
    assert rows == [(1, ROWS[0][1], [[2**64 - 1]]), (0, [None], [[4]])]


@pytest.mark.parametrize("before", [0, 300])
@pytest.mark.parametrize(("city", "encoding"), [("北京", "gbk"), ("Москва", "cp1251"), ("Açãí", "latin-1")])
def test_another_encoding_must_be_named(tmp_path, city, encoding, before):
    header, _, body = CSV.replace("Köln", city).partition("\n")
    text = f"{header}\n" + f"0,1,{'a' * 1000},b\n" * before + body
    with pytest.raises(DataError, match=f"rows, line {before + 2}: expected UTF-8 text, found .*--encoding.*gbk"):
        read(tmp_path / "rows", text.encode(encoding), SCHEMA)
    named = read(tmp_path / "rows", text.encode(encoding), SCHEMA.replace(encoding=encoding))
    assert named[before][2][0] == [hashed("city", city)] and named == read(tmp_path / "rows", text, SCHEMA)


def test_utf_16_needs_its_mark_or_its_name_and_a_mark_overrules_a_name(tmp_path):
    text = CSV.replace("ö", "o")
    with pytest.raises(DataError, match=r"line 1: expected text, found a zero byte.*--encoding.*utf-16"):
        read(tmp_path / "rows", text.encode("utf-16-be"), SCHEMA)
    assert read(tmp_path / "rows", CSV.encode("utf-16-be"), SCHEMA.replace(encoding="utf-16-be")) == ROWS
    assert read(tmp_path / "rows", CSV.encode("utf-8-sig"), SCHEMA.replace(encoding="gbk")) == ROWS
    with pytest.raises(ConfigError, match="encoding is 'klingon'"):
        SCHEMA.replace(encoding="klingon")


def test_a_character_may_lie_across_two_reads(tmp_path, monkeypatch):
    monkeypatch.setattr(lines, "CHUNK_BYTES", 1001)
    rows = read(tmp_path / "rows", "label,unit_price,city,tag\n" + "1,2,北京北京,上海\n" * 8000, SCHEMA)
    assert rows == [(1, [2], [[hashed("city", "北京北京")], [hashed("tag", "上海")]])] * 8000


@pytest.mark.parametrize("separator", ",\t")
def test_a_row_of_missing_values_is_scored(tmp_path, separator):
    text = "unit_price,city,tag\n,,\n1,a,b\n".replace(",", separator)
    assert [row[1] for row in read(tmp_path / "rows", text, SCHEMA, labels="optional")] == [[None], [1]]


def test_positive_ignores_case_and_a_last_dot(tmp_path):
    schema = Schema("label", sparse=["a"], positive=[">50K"])
    assert [row[0] for row in read(tmp_path / "rows", ">50K.,a\n<=50K.,a\n>50k,a\n", schema)] == [1, 0, 1]
    with pytest.raises(DataError, match=r"line 2, column 'label': expected one of >50K, <=50K, found 'maybe'"):
        read(tmp_path / "rows", ">50K,a\nmaybe,a\n", schema.replace(negative=["<=50K"]))


def test_one_short_row_is_padded_only_on_request(tmp_path):
    text = "label,unit_price,city,tag\n1,1,a,b\n0,2,c\n"
    with pytest.raises(DataError, match=r"line 3, column 'tag': expected 4 fields, found 3.*pad_short_rows"):
        read(tmp_path / "rows", text, SCHEMA)
    assert read(tmp_path / "rows", text, SCHEMA.replace(pad_short_rows=True))[1][2][1] == []


GOOD = {
    "multislot": "1 1 1 0.5 1 7 1 8",
    "slot": "label:1 unit_price:0.5 city:7",
    "libffm": "1 1:7:1",
    "libsvm": "1 1:1 2:1",
    "csv": "1,0.5,a,b",
}


@pytest.mark.parametrize(
    ("format", "line", "message"),
    [
        ("multislot", "1 1 1 0.5 1 7", "'tag': expected a count from 0 to 1,000,000, found nothing; the line ends"),
        ("multislot", "1 1 1 0.5 1 7 3 8", "'tag': expected an id .*found nothing"),
        ("multislot", "1 1 1 0.5 99999999999 7 1 8", "'city': expected a count .*found '99999999999'"),
        ("multislot", "1 1 1 0.5 -1 7 1 8", "'city': expected a count .*found '-1'"),
        ("multislot", f"1 1 1 0.5 1 {2**64} 1 8", f"'city': expected an id .*found '{2**64}'"),
        ("multislot", "1 1 1 0.5 1 7.5 1 8", "'city': expected an id .*found '7.5'"),
        ("multislot", "1 1 1 inf 1 7 1 8", "'unit_price': expected a finite number, found 'inf'"),
        ("multislot", "1 1 1 1e39 1 7 1 8", "'unit_price': expected a finite number, found '1e39'"),
        ("multislot", "1 1 2 1 2 1 7 1 8", r"'unit_price': expected 1 value\(s\), found 2"),
        ("multislot", "1 2 1 0.5 1 7 1 8", "'label': expected 0 or 1 .*found '2'"),
        ("multislot", "1 1 1 0.5 1 7 1 8 9", "'tag': expected the end of the line after this column, found '9'"),
        ("slot", "label:1 city", "expected name:value, found 'city'"),
        ("slot", "city:7", "'label': expected 0 or 1 .*found nothing"),
        ("slot", "label:1 label:0", r"'label': expected 1 value\(s\), found 2"),
        ("slot", "label:1 city:Oslo", "'city': expected an id .*found 'Oslo'"),
        ("slot", "label:1 unit_price:cheap", "'unit_price': expected a finite number, found 'cheap'"),
        ("libffm", "#DIV/0! 1:7:1", "'label': expected 0 or 1"),
        ("libffm", "1 1:7", "expected field:id:value, found '1:7'"),
        ("libffm", "1 3:7:1", "fields, which count from 0, found '3:7:1'"),
        ("libsvm", "1 1:nan 2:1", "expected a finite number, found 'nan'"),
        ("libsvm", "1 1:1", "one id for each of the 2 slots, found 1"),
        ("csv", "1,0.5", "'city': expected 4 fields, found 2"),
        ("csv", "1,0.5,a,b,c", "expected 4 fields, found 5"),
        ("csv", "1,0.5,a,b,", "expected 4 fields, found 5"),
        ("csv", '1,0.5,"a,b', "'city': expected a closing quote"),
        ("csv", r'1,0.5,"say \"hi\"",b', "'city': found .*as Spark does with escape"),
        ("csv", "1,about 5,a,b", "'unit_price': expected a finite number, found 'about 5'"),
        ("csv", "1,-Infinity,a,b", "'unit_price': expected a finite number, found '-Infinity'"),
        ("csv", '1,"1,234",a,b', "found '1,234'; write numbers with one kind of decimal mark"),
        ("csv", "maybe,1,a,b", "'label': expected 0 or 1 .*found 'maybe'"),
    ],
)
def test_a_bad_row_is_placed_and_explained_or_skipped(tmp_path, format, line, message):
    schema = SCHEMA.replace(dense=[]) if format == "libsvm" else SCHEMA
    text = f"{GOOD[format]}\n\n{GOOD[format]}\n{line}\n{GOOD[format]}\n"
    with pytest.raises(DataError, match=f"rows, line 4.*{message}"):
        read(tmp_path / "rows", text, schema, format=format)
    good = read(tmp_path / "good", GOOD[format], schema, format=format)
    assert read(tmp_path / "rows", text, schema, format=format, max_bad_rows=1) == good * 3


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "label,unit_price,town,tags\n1,1,a,b\n",
            "line 1: there is no column 'city'; the columns are label, unit_price",
        ),
        ("label,unit_price,city,tag,tag\n1,1,a,b,c\n", "2 columns are called 'tag'"),
        ("1,2,3\n0,1,2\n", "line 1: expected a header, or 4 fields"),
        ('label,unit_price,city,tag\n1,1,"two\nlines",b\n1,x,a,b\n', "line 4, column 'unit_price'"),
        ("label;unit_price;city;tag\n1;1,5;a;b\n1;1.234;a;b\n", "line 3.*'1.234'; write numbers with one kind"),
        ("label;unit_price;city;tag\n1;12;a;b\n" + "1;1,234;a;b\n" * 3, "line 3.*'1,234'; write numbers with one"),
        ("label;unit_price;city;tag\n1;12;a;b\n" + "1;1.234;a;b\n" * 3, "line 3.*'1.234'; write numbers with one"),
        ("label:1 Unit_Price:2 city:7\n", "expected the name 'unit_price', found 'Unit_Price'"),
        ("label:1 C1:2\n", "names such as unit_price, city, tag, found only the names C1, label"),
    ],
)
def test_what_is_ambiguous_is_named(tmp_path, text, message):
    with pytest.raises(DataError, match=message):
        read(tmp_path / "rows", text, SCHEMA)


def test_a_sample_weight_may_not_be_negative_or_missing(tmp_path):
    for weight in ("-1", ""):
        with pytest.raises(DataError, match="line 2, column 'w': expected a weight of 0 or more"):
            read(tmp_path / "rows", f"label,row,w\n1,1,{weight}\n", NUMBERED.replace(weight="w"))


def test_bad_parquet_is_placed(tmp_path):
    path, schema = tmp_path / "rows", Schema("label", ["v[2]"])
    for last, message in (([1, float("inf")], "a finite number, found 'inf'"), ([1.0], r"2 value\(s\), found 1")):
        pq.write_table(pa.table({"label": [0, 1, 0], "v": [[1.0, 2], [3, 4], last]}), path, row_group_size=2)
        with pytest.raises(DataError, match=f"rows, row 3, column 'v': expected {message}"):
            list(QueueDataset(path, schema))
    with pytest.raises(DataError, match="rows: expected Parquet, but the file is cut off"):
        read(path, path.read_bytes()[:-30], schema)


def test_a_cut_off_gzip_gives_the_line_reached(tmp_path):
    packed = gzip.compress("".join(f"1 0 1 {n}\n" for n in range(60_000)).encode(), 1)
    with pytest.raises(DataError, match=r"rows, line \d{5}: expected more data, but the file is cut off"):
        list(QueueDataset(write(tmp_path / "rows", packed[:-4000]), NUMBERED))


def test_a_folder_without_data_is_refused(tmp_path):
    write(tmp_path / "_SUCCESS", "")
    with pytest.raises(DataError, match="expected data files, found none"):
        QueueDataset(tmp_path, NUMBERED)


def test_the_limits_are_as_stated(tmp_path):
    path, most = tmp_path / "rows", f"1 0 {MAX_ROW_IDS}{' 7' * MAX_ROW_IDS}"
    [batch] = QueueDataset(write(path, most.ljust(MAX_LINE_BYTES) + "\n"), NUMBERED, format="multislot")
    assert len(batch.sparse.ids) == MAX_ROW_IDS
    with pytest.raises(DataError, match="line 2: expected a line of at most 16 MiB"):
        read(path, "1 0 0\n" + "7" * (MAX_LINE_BYTES + 1), NUMBERED, format="multislot", max_bad_rows=5)
    texts = {"multislot": f"{most} 1 7", "slot": "y:1" + " a:7" * (MAX_ROW_IDS + 1), "csv": f"1,{'7|' * MAX_ROW_IDS},7"}
    for format, line in texts.items():
        with pytest.raises(DataError, match=r"line 1.*expected at most 1,000,000 ids"):
            read(path, line, Schema("y", sparse=["a", "b"], list_separator="|"), format=format)
