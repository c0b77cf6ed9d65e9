import gzip

import numpy as np
import pytest

from trackjax import tables
from trackjax.errors import InputError

COLUMNS = {"event": str, "id": int, "x_mm": float}
CLEAN = "event,id,x_mm\na,504403295704450817,1.5\nb,2,-0.25\n"


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode(),
        CLEAN.encode("utf-8-sig"),
        CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.replace(",", "\t").encode(),
        CLEAN.replace(",", ";").replace(".", ",").encode(),
        gzip.compress(CLEAN.encode()),
        ("# " + CLEAN.replace("b,2,", "b,2.0,")).encode(),
        ('Donn\xe9es, "run 3\n\n' + CLEAN).encode("cp1252"),
        b" X_MM , note,EVENT,Id\n1.5,hi, a ,504403295704450817\n\n,,,\n-0.25,,b,2",
    ],
)
def test_tables_as_people_save_them_give_the_clean_result(tmp_path, content):
    (tmp_path / "t.csv").write_bytes(content)
    table = tables.read_table(tmp_path / "t.csv", COLUMNS, {"absent": float})
    assert {name: values.tolist() for name, values in table.items()} == {
        "event": ["a", "b"],
        "id": [504403295704450817, 2],
        "x_mm": [1.5, -0.25],
    }


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"event,id,x_mm\n", "no rows"),
        (b"event,id\na,1\n", "missing column x_mm"),
        (b"event,id,x_mm,X_MM\na,1,2,3\n", "x_mm appears twice"),
        (b"event,id,x_mm\na,1,2\n\nb,1,NaN\n", "line 4: x_mm is 'NaN'"),
        (b"event,id,x_mm\na,1,\n", "line 2: x_mm is ''"),
        (b"event,id,x_mm\na,5.04403E+17,1\n", "spreadsheets round"),
        (b"event,id,x_mm\na,504403295704450816.0,1\n", "spreadsheets round"),
        (b"event;id;x_mm\na;1;1.234\nb;1;0,5\n", "mixes commas and points"),
        (b"event,id,x_mm\na,1,2,5\n", "not a regular table"),
        (b"event,id,x_mm\n\xe9,1,2\n", "UTF-8"),
        (CLEAN.encode("utf-16"), "UTF-8"),
        (gzip.compress(CLEAN.encode())[:-12], "cannot be read"),
    ],
)
def test_a_bad_table_names_its_cause(tmp_path, content, message):
    (tmp_path / "t.csv").write_bytes(content)
    with pytest.raises(InputError, match=message):
        tables.read_table(tmp_path / "t.csv", COLUMNS)


def test_a_table_past_the_size_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "MAX_UNPACKED_BYTES", 10)
    (tmp_path / "t.csv").write_text(CLEAN)
    with pytest.raises(InputError, match="unpacks to more than"):
        tables.read_table(tmp_path / "t.csv", COLUMNS)


def test_written_tables_keep_every_digit_and_hold_no_formula(tmp_path):
    ids, x_mm = np.array([2**64 - 1, 0, 5], np.uint64), np.array([0.1, 1e-30, 12345.678901234])
    tables.write_table(tmp_path / "t.csv.gz", {"event": ["=1+1", "-3", 'a,"b"'], "id": ids, "x_mm": x_mm})
    table = tables.read_table(tmp_path / "t.csv.gz", COLUMNS)
    assert table["event"].tolist() == ["'=1+1", "-3", 'a,"b"']
    np.testing.assert_array_equal(table["id"], ids)
    np.testing.assert_array_equal(table["x_mm"], x_mm)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("event,x\n1.23457E+17,1\n", "spreadsheets round long ids"),
        ('event,x\na,"1,234"\nb,12\n', "between thousands"),
        ("event,x\na,1,5\n", "more cells than the header"),
    ],
)
def test_what_a_spreadsheet_has_made_ambiguous_is_refused(tmp_path, text, message):
    (tmp_path / "table.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        tables.read_table(tmp_path / "table.csv", {"event": str, "x": float})


def test_a_heading_is_never_a_formula(tmp_path):
    tables.write_table(tmp_path / "table.csv", {"=1+1": [1], "x": [2]})
    assert (tmp_path / "table.csv").read_text().startswith("'=1+1,x")
